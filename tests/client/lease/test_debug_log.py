"""NEARGPU_DEBUG tells of a lease's connections at both ends, and holds no secret."""

from neargpu.store.pairings import Pairings

BREAKS_ITS_CONNECTION = """
import neargpu
from neargpu.client.gpu import lease_of
with neargpu.borrow() as gpu:
    with lease_of(gpu).exclusive:
        lease_of(gpu)._channel._torn = True
    gpu.synchronize()
"""


def test_both_ends_log_a_resumed_connection_only_when_asked(machine):
    den, laptop = machine("den", start=False), machine("laptop")
    den.variables["NEARGPU_DEBUG"] = "1"
    laptop.attach_to(den.start("--port", "0"))
    quiet, told = (laptop.attempt("run", "-c", BREAKS_ITS_CONNECTION, env={"NEARGPU_DEBUG": on}) for on in ("", "1"))
    assert quiet.returncode == told.returncode == 0
    for words in ("is open: CPU", f"Resumed on {den.name}", "is over. This lease is closed"):
        assert words in told.stderr and words not in quiet.stderr
    assert "resumes after frame" in den.log.read_text()
    assert Pairings.load(laptop.home).lenders[0].token.hex() not in told.stderr + den.log.read_text()
