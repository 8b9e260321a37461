"""No text of a borrower's makes NVRTC look at a file. Each way is tried on a decoy, without the guard and with it."""

import contextlib
import ctypes
import json
import os
import random
import re
import sys
from pathlib import Path

import pytest

from neargpu.errors import Unsupported
from neargpu.protocol.ops import kernels as wire
from neargpu.worker.engines.arrays.kernels.build import plan
from neargpu.worker.engines.arrays.kernels.guard import HEADERS, OPENINGS, PROBING_MACROS, guard, prologue

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="watches the decoy with inotify")

X, Y = wire.Parameter("x", "T", False, True), wire.Parameter("y", "T", False, False)
FLOATS = [(True, "float32", 1)] * 2
KERNEL = '\nextern "C" __global__ void k(int* a) { a[0] = 1; }\n'
PASTE = "#define JOIN(a, b) a##b\n#define CAT(a, b) JOIN(a, b)\n"


def module(code, *options, names=(), translate=False):
    return wire.Module(code, names, translate, False, options=options)


def elementwise(operation="y = x", preamble="", loop_prep="", after_loop=""):
    return wire.Elementwise("k", (X,), (Y,), True, preamble, operation, loop_prep, after_loop, options=())


def reduction(**changes):
    pieces = {"map_expr": "x", "reduce_expr": "a + b", "post_map_expr": "y = a", "identity": "0", "reduce_type": "T"}
    return wire.Reduction("k", (X,), (Y,), True, "", **pieces | changes, options=())


def ways(path):
    """Each opens the file at `path` if it is compiled as it stands."""
    include, probe = f'#include "{path}"', f'("{path}")'
    return {
        "quotes": module(include),
        "angle brackets": module(f"#include <{path}>"),
        "a way out of a listed folder": module(f"#include <cupy/{'../' * 30}{path}>"),
        "include_next": module(f'#include_next "{path}"'),
        "a macro as the name": module(f'#define NAME "{path}"\n#include NAME'),
        "an option as the name": module("#include NAME", f'-DNAME="{path}"'),
        "a listed name that is a macro": module(
            f"#define cuda {path.parent}\n#define IT <cuda/{path.name}>\n#include IT"
        ),
        "a line splice": module(f'#inc\\\nlude "{path}"'),
        "a splice with a carriage return": module(f'#inc\\\r\nlude "{path}"'),
        "a comment inside": module(f'#/*\n*/include/**/"{path}"'),
        "a comment before": module(f"/* \n */ {include}"),
        "a comment that a splice closes": module(f"/* *\\\n/ {include}"),
        "a comment that is a string": module(f'const char* a = "/*";\n{include}\n// */'),
        "a comment that is a raw string": module(f'const char* a = R"(" /*)";\n{include}\n// */'),
        "a comment after a digit separator": module(f"int a = 1'0, b = '/*';\n{include}\n// */"),
        "a form feed": module(f"\f\v{include}"),
        "a carriage return": module(f"\r{include}"),
        "a digraph": module(f'%:include "{path}"'),
        "a trigraph": module(f'??=include "{path}"', "-std=c++14"),
        "a trigraph as a splice": module(f'#inc??/\nlude "{path}"', "-std=c++14"),
        "__has_include": module(f"#if __has_include{probe}\n#endif"),
        "__has_include outside a directive": module(f"bool there = __has_include{probe};"),
        "__has_include with a splice": module(f"bool there = __has_\\\ninclude{probe};"),
        "__has_include pasted": module(f"{PASTE}bool there = CAT(__ha, s_include){probe};"),
        "__has_include from single letters": module(f"{PASTE}bool there = CAT(CAT(_, _), CAT(h, as_include)){probe};"),
        "__has_include pasted by the compiler's macro": module(
            f"#include <cuda/std/cstdint>\nbool there = _NV_PASTE5(_, _h, as, _inc, lude){probe};"
        ),
        "underscores from a header's macro": module(
            "#include <cuda/std/cstdint>\n#undef _CCCL_HAS_BUILTIN\n#define _CCCL_HAS_BUILTIN(it, ...) it##__VA_ARGS__"
            + probe
            + "\nbool there = _CCCL_CHECK_BUILTIN(has_include);"
        ),
        "__has_include in an option": module(f"bool there = THERE{probe};", "-DTHERE=__has_include"),
        "a header unit": module(f'import "{path}";', "--std=c++20"),
        "an option": module("", f"--pre-include={path}"),
        "an option in two strings": module("", "--pre-include", str(path)),
        "a search path": module(f"#include <{path.name}>", f"-I{path.parent}"),
        "a name expression": module(KERNEL, names=(f"k\n{include}\n",)),
        **{field: elementwise(**{field: f"\n{include}\n"}) for field in ("preamble", "operation", "after_loop")},
        "the start of loop_prep": elementwise(loop_prep=f"{include}\n"),
        "a comment across fields": elementwise(preamble="#/*", operation=f'*/include "{path}"\n'),
        "a comment that hides its end": elementwise(preamble="/*", operation=f'"*/ /*"*/ {include}\n'),
        "pieces in two fields": elementwise(f"y = CAT(BARS, has_include){probe}", preamble=f"{PASTE}#define BARS __"),
        **{
            field: reduction(**{field: f"\n{include}\n"})
            for field in ("map_expr", "reduce_expr", "post_map_expr", "identity", "reduce_type")
        },
    }


