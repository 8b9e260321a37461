"""Puts the borrower's core in front of the Python kernels. docs/performance.md tells what it does."""

from collections.abc import Iterable

from .. import internals
from .devices import Devices
from .library import core, library
from .operators import Operator

FAMILIES = ("", "matmul", "convolution", "cudnn", "all")  # of settings
VIEW, WHOLE, LINEAR, GROUP_NORM, CAST_LOW, CAST_FLOAT = range(6)

_MAKING = ("empty.memory_format", "empty_strided")  # which send none of their arguments
_LAYERS = {"linear": LINEAR, "group_norm": GROUP_NORM}
_LAYERS |= dict.fromkeys(("scaled_dot_product_attention", "batch_norm", "rms_norm"), WHOLE)


def install(
    devices: Devices, operators: Iterable[Operator], views: Iterable[str], casts: Iterable[tuple[str, bool]]
) -> None:
    """`casts` are the operators whose arguments autocast only casts, each with whether to the low precision."""
    if library is None:
        devices.on_open.append(lambda _: core.find_or_start())
        return
    special = (Operator(name, internals.overload(name)) for name in (*_MAKING, "_to_copy", "copy_", *_LAYERS))
    for operator in {each.name: each for each in (*operators, *special)}.values():
        varying = 0 if operator.name in _MAKING else len(operator.varying)
        bumps = operator.name.startswith("_foreach") and operator.in_place
        library.cache(operator.name.encode(), varying, FAMILIES.index(operator.tuned), bumps)
    shortcuts = [*((name, VIEW) for name in views), *_LAYERS.items()]
    for name, kind in [*shortcuts, *((name, CAST_LOW if low else CAST_FLOAT) for name, low in casts)]:
        library.shortcut(name.encode(), kind)
    internals.define_operator("resume(int device) -> ()", lambda index: devices.remote(devices.minded(index)).resume())
    library.count_devices(devices.count)
    devices.on_added.append(lambda _: library.count_devices(devices.count))
    library.start()
