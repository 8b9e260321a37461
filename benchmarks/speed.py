"""NearGPU beside native execution, raw TLS, rgpu, RPyC and torch.distributed.rpc. Every result is checked.

They take turns in short rounds, so that whatever else the machine does slows them all. Peers that are not installed
are left out. The PyTorch rows need transformers, and distilbert/distilgpt2 in Hugging Face's cache unless
RANDOM_WEIGHTS is set.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import math
import os
import platform
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

if __name__ == "__main__" and sys.platform == "linux":
    from testbed.namespaces import leave_the_network

    with contextlib.suppress(OSError):  # then only loopback can be had
        leave_the_network()  # before NumPy starts its threads

from testbed import environments

from . import host_time, promises
from .link import MB
from .stage import LINKS, TITLES, Program, Stage, ask, staged
from .table import judged, print_table


class Model(NamedTuple):
    title: str
    steps: int  # in each round
    rounds: int
    most: float  # times native, on loopback
    beats_rgpu: float | None = None


MODELS = {
    "generation": Model("distilgpt2, a token", 1, 5, 1.05),
    "training": Model("distilgpt2, a training step", 1, 5, 1.05),
    "resnet": Model("ResNet-50, 8 images", 1, 9, 1.05),
    "tiny generation": Model("Tiny GPT-2, a token", 1, 11, 1.6, 20),
    "tiny resnet": Model("Tiny ResNet-50, an image", 15, 11, 1.6, 20),
    "tiny training": Model("Tiny GPT-2, a training step", 5, 11, 1.6, 15),
    "compiled resnet": Model("Tiny ResNet-50, compiled", 15, 11, 1.3),
    "compiled training": Model("Tiny GPT-2 training, compiled", 5, 11, 1.3),
}
CUPY_PROGRAMS = {
    "kmeans": "k-means: 20,000 points of 64 dimensions, 256 clusters, 20 rounds",
    "waves": "A split-step wave: 512 by 512, 60 pairs of FFTs",
}
_CUPY_ROUNDS = 9
_RGPU_ROUNDS = 3  # it is slow
_WARM_UP = 3  # steps. A graph is called by id from its third


def _ratio(above: list[float], below: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(above, below, strict=False))


def _agree(name: str, way: str, found: Iterable[object], expected: Iterable[object]) -> None:
    for one, other in zip(found, expected, strict=True):
        if one != other and not (isinstance(one, float) and math.isclose(one, other, rel_tol=1e-3)):
            sys.exit(f"{name}: {way} gave {one}, and the native run {other}.")


def _model_row(stage: Stage, programs: dict[str, Program], name: str) -> list[str]:
    model, ways = MODELS[name], [way for way in programs if way != "rgpu" or not name.startswith("compiled")]
    times = {way: list[float]() for way in ways}
    for turn in range(1 + model.rounds):
        count = model.steps if turn or not name.startswith("compiled") else _WARM_UP
        answers = {way: ask(programs[way], name, count) for way in ways if way != "rgpu" or turn <= _RGPU_ROUNDS}
        for way, answer in answers.items():
            _agree(name, way, answer["results"], answers["native"]["results"])
            times[way] += [answer["seconds"]] * bool(turn)
    ms = {way: f"{statistics.median(seconds) * 1000:,.1f}" for way, seconds in times.items()}
    ratio, judging = _ratio(times["NearGPU"], times["native"]), stage.link == "loopback"
    gain = _ratio(times["rgpu"], times["NearGPU"]) if "rgpu" in times else None
    return [
        *(model.title, ms["native"], ms["NearGPU"], judged(ratio, most=model.most if judging else None)),
        *(ms.get("rgpu", ""), "" if gain is None else judged(gain, least=model.beats_rgpu if judging else None)),
        f"{answers['NearGPU']['calls']:.0f}",
    ]


def pytorch(stage: Stage) -> None:
    header = "native, ms", "NearGPU, ms", "times native", "rgpu, ms", "times faster", "calls"
    with stage.pytorch() as programs:
        print_table([TITLES[stage.link], *header], (_model_row(stage, programs, name) for name in MODELS))


def _array_rows(stage: Stage, programs: dict[str, Program]) -> Iterator[list[str]]:
    loopback, far = stage.link == "loopback", stage.link == "wifi"
    size = (40 if far else 200) * MB

    def rounds(name: str, count: int, turns: int, but: tuple[str, ...], slow: dict[str, int]) -> dict[str, list[float]]:
        """A peer in `slow` does a smaller count, and is scaled to the others'."""
        times = {way: list[float]() for way in programs if way not in but}
        for _ in range(1 + turns):
            for way, seconds in times.items():
                scale = count / slow[way] if way in slow and name in ("up", "down") else 1
                seconds.append(scale * ask(programs[way], name, slow.get(way, count))["seconds"])
        return {way: seconds[1:] for way, seconds in times.items()}

    def cells(times: dict[str, list[float]], unit: float, invert: bool = False) -> list[str]:
        medians = {way: statistics.median(seconds) for way, seconds in times.items()}
        figures = {way: unit / seconds if invert else unit * seconds for way, seconds in medians.items()}
        return [f"{figures[way]:,.{int(figures[way] < 200)}f}" if way in figures else "" for way in programs]

    times = rounds("wait", 20 if far else 200, 15, (), {})
    ratio = judged(_ratio(times["NearGPU"], times["raw TLS"]), most=3 if loopback else None)
    yield ["A waited call, µs", *cells(times, 1e6), f"{ratio} times raw TLS"]
    times = rounds("chain", 10_000, 3, ("raw TLS", "relayed TLS"), {"RPyC": 300 if far else 10_000, "torch RPC": 2000})
    gains = [_ratio(times[way], times["NearGPU"]) for way in ("RPyC", "torch RPC") if way in times]
    verdict = f"{judged(min(gains), least=10 if loopback else None)} times the faster peer" if gains else ""
    yield ["10,000 chained operations, µs each", *cells(times, 1e6), verdict]
    for name, title in (("up", "Upload"), ("down", "Download")):
        times = rounds(name, size, 3, ("native", "relayed TLS"), {"RPyC": 10 * MB})
        verdict = f"{judged(_ratio(times['raw TLS'], times['NearGPU']), least=0.7 if loopback else None)} of raw TLS"
        if stage.link == "gigabit":
            verdict = (
                f"{judged(8 * size / statistics.median(times['NearGPU']) / 1e9, least=0.95, digits=3)} of the link"
            )
        yield [f"{title}, MB/s", *cells(times, size / MB, invert=True), verdict]


