"""Lists the GPUs that WebGPU reaches, each once and under a key that lasts, and finds the one that a key means."""

import functools
import importlib.util
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from ....protocol.ops.webgpu import VERSION
from ....protocol.worker_ipc import Adapter
from .vulkan import Physical, physical_devices

# Vulkan comes first wherever it is, since only it tells identical GPUs apart. OpenGL would list them all again.
_BACKENDS = {"win32": ["Vulkan", "DX12"], "darwin": ["Metal"]}.get(sys.platform, ["Vulkan"])
_VULKAN = "Vulkan"


def wgpu_problem() -> str | None:
    spec = importlib.util.find_spec("wgpu")
    if spec is None or spec.origin is None:
        return "wgpu is not installed"
    version = _version(Path(spec.origin))
    return None if version.startswith(VERSION) else f"wgpu {version} is installed, and NearGPU works with {VERSION}x"


def _version(origin: Path) -> str:
    """Read wgpu's version without importing it, or looking through every package's metadata."""
    file = origin.with_name("_version.py")
    found = re.search(r'^__version__ = "(.+)"', file.read_text("utf-8"), re.MULTILINE) if file.is_file() else None
    return found[1] if found else "of an unknown version"


@functools.cache
def _offered() -> list[Any]:
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    set_instance_extras(backends=_BACKENDS)
    return list(wgpu.gpu.enumerate_adapters_sync())


def _facts(offered: Any) -> Physical:
    info = offered.info
    return Physical(info["device"], info["vendor_id"], info["device_id"], "", -1, info["adapter_type"] == "CPU", None)


def _key(gpu: Physical) -> str:
    if gpu.software:  # whose UUID changes with each release
        return f"webgpu-software-{gpu.vendor:x}"
    return f"webgpu-{gpu.vendor:x}-{gpu.model:x}-{gpu.uuid or '-'.join(gpu.name.lower().split())}"


def distinct(found: list[Physical]) -> list[Adapter]:
    """Keep each model as its first driver lists it. Twins that cannot be told apart are listed once, as such."""
    drivers: dict[tuple[int, int], int] = {}
    gpus = [gpu for gpu in found if drivers.setdefault((gpu.vendor, gpu.model), gpu.driver) == gpu.driver]
    counts = Counter(map(_key, gpus))
    return [
        Adapter(key, gpu.name, gpu.vendor, gpu.uuid, gpu.software, gpu.memory, counts[key] > 1 and not gpu.software)
        for key, gpu in {_key(gpu): gpu for gpu in gpus}.items()
    ]


def _vulkan() -> list[Physical]:
    return physical_devices() if _VULKAN in _BACKENDS else []


def _beyond_vulkan() -> list[Any]:
    if _BACKENDS == [_VULKAN] or wgpu_problem():
        return []
    return [each for each in _offered() if each.info["backend_type"] != _VULKAN]


def list_adapters() -> list[Adapter]:
    return distinct([*_vulkan(), *map(_facts, _beyond_vulkan())])


def paired_with(listed: list[Physical], offered: list[Any]) -> list[tuple[Physical, Any]]:
    """Match Vulkan's list with wgpu's. Twins go by their order, and only if wgpu shows them all."""
    pairs: list[tuple[Physical, Any]] = []
    for model in dict.fromkeys(gpu[:3] for gpu in listed):
        ours = [gpu for gpu in listed if gpu[:3] == model]
        theirs = [each for each in offered if each.info["backend_type"] == _VULKAN and _facts(each)[:3] == model]
        if len(ours) == len(theirs):
            pairs += zip(ours, theirs, strict=True)
    return pairs


def open_adapter(key: str | None) -> Any:
    """Return wgpu's adapter for exactly this GPU."""
    listed, others = _vulkan(), [(_facts(each), each) for each in _beyond_vulkan()]
    if any(each.key == key and not each.twinned for each in distinct([*listed, *(gpu for gpu, _ in others)])):
        for gpu, offered in [*paired_with(listed, _offered()), *others]:
            if _key(gpu) == key:
                return offered
    raise LookupError("its driver does not offer it to WebGPU")
