"""The Python environments that the tests use. Each is made when it is first needed, and again when its recipe changes.

It needs only the standard library, since `tests/run` starts from a bare Python.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
CACHE = ROOT / ".ci" / "cache"
MAIN, OTHER = ROOT / ".venv", CACHE / "other-python"

CORES = CACHE / "cores"
LLAMA, OLLAMA, GGUF = CACHE / "llama.cpp", CACHE / "ollama", CACHE / "gguf"

TORCH_VERSIONS = ["2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]  # a test holds it to the supported range
NEWEST = TORCH_VERSIONS[-1]
OUTSIDE_LIBRARIES = {"torchvision": "0.29", "bitsandbytes": "0.51"}  # tried beside that one
_MAIN_TORCH = "torch==2.13.0"
_CUPY = "cupy-cuda13x==14.3.*"  # the stand-ins for a GPU depend on its insides

# A confined worker cannot write bytecode, so what it imports is compiled beforehand, by importing it.
_WORKER_IMPORTS = """
import contextlib, importlib
for name in '''neargpu.worker.engines.pytorch.engine numpy.fft numpy.linalg numpy.ma numpy.random cupy
wgpu.backends.wgpu_native cupyx.scipy.ndimage scipy.fft scipy.linalg scipy.ndimage scipy.signal
scipy.special'''.split():
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
"""


def python_of(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def torch_folder(version: str, python: str | None = None) -> Path:
    return CACHE / f"torch-{version}{'-other-python' if python else ''}"


def is_ready(folder: Path) -> bool:
    return (folder / "recipe").exists()


def _run(*command: str | Path) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    subprocess.run(command, cwd=ROOT, env=variables, check=True)


@contextlib.contextmanager
def alone(name: str) -> Iterator[None]:
    """Tests that run side by side may want the same environment at once."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _made(folder: Path, recipe: object, make: Callable[[], None]) -> Path:
    digest = hashlib.sha256(repr([recipe, ROOT]).encode()).hexdigest()
    with alone(folder.name):
        if not is_ready(folder) or (folder / "recipe").read_text() != digest:
            print(f"Setting up {folder.relative_to(ROOT)}", file=sys.stderr, flush=True)
            make()
            (folder / "recipe").write_text(digest)
    return folder


def _uv(*arguments: str | Path) -> None:
    tools = CACHE / "uv"

    def make() -> None:
        _run(sys.executable, "-m", "venv", "--clear", tools)
        _run(python_of(tools), "-m", "pip", "install", "--quiet", "uv")

    _run(python_of(_made(tools, "uv", make)).with_name("uv"), "--quiet", *arguments)


def unpacked(package: str, release: str) -> Path:
    """Return a folder with one package's files."""
    folder, requirement = CACHE / f"{package}-{release}", f"{package}=={release}.*"
    install = "pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, requirement
    return _made(folder, requirement, lambda: _uv(*install))


def _project() -> bytes:
    return (ROOT / "pyproject.toml").read_bytes()


def _fastest_python() -> str:
    """The tests start about a thousand Pythons. A distribution's build is optimised, where pyenv's is not."""
    same = f"import ensurepip, sys; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})"
    system = "/usr/bin/python3"
    usable = Path(system).exists() and not subprocess.run([system, "-c", same], capture_output=True).returncode
    return system if usable else sys.executable


def _add_project(folder: Path, extras: str, *requirements: str) -> None:
    _uv("pip", "install", "--python", folder, "--editable", f".[{extras}]", *requirements)
    _run(python_of(folder), "-c", _WORKER_IMPORTS)


def main_environment() -> Path:
    """The one that the tests run in. One that is there already keeps what else its owner has put in it."""
    extras = "pool,test,test-engines,test-models,test-pytorch,lint"
    # CuPy imports without a GPU, which lets the tests hold the allowlist against it.
    cupy = [_CUPY] if sys.platform != "darwin" else []

    def make() -> None:
        if not python_of(MAIN).exists():
            _run(_fastest_python(), "-m", "venv", MAIN)
        _run(python_of(MAIN), "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", _MAIN_TORCH)
        _add_project(MAIN, extras, _MAIN_TORCH, *cupy)
        _run(python_of(MAIN), "-m", "compileall", "-q", "app", "testbed")

    return _made(MAIN, [_project(), _MAIN_TORCH, extras, cupy], make)


