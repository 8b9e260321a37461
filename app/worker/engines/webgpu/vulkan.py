"""Asks the Vulkan loader what wgpu does not say: each GPU's UUID and memory. It takes a tenth of wgpu's import."""

import ctypes
import os
import sys
from collections.abc import Iterator
from ctypes import POINTER, Structure, byref, c_char, c_char_p, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

_LOADER = "vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"
_VERSION_1_1 = 1 << 22 | 1 << 12
_APPLICATION, _INSTANCE, _PROPERTIES, _IDENTITY, _DRIVER = 0, 1, 1000059001, 1000071004, 1000196000  # structure types
_DISCRETE, _CPU = 2, 4
_DEVICE_LOCAL = 1


class Physical(NamedTuple):
    name: str
    vendor: int
    model: int
    uuid: str
    driver: int
    software: bool
    memory: int | None  # only of a card that has its own


def _structure(**fields: Any) -> Any:
    return type("Structure", (Structure,), {"_fields_": list(fields.items())})


def _chained(**fields: Any) -> Any:
    return _structure(type=c_uint32, next=c_void_p, **fields)


_Application = _chained(name=c_char_p, version=c_uint32, engine=c_char_p, engine_version=c_uint32, api=c_uint32)
_Instance = _chained(flags=c_uint32, application=c_void_p, layers_and_extensions=c_void_p * 4)
_Properties = _chained(
    versions=c_uint32 * 2, vendor=c_uint32, model=c_uint32, kind=c_uint32, name=c_char * 256, rest=c_uint64 * 128
)
_Identity = _chained(uuid=c_uint8 * 16, rest=c_uint8 * 32)
_Driver = _chained(id=c_uint32, texts=c_char * 512, conformance=c_uint8 * 4)
_Heap = _structure(size=c_uint64, flags=c_uint32)
_Memory = _structure(type_count=c_uint32, types=c_uint32 * 64, heap_count=c_uint32, heaps=_Heap * 16)


def physical_devices() -> list[Physical]:
    """List the GPUs in the loader's order, which is wgpu's too."""
    os.environ["NODEVICE_SELECT"] = "1"  # Mesa's layer would ask the desktop which GPU to put first
    try:
        loader = ctypes.CDLL(_LOADER)
        describe = loader.vkGetPhysicalDeviceProperties2
    except (OSError, AttributeError):
        return []
    application, instance = _Application(_APPLICATION, api=_VERSION_1_1), c_void_p()
    if loader.vkCreateInstance(
        byref(_Instance(_INSTANCE, None, 0, ctypes.addressof(application))), None, byref(instance)
    ):
        return []
    try:
        return list(_described(loader, describe, instance))
    finally:
        loader.vkDestroyInstance(instance, None)


def _described(loader: ctypes.CDLL, describe: Any, instance: c_void_p) -> Iterator[Physical]:
    count = c_uint32(64)
    handles = (c_void_p * count.value)()
    if loader.vkEnumeratePhysicalDevices(instance, byref(count), ctypes.cast(handles, POINTER(c_void_p))) < 0:
        return
    for handle in map(c_void_p, handles[: count.value]):
        driver, memory = _Driver(_DRIVER), _Memory()
        identity = _Identity(_IDENTITY, ctypes.addressof(driver))
        facts = _Properties(_PROPERTIES, ctypes.addressof(identity))
        describe(handle, byref(facts))
        if driver.id and not driver.conformance[0]:  # wgpu hides a driver that has passed no conformance test
            continue
        loader.vkGetPhysicalDeviceMemoryProperties(handle, byref(memory))
        heaps = [heap.size for heap in memory.heaps[: memory.heap_count] if heap.flags & _DEVICE_LOCAL]
        own = max(heaps, default=None) if facts.kind == _DISCRETE else None
        name, uuid = facts.name.decode(errors="replace"), bytes(identity.uuid).hex()
        yield Physical(name, facts.vendor, facts.model, uuid, driver.id, facts.kind == _CPU, own)
