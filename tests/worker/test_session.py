"""What a worker does with commands that our own client would never send."""

import functools

import numpy as np
import pytest

from neargpu.errors import OutOfMemory, ProtocolError
from neargpu.protocol.devices import Device
from neargpu.protocol.lease import Call, Define, Fetch, Spec, Upload
from neargpu.protocol.ops.arguments import ARRAY, DTYPE, LIST, SCALAR, TUPLE
from neargpu.worker.permit import Permit
from neargpu.worker.session import Session
from neargpu.worker.start import start_engine
from testbed.workers import lone_budget

PAIR = Spec("float64", (2,))


@pytest.fixture
def session():
    with np.errstate():
        session = Session(
            functools.partial(start_engine, Permit("den"), Device(id="cpu", name="CPU", kind="cpu")),
            "den",
            lone_budget(),
        )
        session.execute([Upload(1, "arrays", PAIR, np.ones(2).tobytes())])
        yield session


def fetch(session, handle):
    return session.answer(1, Fetch(handle, "arrays"))[0]


@pytest.mark.parametrize(
    ("operation", "args", "kwargs", "says"),
    [
        ("load", ["/etc/passwd"], {}, "not an operation"),
        ("lib.stride_tricks.as_strided", [[ARRAY]], {}, "not an operation"),
        ("zeros", [2, "O"], {}, "by position"),
        ("zeros", [2], {"like": [ARRAY]}, "takes no argument"),
        ("zeros", [2], {"dtype": "O"}, "numeric or bool"),
        ("view", [[ARRAY], "O"], {}, "numeric or bool"),
        ("zeros", [2], {"dtype": [DTYPE, "object"]}, "cannot hold dtype"),
        ("copy", [[SCALAR, "object", 1]], {}, "cannot hold dtype"),
        ("copy", [[LIST, "a", None]], {}, "cannot hold dtype"),
        ("copy", [{"a": 1}], {}, "not plain data"),
        ("copy", [[TUPLE, *[[TUPLE] * 1]]], {}, "shape"),
        ("random.random_sample", [[ARRAY]], {}, "must be a RandomState"),
        ("random.permutation", [7, 2], {}, "must be a RandomState"),
        ("astype", ["text", [DTYPE, "int8"]], {}, "must be a ndarray"),
        ("zeros", [3], {}, r"shape (3,)"),
    ],
)
def test_a_call_outside_the_allowlist_fails_and_the_lease_goes_on(session, operation, args, kwargs, says):
    session.execute([Define(0, "arrays", operation, args, kwargs, [PAIR], []), Call(0, [1], [], 2)])
    for _ in range(2):
        assert says in fetch(session, 2).failure.message
    assert fetch(session, 1).data == np.ones(2).tobytes()


def test_an_unknown_handle_or_engine_is_reported(session):
    assert "no array with handle 9" in fetch(session, 9).failure.message
    assert "no quantum engine" in session.answer(1, Fetch(1, "quantum"))[0].failure.message


def failing(error):
    def fail(*args):
        raise error

    return fail


@pytest.mark.parametrize(
    ("says", "kind"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "OutOfMemory"),
        ("CUFFT_ALLOC_FAILED", "OutOfMemory"),
        ("cudaErrorMemoryAllocation: out of memory", "OutOfMemory"),
        ("CUFFT_INVALID_SIZE", "OperationFailed"),
    ],
)
def test_a_library_that_has_no_room_is_out_of_memory(session, monkeypatch, says, kind):
    monkeypatch.setattr(session.engine("arrays"), "read", failing(RuntimeError(says)))
    assert fetch(session, 1).failure.kind == kind


def test_work_that_was_put_off_and_has_no_room_is_no_fault_of_the_device(session, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(session.engine("arrays"), "synchronize", failing(OutOfMemory("No room.")))
        session.execute([Define(0, "arrays", "zeros", [-1], {}, [PAIR], []), Call(0, [], [], 2)])
    assert "negative dimensions" in fetch(session, 2).failure.message
    assert fetch(session, 1).data == np.ones(2).tobytes()


def test_half_an_upload_is_never_readable(session):
    session.execute([Upload(2, "arrays", PAIR, None)])
    session.receive_chunk(bytes(8))
    session.execute([])
    session.receive_chunk(bytes(8))
    assert "no array with handle 2" in fetch(session, 2).failure.message


def test_an_upload_cannot_overrun_its_array(session):
    session.execute([Upload(2, "arrays", PAIR, None)])
    with pytest.raises(ProtocolError):
        session.receive_chunk(bytes(17))
