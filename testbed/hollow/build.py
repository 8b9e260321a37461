"""Compiles the stand-ins, once for each set of NVIDIA's libraries. The few calls whose answers matter are in c/."""

import hashlib
import json
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from ..environments import CACHE, alone, unpacked
from .stubs import read_prototypes, stub

_HERE = Path(__file__).parent
_NVML_SOURCES = [_HERE / "c" / name for name in ("card.c", "nvml.c")]
_REPLACED = ("cudart", "cublas", "cublasLt", "cudnn", "cufft", "curand", "cusolver", "cusparse")
_COMPILE = ["gcc", "-shared", "-fPIC", "-O1", "-D_GNU_SOURCE", f"-I{_HERE / 'c'}"]
_BLANK_NVRTC = "int nvrtcVersion(int *major, int *minor) { *major = %s; *minor = %s; return 0; }"


def unsupported() -> str | None:
    """Say what this machine lacks for a hollow GPU, if anything."""
    fits = (sys.platform, platform.machine()) == ("linux", "x86_64") and shutil.which("gcc") and shutil.which("nm")
    return None if fits else "needs Linux on x86-64, with gcc and binutils"


def _once(name: str, inputs: Iterable[object], build: Callable[[Path], None]) -> Path:
    """Return a folder that `build` has filled from these very inputs and sources."""
    sources = [*sorted(_HERE.glob("c/*")), _HERE / "build.py", _HERE / "stubs.py"]
    digest = hashlib.sha256(repr([*inputs, *(path.read_bytes() for path in sources)]).encode()).hexdigest()
    folder = CACHE / "hollow" / f"{name}-{digest[:12]}"
    with alone(folder.name):
        if not (folder / "built").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            build(folder)
            (folder / "built").touch()
    return folder


def build_nvml() -> Path:
    def build(folder: Path) -> None:
        name = "libnvidia-ml.so.1"
        subprocess.run([*_COMPILE, *_NVML_SOURCES, f"-Wl,-soname,{name}", "-o", folder / name], check=True)

    return _once("nvml", [], build)


def build_cuda(python: str) -> Path:
    asked = [python, "-I", "-c", "import sysconfig; print(sysconfig.get_path('platlib'))"]
    packages = Path(subprocess.check_output(asked, text=True).strip()).resolve()
    if not any(packages.glob("nvidia/*/lib/libcudnn.so.*")):
        raise RuntimeError(f"{python} has no CUDA build of PyTorch. `tests/run --setup` makes an environment that has.")
    installed = sorted(path.name for name in ("nvidia", "cupy") for path in packages.glob(f"{name}_*.dist-info"))
    return _once("cuda", [packages, installed], lambda folder: _build_cuda(packages, folder))


def _build_cuda(packages: Path, folder: Path) -> None:
    nvidia = packages / "nvidia"
    (runtime,) = packages.glob("nvidia_cuda_runtime*.dist-info")
    major, minor = runtime.name.rpartition("-")[0].partition("-")[2].split(".")[:2]
    # The runtime's headers need a few of the compiler's, which PyTorch does not bring.
    compiler = "nvidia-cuda-crt" if int(major) >= 13 else f"nvidia-cuda-nvcc-cu{major}"
    headers = unpacked(compiler, f"{major}.{minor}")
    includes = [*nvidia.glob("*/include"), *headers.glob("nvidia/*/include")]
    core = folder / "libcore.so"
    sources = [path for path in _HERE.glob("c/*.c") if path not in _NVML_SOURCES]
    flags = [*(f"-I{path}" for path in includes), "-Wl,-soname,libcore.so,-Bsymbolic"]
    subprocess.run([*_COMPILE, *flags, *sources, "-o", core], check=True)

    written, prototypes = _exports(core), read_prototypes(nvidia.glob("*/include/[cn][uv]*.h"))

    def link(path: Path, soname: str, names: set[str], more: str = "") -> None:
        stubs = [stub(name, prototypes.get(name, [])) for name in sorted(names - written)]
        (versions := folder / "versions").write_text(f"{soname} {{ global: *; }};")  # as NVIDIA names them
        options = f"-Wl,-soname,{soname},--version-script,{versions},-rpath,{folder},--no-as-needed"
        command = [*_COMPILE, "-O0", "-xc", "-", "-xnone", options, core, "-o", path]
        subprocess.run(command, input="\n".join(['#include "context.h"', more, *stubs]), text=True, check=True)

    for real in (path for name in _REPLACED for path in nvidia.glob(f"*/lib/lib{name}.so.*")):
        link(folder / real.name, real.name, _exports(real))
    driver = {name for name in prototypes if re.match("cu(?!File)[A-Z]", name)}
    link(folder / "libcuda.so.1", "libcuda.so.1", driver | {f"{name}_v2" for name in driver})
    (nvrtc,) = nvidia.glob("*/lib/libnvrtc.so.*")
    (folder / "blank").mkdir()
    link(folder / "blank/nvrtc.so", nvrtc.name, _exports(nvrtc) - {"nvrtcVersion"}, _BLANK_NVRTC % (major, minor))
    linked = {str(module): offsets for module in packages.glob("cupy*/**/*.so") if (offsets := _runtime_in(module))}
    (folder / "linked.json").write_text(json.dumps(linked))


def _symbols(library: Path, *options: str) -> dict[str, int]:
    listing = subprocess.run(["nm", "--defined-only", *options, library], capture_output=True, text=True).stdout
    return {name: int(address, 16) for address, name in re.findall(r"^(\w+) [tT] (\w+)(?:@.*)?$", listing, re.M)}


def _exports(library: Path) -> set[str]:
    return {name for name in _symbols(library, "--dynamic") if name.lstrip("_").startswith(("cu", "nv"))}


def _runtime_in(module: Path) -> dict[str, int]:
    """Return how far each of the runtime's functions lies from the entry of a module that has it linked in."""
    symbols = _symbols(module)
    if "cudaMalloc" not in symbols:
        return {}
    entry = symbols["PyInit_" + module.name.partition(".")[0]]
    return {name: address - entry for name, address in symbols.items() if re.match("(__)?cuda[A-Z]", name)}
