"""A long, coverage-guided run of each parser and of the array engine's arguments. It needs the `fuzz` extra.

An input that fails is left in .ci/cache/fuzz, beside the inputs that the next run starts from.
"""

import argparse
import contextlib
import functools
import random
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import atheris

TARGETS = ("frames", "handshake", "probes", "pairing", "invitation", "announcement", "operations")
FOLDER = Path(__file__).parents[2] / ".ci" / "cache" / "fuzz"


class _LongCall(BaseException):
    """Such as a difference of order 2**62. It is valid, and only its borrower waits for it."""


def _operations() -> tuple[Callable[[bytes], object], list[bytes]]:
    import warnings

    from hypothesis import given, settings

    from neargpu.errors import ProtocolError
    from neargpu.protocol.codec import encode
    from neargpu.protocol.devices import Device
    from neargpu.protocol.lease import Request, decode_reply, decode_request
    from neargpu.worker.permit import Permit
    from neargpu.worker.session import Session
    from neargpu.worker.start import start_engine

    from ..workers import lone_budget
    from .operations import Work, array_calls

    def give_up(*_: object) -> None:
        raise _LongCall

    @settings(database=None, deadline=None)
    @given(array_calls())
    def run(work: Work) -> None:
        start = functools.partial(start_engine, Permit("den"), Device(id="cpu", name="CPU", kind="cpu"))
        session, request = Session(start, "den", lone_budget(2**26)), decode_request(encode(Request(1, *work)))
        signal.signal(signal.SIGVTALRM, give_up)
        signal.setitimer(signal.ITIMER_VIRTUAL, 1)
        with contextlib.suppress(ProtocolError, _LongCall):
            session.execute(request.commands)
            decode_reply(encode(session.answer(1, request.question)[0]))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    warnings.simplefilter("ignore")
    return run.hypothesis.fuzz_one_input, [random.Random(seed).randbytes(2048) for seed in range(64)]


def _fuzz(target: str, seconds: int) -> None:
    with atheris.instrument_imports(include=["neargpu", "zeroconf"]):
        from . import parsers

        run: Any
        if target == "operations":
            run, samples = _operations()
        else:
            run, samples = functools.partial(parsers.parse, target), parsers.PARSERS[target][1]
    (corpus := FOLDER / target).mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples):
        (corpus / f"sample-{number}").write_bytes(sample)
    options = [f"-max_total_time={seconds}", "-timeout=20", f"-artifact_prefix={FOLDER}/{target}-", "-verbosity=0"]
    atheris.Setup([sys.argv[0], *options, "-print_final_stats=1", str(corpus)], lambda data: run(data))
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS, help="all of them by default")
    parser.add_argument("--seconds", type=int, default=300, help="for each target")
    options = parser.parse_args()
    if options.target:
        _fuzz(options.target, options.seconds)
        return
    failed = []
    for target in TARGETS:  # libFuzzer ends its process
        command = [sys.executable, "-m", __package__, target, f"--seconds={options.seconds}"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        runs = done.stderr.partition("number_of_executed_units:")[2].split()[:1]
        print(f"{target}: {int(*runs):,} inputs, {'FAILED' if done.returncode else 'no fault'}", flush=True)
        if done.returncode:
            failed.append(target)
            print(done.stdout[-3000:], done.stderr[-1500:])
    sys.exit(bool(failed))


main()