def torch_environment(version: str, python: str | None = None) -> Path:
    """PyPI's build of a PyTorch release, which on Linux is a CUDA build.

    The newest also has CuPy, for the hollow GPU. The oldest has the oldest NumPy that a PyTorch program may have.
    """
    folder, extras, requirements = torch_folder(version, python), "test,test-pytorch", [f"torch=={version}.*"]
    if version == NEWEST and sys.platform == "linux" and python is None:
        extras, requirements = f"{extras},cuda13,scipy", [*requirements, _CUPY]

    def make() -> None:
        _uv("venv", "--clear", "--python", python or _fastest_python(), folder)
        _add_project(folder, extras, *requirements)
        if version == TORCH_VERSIONS[0] and python is None:
            _uv("pip", "install", "--python", folder, "numpy==1.26.*")

    return _made(folder, [_project(), python, extras, requirements], make)


def libraries_environment(packages: list[str]) -> Path:
    """PyPI's newest PyTorch and other packages, as a user would have them. Delete the folder to get newer ones."""
    folder = CACHE / "libraries"

    def make() -> None:
        _uv("venv", "--clear", "--python", _fastest_python(), folder)
        _uv("pip", "install", "--compile-bytecode", "--python", folder, "msgspec", *packages)
        _run(python_of(folder), "-m", "testbed.models")

    return _made(folder, packages, make)


_BUILD_CORES = """
import importlib.util, pathlib, runpy, sys
from concurrent.futures import ThreadPoolExecutor
from app.cores.builds import BORROWER, WORKER, Core
if spec := importlib.util.find_spec("torch"):
    torch = pathlib.Path(spec.origin).parent
    version = runpy.run_path(str(torch / "version.py"))["__version__"]
    cores = [Core(name, version, str(torch), pathlib.Path()) for name in (BORROWER, WORKER)]
    [*ThreadPoolExecutor().map(Core.build, [core for core in cores if not (core.built() or core.obstacle())])]
    sys.exit("".join(f"No {core.name} core, since {core.obstacle()}.\\n" for core in cores if not core.built()) or None)
"""


def cores(python: Path) -> Path:
    """Build both cores for an environment's PyTorch, and return the folder for NEARGPU_CORES."""
    subprocess.run([python, "-c", _BUILD_CORES], cwd=ROOT, env=os.environ | {"NEARGPU_CORES": str(CORES)})
    return CORES


def use_cores(python: Path) -> None:
    """Have this process and all that it starts use them, unless NEARGPU_CORES says otherwise."""
    if "NEARGPU_CORES" not in os.environ:
        os.environ["NEARGPU_CORES"] = str(cores(python))


def from_conda(folder: Path) -> Path:
    """Install LLAMA or OLLAMA, in the way that `neargpu install` does."""
    spec = f"{folder.name} {'9222.*' if folder == LLAMA else '0.24.*'} cpu*"

    def make() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        command = python_of(MAIN), "-m", "app.broker.workers.llama_download", folder, spec
        subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)

    return _made(folder, spec, make)


def gguf_models(downloaded: list[str]) -> Path:
    recipe = [(ROOT / "testbed" / "gguf_models.py").read_bytes(), downloaded]
    return _made(GGUF, recipe, lambda: _run(python_of(MAIN), "-m", "testbed.gguf_models", GGUF))


def other_python() -> Path:
    """Another Python version with only NumPy, for `neargpu run`, and the wheel that it would fetch for that."""
    ours = sys.version_info[1]
    asked = [python_of(MAIN), "-c", "import msgspec; print(msgspec.__version__)"]
    msgspec = "msgspec==" + subprocess.check_output(asked, text=True).strip()

    def make() -> None:
        shutil.rmtree(OTHER, ignore_errors=True)
        for python in _pythons([minor for minor in (14, 13, 12, 11) if minor != ours]):
            if not subprocess.run([python, "-m", "venv", "--clear", OTHER / "env"], capture_output=True).returncode:
                break
        else:
            raise FileNotFoundError(f"there is no Python from 3.11 to 3.14 but 3.{ours}")
        pip = [python_of(OTHER / "env"), "-m", "pip", "--quiet"]
        _run(*pip, "install", "numpy")
        _run(*pip, "download", "--dest", OTHER / "wheels", msgspec)
        _run(*pip, "uninstall", "--yes", "pip")

    return _made(OTHER, [ours, msgspec], make)


def _pythons(minors: list[int]) -> Iterator[str | Path]:
    for minor in minors:
        yield from filter(None, [shutil.which(f"python3.{minor}")])
        yield from Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/python")
    if shutil.which("micromamba"):
        _run(*"micromamba create --yes --quiet -c conda-forge -p".split(), OTHER / "base", f"python=3.{minors[0]}")
        yield OTHER / "base" / "bin" / "python"