def unguarded(source):
    """What CuPy would be given with no lender in between."""
    fields = {name: getattr(source, name) for name in source.__struct_fields__}
    if isinstance(source, wire.Module):
        return "RawModule", fields
    return f"{type(source).__name__}Kernel", fields | {"in_params": "T x", "out_params": "T y"}


@pytest.fixture(scope="module")
def compile_it(toolchain):
    def compile_it(kind, arguments):
        """Return the log."""
        ranks = [1] * (1 + (kind == "ReductionKernel"))
        code = arguments.get("code") if kind == "RawModule" else toolchain.generate(kind, arguments, FLOATS, ranks, 32)
        try:
            return toolchain.nvrtc(code, arguments["options"], arguments.get("name_expressions")).log
        except toolchain.compiler.CompileException as error:
            return str(error)

    return compile_it


class Decoy:
    def __init__(self, path):
        self.path, library = path, ctypes.CDLL(None)
        path.write_text("the owner's secret\n")
        self.events = library.inotify_init1(os.O_NONBLOCK)
        assert library.inotify_add_watch(self.events, bytes(path), 0x20) > 0  # IN_OPEN

    def was_opened(self):
        try:
            return bool(os.read(self.events, 65536))
        except BlockingIOError:
            return False


@pytest.fixture(scope="module")
def decoy(tmp_path_factory):
    decoy = Decoy(tmp_path_factory.mktemp("owner") / "decoy")
    yield decoy
    os.close(decoy.events)


@pytest.mark.parametrize("way", ways(Path("/a/b")))
def test_a_way_to_a_file_works_without_the_guard_and_not_with_it(compile_it, decoy, way):
    source = ways(decoy.path)[way]
    compile_it(*unguarded(source))
    assert decoy.was_opened()
    try:
        said = compile_it(*plan(source)[:2])
    except Unsupported as error:
        said = str(error)
    assert not decoy.was_opened() and "secret" not in said


def test_a_macro_cannot_steer_an_include_inside_a_listed_header():
    code = plan(module('#define ROOT /etc\n#include "cuda_fp16.h"', "-DOTHER=/etc", "-DNDEBUG", "-DCUPY_USE_JITIFY"))
    text = code.arguments["code"]
    assert text.rindex("#include") < text.index("#define") and code.arguments["options"] == ("-DNDEBUG",)


def test_cupy_includes_nothing_after_the_borrowers_first_text(toolchain, monkeypatch):
    """It has a second way to write a reduction, on CUB, which the stand-in GPU does not take."""
    from cupy._core import _cub_reduction, _kernel

    class Captured(Exception):
        pass

    def capture(source, *_, **__):
        raise Captured(source)

    monkeypatch.setattr(toolchain.compiler, "_compile_module_with_cache", capture)
    given, letters = plan(reduction()).arguments, _kernel._TypeMap((("T", "float16"),))
    expressions = [given[name] for name in ("map_expr", "reduce_expr", "post_map_expr", "reduce_type")]
    with pytest.raises(Captured) as on_cub:
        _cub_reduction._SimpleCubReductionKernel_get_cached_function.__wrapped__(
            *expressions, (), (), letters, "k", 32, given["identity"], given["preamble"], (), 4
        )
    halves = [(True, "float16", 1)] * 2
    texts = [toolchain.generate(*plan(elementwise())[:2], halves, [1], 32), str(on_cub.value)]
    for text in (*texts, toolchain.generate(*plan(reduction())[:2], halves, [1, 1], 32)):
        assert text.rindex("#include") < text.index(f"#undef {PROBING_MACROS[0]}") < text.index("/*[")