def arrays(stage: Stage) -> None:
    with stage.arrays() as programs:
        print_table([TITLES[stage.link], *programs, "NearGPU"], _array_rows(stage, programs))


def _cupy_row(stage: Stage, programs: dict[str, Program], name: str) -> list[str]:
    rounds = [{way: ask(program, name, 1) for way, program in programs.items()} for _ in range(1 + _CUPY_ROUNDS)][1:]
    for answers in rounds:
        _agree(name, "NearGPU", answers["NearGPU"]["results"], answers["native"]["results"])
    native, ours = ([answers[way]["seconds"] for answers in rounds] for way in programs)
    ratio = judged(_ratio(ours, native), most=1.05 if stage.link == "loopback" else None)
    return [CUPY_PROGRAMS[name], *(f"{statistics.median(each) * 1000:,.0f}" for each in (native, ours)), ratio]


def cupy(stage: Stage) -> None:
    with stage.cupy() as programs:
        header = TITLES[stage.link], "native, ms", "NearGPU, ms", "times native"
        print_table([*header], (_cupy_row(stage, programs, name) for name in CUPY_PROGRAMS))


def main() -> None:
    sections = ("pytorch", "host", "hollow", "arrays", "cupy", *promises.SECTIONS)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--device", default="cpu", help="the lender's device")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS), help="the shaped ones need Linux")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()}")
    chosen = options.sections or sections
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
    environments.use_cores(Path(sys.executable))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stages = [stack.enter_context(staged(link, folder / link, options.device)) for link in options.links]
        installed = filter(importlib.util.find_spec, ("numpy", "torch", "transformers", "rgpu", "rpyc"))
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in installed)
        lent = stages[0].lender.json("status")["shared"][0]["name"]
        print(f"Lender: {lent}. Python {platform.python_version()}, {versions}; one thread each.\n")
        try:
            for name, table in (("host", host_time.on_the_cpu), ("hollow", host_time.on_the_hollow_gpu)):
                if name in chosen and options.device == "cpu" and sys.platform == "linux":
                    table(folder)
            for section in (pytorch, arrays, cupy):
                for stage in stages if section.__name__ in chosen else ():
                    section(stage)
            rows = (row for name in chosen if name in promises.SECTIONS for row in promises.SECTIONS[name](stages))
            print_table(["what", "measured", "ratio"], rows)
        except SystemExit:
            for errors in folder.glob("*/*.errors"):
                print(errors.read_text()[-3000:], file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
