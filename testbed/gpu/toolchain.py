"""Builds the stand-in GPU's kernels: `python -m testbed.gpu.toolchain HOME` serves a lender until its input ends.

The real CuPy takes the worker's arguments, decides the types and writes the code, and NVRTC compiles that. Then g++
builds it again, so that it can run. CuPy's public way to do all this needs a driver, hence its private names.
"""

import io
import json
import re
import select
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy._core import _carray, _kernel, _reduction, _scalar, core
from cupy.cuda import compiler

_ARRAY, _INDEXER, _SCALAR = 1, 2, 3
_DYNAMIC_SHARED = re.compile(r"extern __shared__ (.+?) (\w+)\[\];")
_INCLUDE = re.compile(r"^[ \t]*#include.*", re.MULTILINE)


class Compiled(NamedTuple):
    binary: bytes
    log: str
    lowered: dict[str, str]  # the name expressions


def with_headers(options: tuple[str, ...]) -> Any:
    return core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))


def nvrtc(source: str, options: Sequence[str] = (), names: Sequence[str] | None = None) -> Compiled:
    """Compile as CuPy would for an A100, or raise its CompileException."""
    full = (*with_headers(core.assemble_cupy_compiler_options(tuple(options))), "-ftz=true", "-arch=sm_80")
    full += ("-default-device",)
    program = compiler._NVRTCProgram(source, "/owners/scratch/0a1b.cubin.cu", name_expressions=names, method="cubin")
    binary, lowered = program.compile(full, log := io.StringIO())
    return Compiled(binary, log.getvalue(), lowered or {})


def generate(kind: str, arguments: dict[str, Any], types: list[Any], ranks: list[int], threads: int) -> str:
    """Return the text that CuPy compiles. Each of `types` is whether it is an array, its dtype, and its rank."""
    kernel = getattr(cupy, kind)(**arguments)
    dtypes = tuple(np.dtype(dtype) if is_array else None for is_array, dtype, _ in types)
    inputs, outputs = dtypes[: kernel.nin], dtypes[kernel.nin :]
    in_types, _, letters = _kernel._decide_params_type(kernel.in_params, kernel.out_params, inputs, outputs)
    if [*in_types] != [dtype for _, dtype, _ in types[: kernel.nin]]:
        raise TypeError(f"CuPy wants {in_types}.")
    infos = [
        _kernel._ArgInfo(_ARRAY, cupy.ndarray, np.dtype(dtype), rank, not rank, True)
        if is_array
        else _kernel._ArgInfo(_SCALAR, _scalar.CScalar, np.dtype(dtype), 0, True, True)
        for is_array, dtype, rank in types
    ]
    infos += [_kernel._ArgInfo(_INDEXER, _carray.Indexer, None, rank, True, True) for rank in ranks]
    if kind == "ElementwiseKernel":
        pieces = kernel.params, kernel.operation, kernel.name, kernel.preamble
        code = _kernel._get_elementwise_kernel_code(tuple(infos), letters, *pieces, **kernel.kwargs)
    else:
        infos.append(_kernel._ArgInfo(_SCALAR, _scalar.CScalar, np.dtype("int32"), 0, True, True))
        letters = _kernel._TypeMap((*letters._pairs, ("IndexT", "int32")))
        shape = kernel.nin, kernel.nout, kernel._params, tuple(infos), letters, kernel.name, threads
        pieces = kernel.reduce_type, kernel.identity, kernel.map_expr, kernel.reduce_expr, kernel.post_map_expr
        code = _reduction._ReductionKernel_get_cached_function_code(*shape, *pieces, kernel.preamble, kernel.options)
    return "".join(f"#include <{header}>\n" for header in core._cupy_header_list) + code


def _build_for_host(source: str, function: str, library: Path) -> None:
    code = _DYNAMIC_SHARED.sub(r"\1* \2 = (\1*)dynamic_shared;", _INCLUDE.sub("", source))
    text = f"#include <cupy/carray.cuh>\n{code}\nENTRY({int('__syncthreads' in code)}, {function})\n"
    folders = [f"-I{core._get_header_dir_path()}", "-include", str(Path(__file__).with_name("host.h"))]
    command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", "-fno-exceptions", *folders]
    done = subprocess.run([*command, "-xc++", "-", "-o", library], input=text, capture_output=True, text=True)
    if done.returncode:
        raise TypeError(f"g++ cannot build what NVRTC could: {re.findall('error.*', done.stderr)}")


def _do(job: dict[str, Any], library: Path) -> dict[str, Any]:
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in job["arguments"].items()}
    if job["kind"] == "RawModule":
        source, function = cupy.RawModule(**arguments).code, job["function"]
    else:
        source, function = generate(**job | {"arguments": arguments}), arguments["name"]
    compiled = nvrtc(source, arguments["options"], arguments.get("name_expressions"))
    if function is not None:
        if f".text.{compiled.lowered.get(function, function)}\0".encode() not in compiled.binary:
            return {"problem": "CUDA_ERROR_NOT_FOUND: named symbol not found"}
        _build_for_host(source, function, library)
    return {"log": compiled.log, "runs": function is not None}


def main() -> None:
    home, pause_s = Path(sys.argv[1]), 0.0
    while not select.select([sys.stdin], [], [], pause_s := min(pause_s + 0.001, 0.1))[0]:
        for path in home.glob("scratch/*/toolchain/*.job"):
            try:
                answer = _do(json.loads(path.read_text()), path.with_suffix(".so"))
            except compiler.CompileException as error:
                answer = {"log": str(error), "source": error.source}
            except Exception as error:
                answer = {"problem": f"{error!r}"}
            path.write_text(json.dumps(answer))
            path.replace(path.with_suffix(".done"))
            pause_s = 0.0  # jobs come in runs


if __name__ == "__main__":
    main()
