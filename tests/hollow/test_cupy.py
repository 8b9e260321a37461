"""CuPy's questions about a device, and its memory, beside direct use."""

import re

import numpy as np
import pytest

from neargpu.client.gpu import dispatcher_of
from neargpu.protocol.ops import services
from neargpu.worker.engines.arrays import internals
from tests.client.arrays import test_operations as arrays
from tests.client.cupy import test_scipy as scientific

QUERIES = """
    import json, cupy
    from cupy.cuda import runtime
    device = cupy.cuda.Device()
    facts = {name: repr(value) for name, value in runtime.getDeviceProperties(0).items()}
    versions = runtime.runtimeGetVersion(), runtime.driverGetVersion()
    print(json.dumps([facts, device.compute_capability, device.attributes, versions, device.mem_info[1]]))
"""


def test_every_device_query_gives_what_direct_use_does(bench):
    direct, borrowed = bench.both(QUERIES, cpu_wheel=True)
    assert borrowed == direct and direct[1] == "86" and "False" in direct[0].values()


def test_emptying_the_caches_frees_what_fft_plans_hold(blank_bench):
    with blank_bench.laptop.borrow() as gpu:
        asking = dispatcher_of(gpu).services
        gpu.xp.fft.fft(gpu.xp.ones(2**20, complex))[0].get()
        assert asking.ask(services.MEMORY, services.Memory).reserved >= 2**25
        asking.tell(services.TIDY)
        assert asking.ask(services.MEMORY, services.Memory).reserved == 0


@pytest.fixture(scope="module")
def card(blank_bench):
    with blank_bench.laptop.borrow() as gpu:
        yield gpu


def outline(result):
    if isinstance(result, tuple | list):
        return [*map(outline, result)]
    array = result if hasattr(result, "dtype") else np.asarray(result)
    return array.shape, array.dtype


# CuPy's code for these reads what a kernel has computed or NVRTC has compiled, and a blank card has neither.
NEED_VALUES = r"solve\(xp.stack|matrix_rank|binary_propagation|signal\.(lfilter|filtfilt|sosfilt)"
CUPY_REFUSES = r"signal\.(convolve|correlate)\(im"  # it chooses a method only in one dimension
CASES = [*arrays.UFUNCS, *arrays.REDUCTIONS, *arrays.TRANSFORMS, *arrays.cases(arrays.PREDICTED), *scientific.PREDICTED]


@pytest.mark.parametrize("case", [case for case in CASES if not re.search(f"{NEED_VALUES}|{CUPY_REFUSES}", case)])
def test_the_real_cupy_takes_each_call_and_gives_what_was_predicted(card, case):
    dispatcher_of(card).services.tell(services.TIDY)  # no kernel writes a status, so CuPy must find fresh zeros there
    if case in scientific.PREDICTED:
        found = scientific.evaluate(case, card.xp._scipy, card.xp.array)
        expected = scientific.evaluate(case, scientific.scipy, np.array)
    else:
        found, expected = arrays.evaluate(case, card.xp), arrays.evaluate(case, np)
    card.synchronize()
    assert outline(found) == outline(expected)


# Like NVRTC on Windows, this one takes no path with a letter outside ASCII.
ACCENTED = """
    import pathlib, runpy, sys, tempfile
    from cupy.cuda import compiler

    def only_ascii(function):
        def checked(*arguments):
            assert repr(arguments).isascii(), arguments
            return function(*arguments)
        return checked

    home, before = pathlib.Path(__file__).with_name("José"), pathlib.Path.cwd()
    for name in ("cupy", "cuda"):
        (home / name).mkdir(parents=True)
        (home / name / f"{name}.h").write_text(f"#define {name.upper()} 1")
    tempfile.tempdir = str(home)
    for name in ("createProgram", "compileProgram"):
        setattr(compiler.nvrtc, name, only_ascii(getattr(compiler.nvrtc, name)))
    runpy.run_path(sys.argv[1])["give_nvrtc_ascii_paths"]()
    source = '#include <cupy.h>\\n#include <cuda.h>\\nextern "C" __global__ void both(int* x) { *x = CUPY + CUDA; }'
    code, _ = compiler.compile_using_nvrtc(source, (f"-I{home}/cupy", f"-I{home}/cuda"))
    print(b"both" in code and pathlib.Path.cwd() == before)
"""


def test_nvrtc_compiles_from_a_folder_with_an_accent_and_never_sees_it(bench):
    assert bench.output(bench.directly(bench.script(ACCENTED), internals.__file__)) == "True\n"
