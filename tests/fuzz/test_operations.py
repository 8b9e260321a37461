"""Any arguments, to real workers. The worst that may come of them is the end of that one lease."""

import contextlib
import threading

import pytest
from hypothesis import given, settings

import neargpu
from neargpu.api import actions
from neargpu.client.gpu import lease_of
from testbed.fuzz.operations import array_calls, torch_calls
from testbed.wire import exchange

PATIENCE_S = 10


@pytest.mark.parametrize("engine", ["arrays", "torch"])
def test_hostile_arguments_fail_cleanly_and_disturb_no_other_lease(pair, engine):
    if engine == "torch":
        pytest.importorskip("torch")
    den, laptop = pair
    den.ask(actions.Share("cpu", "64M"))
    outcomes = []

    with contextlib.ExitStack() as stack:
        bystander, gpus = stack.enter_context(laptop.borrow()), []

        @settings(max_examples=600)
        @given(array_calls() if engine == "arrays" else torch_calls())
        def call(work):
            if not gpus or lease_of(gpus[-1]).over:
                gpus.append(stack.enter_context(laptop.borrow()))
            lease = lease_of(gpus[-1])
            # Arguments can ask for a year's work. The owner ends that as any other lease.
            stopper = threading.Timer(
                PATIENCE_S * (3 if lease.meter.waits == 0 else 1), den.ask, [actions.EndLease(lease.id)]
            )
            stopper.start()
            try:
                exchange(lease, *work)
                outcomes.append("ran")
            except neargpu.Error as error:
                outcomes.append(str(error) if lease.over else "refused")
            finally:
                stopper.cancel()

        call()
        assert bystander.xp.ones(2).sum() == 2
    assert outcomes.count("ran") > 50 and outcomes.count("refused") > 50
    # A library may crash, or be set a task without end. Our own code does neither.
    ended = [each for each in outcomes if each not in ("ran", "refused")]
    assert all("stopped (SIG" in each or "ended this lease" in each for each in ended), ended