@pytest.mark.parametrize(
    "line",
    ['#embed "@"', '#import "@"', '#line 1 "@"', '# 1 "@"', '#pragma GCC dependency "@"', '#pragma hdrstop("@")'],
)
def test_directives_that_name_a_file_to_other_compilers_never_reach_this_one(line):
    assert "@" not in guard("code", line).text and "#error" in guard("code", line).text


def test_what_the_guard_cannot_stop_opens_nothing(compile_it, decoy):
    """A macro can paste `_Pragma` together, and a string can hold any assembly."""
    path = decoy.path
    pragmas = [f'GCC dependency "{path}"', f'GCC pch_preprocess "{path}"', f'include_alias("a", "{path}")']
    pragmas += [f'hdrstop("{path}")', f'comment(lib, "{path}")', f'once\n#include "{path}"']
    code = "\n".join('_Pragma("{}")'.format(each.replace('"', '\\"').replace("\n", "\\n")) for each in pragmas)
    compile_it(*plan(module(f'{code}\n__location__(has_include("{path}") x) int a;'))[:2])
    for line in (f'.file 9 "{path}"', f'.include "{path}"', f'#include "{path}"', f'# 1 "{path}"\nerror;'):
        assembly = f"}}\n{line}\n.entry other() {{\n.loc 9 1 1\n"
        made = plan(module(f'extern "C" __global__ void k() {{ asm({json.dumps(assembly)}); }}', "-G", "-lineinfo"))
        compile_it(*made[:2])
    assert not decoy.was_opened()


def test_no_jumble_of_pieces_passes_the_guard_with_a_directive():
    pieces = [*"#\n\n \t\\\"'/*\r\f()", "include", "%:", "??=", "??/", "/*", "*/", "//", 'R"(', ')"', "1'"]
    choose, passed = random.Random(0).choices, 0
    for _ in range(10_000):
        with contextlib.suppress(Unsupported):
            joined = "\n".join(guard("code", "".join(choose(pieces, k=8))).text for _ in range(2))
            # A second reading: the standard's first phases, with comments or without, as if no string hid any.
            spliced = joined.replace("??/", "\\").replace("??=", "#").replace("\\\n", "")
            for read in (spliced, re.sub(r"//.*|/\*(?s:.*?)\*/", " ", spliced)):
                assert set(re.findall(r"^\s*(?:#|%:)\s*(\S*)", read, re.MULTILINE)) <= {"error"}, joined
            passed += 1
    assert passed > 2000


def test_ordinary_code_passes_and_keeps_its_lines(compile_it):
    code = r"""
    /* A heading
       # of threads: 32, as in #include <secret.h> */
    #ifndef __CUDACC_RTC__
    #  include <stdio.h>
    #endif
    #  include "cuda_fp16.h"  // for half
    #define NAMED(kind, n) /* joins
        two words */ add_##kind##_##n
    #define TEXT(x) \
        #x
    #
    extern "C" __global__ void NAMED(half, 2)(half* a) {
        #pragma unroll
        for (int _ = 0; _ < 1'000; _++) printf("/* #%d: µ??? // %s \"", _, TEXT(a));
        int unused = '"';
    }""".replace("\n", "\r\n")
    made = plan(module(f"\ufeff{code}"))
    log = made.listing.translate(compile_it(*made[:2]), made.arguments["code"])
    assert log.startswith('code(16): warning #177-D: variable "unused"') and "error" not in log


def test_common_small_headers_and_other_compilers_hints_pass(compile_it):
    headers = "builtin_types.h device_types.h driver_types.h cuda/std/numbers cuda/std/cstring".split()
    hints = "STDC FP_CONTRACT OFF", "GCC unroll 4", "GCC ivdep", "clang loop unroll(full)", "simd"
    lines = [*(f"#include <{header}>" for header in headers), *(f"#pragma {hint}" for hint in hints)]
    assert "error" not in compile_it(*plan(module("\n".join(lines) + KERNEL))[:2])


