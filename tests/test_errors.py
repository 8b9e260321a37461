"""An error's parts are fields, and its kind on the wire is a public one."""

import copy

import pytest

from neargpu import errors
from neargpu.errors import Failure, LenderLost


def test_a_full_stop_in_a_name_does_not_cut_what_happened_short():
    error = copy.copy(LenderLost("Dr. Who's PC stopped sharing", "Attach another GPU."))
    assert (error.what, error.advice) == ("Dr. Who's PC stopped sharing", "Attach another GPU.")
    assert str(error) == "Dr. Who's PC stopped sharing. Attach another GPU."


def test_an_error_from_another_machine_has_both_parts():
    error = Failure.of(LenderLost("den stopped sharing", "Attach another. Or wait.")).error()
    assert (type(error), error.what, error.advice) == (LenderLost, "den stopped sharing", "Attach another. Or wait.")


@pytest.mark.parametrize(
    ("private", "public"), [("LeaseClosed", "Error"), ("LayerMissing", "SetupError"), ("AlreadyRunning", "SetupError")]
)
def test_a_private_kind_crosses_as_its_public_base(private, public):
    assert Failure.of(getattr(errors, private)("It happened.")).kind == public