def test_a_log_refers_to_the_borrowers_lines_and_to_headers_by_name_alone(compile_it):
    lines = "#include <cupy/complex.cuh>", "struct S {};", "int v;", "float v;", "void f(complex<S> z) { z * z; }"
    made = plan(module("\n".join(lines)))
    log = made.listing.translate(compile_it(*made[:2]), made.arguments["code"])
    assert re.search(r"^code\(4\): error: .* at code\(3\)", log, re.MULTILINE) and "/" not in log
    assert re.search(r"^arithmetic.h\(\d+\): error", log, re.MULTILINE) and '[with T=S]" at code(5)' in log


def test_cucomplex_is_translated_to_cupys_complex(compile_it):
    code = "#include <cuComplex.h>\n__device__ complex<float> twice(cuFloatComplex z) { return cuCaddf(z, z); }"
    assert [compile_it(*plan(module(code, translate=on))[:2]).count("error") > 0 for on in (False, True)] == [1, 0]


def test_every_allowed_option_is_one_of_nvrtcs(compile_it):
    options = """--std=c++14 --use_fast_math -prec-div=false --prec-sqrt=true --fmad=false --maxrregcount=64 -w -G
        --extra-device-vectorization -restrict --device-int128 --dopt=on --diag-suppress=177,550 -Xptxas=-O2
        --ptxas-options=-dlcm=cg -DNDEBUG -D__CUDA_NO_HALF_OPERATORS__ -DA --define-macro=B=2 -DC=3 -UC"""
    code = 'static_assert(A + B == 3, "");\n#ifdef C\n#error\n#endif'
    assert compile_it(*plan(module(code + KERNEL, *options.split()))[:2]) == ""


def test_an_options_value_may_be_the_next_string_and_the_devices_architecture_wins(compile_it):
    options = "-D A=2 -D NDEBUG -DB -U B -Xptxas -O3 --maxrregcount 32 --fmad false -arch sm_75 -arch=compute_90"
    source = module('static_assert(A == 2 && __CUDA_ARCH__ == 800, "");\n#ifdef B\n#error\n#endif', *options.split())
    assert "error" not in compile_it(*unguarded(source)) and compile_it(*plan(source)[:2]) == ""
    assert plan(source).arguments["options"] == ("-DNDEBUG", "-Xptxas=-O3", "--maxrregcount=32", "--fmad=false")
    for refused in (["-Xptxas", "-o=/a"], ["-Xptxas"], ["-D"], ["-arch", "-I/a"], ["-D", "-I/a"]):
        with pytest.raises(Unsupported, match="does not take the compiler option"):
            plan(module("", *refused))


@pytest.fixture(scope="module")
def folders(toolchain):
    return [Path(option[2:]) for option in toolchain.with_headers(()) if option[:2] == "-I"]


def test_every_listed_header_exists(folders):
    missing = {header for header in HEADERS if not any((folder / header).is_file() for folder in folders)}
    assert missing <= {"curand_kernel.h"}  # which comes with cuRAND, a large package that the tests do without
    assert prologue(["mma.h", "mma.h"]).count("#include") == 1


def test_no_macro_of_the_headers_is_left_that_could_start_a_probe(toolchain, folders):
    """It fails when a new CuPy or CUDA brings one that must join PROBING_MACROS."""
    starts = {"_", "__"} | {word[at:] for word in OPENINGS for at in (0, 1, 2)}
    builtins = re.findall(r"/\S*libnvrtc-builtins\S*", Path("/proc/self/maps").read_text())[:1]
    assert builtins
    found = set()
    for file in {*map(Path, builtins), *(each for folder in folders for each in folder.rglob("*") if each.is_file())}:
        text = file.read_bytes().decode("latin-1").replace("\\\n", " ")
        for name, parameters, body in re.findall(r"#[ \t]*define[ \t]+(\w+)(\([^)]*\))?(.*)", text):
            # No paste can reach into a string, nor the middle of a header's name.
            words = re.findall(r"\w+", re.sub(r'//.*|/\*.*?\*/|"(?:\\.|[^"\\])*"|\.h>', "", body))
            if starts.intersection(words) - set(re.findall(r"\w+", parameters)):
                found.add(name)
    # The form of __location__ that pastes is for Microsoft's compiler, and __global__ needs the other.
    assert "MDSPAN_IMPL_HAS_INCLUDE" in found and found - set(PROBING_MACROS) == {"__location__"}
