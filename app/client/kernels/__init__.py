"""CuPy's classes for custom kernels, on borrowed devices."""

from collections.abc import Callable

from ...errors import CompileException
from ..arrays.dispatch import Dispatcher
from .generated import ElementwiseKernel, ReductionKernel
from .raw import RawKernel, RawModule


def kernel_classes(current: Callable[[], Dispatcher]) -> dict[str, type]:
    """Make the classes. A kernel runs on the lease of its arrays, and asks `current` only when it has none."""
    classes: dict[str, type] = {"CompileException": CompileException}
    for base in (RawKernel, RawModule, ElementwiseKernel, ReductionKernel):
        members = {"_current": staticmethod(current), "_kernel_class": classes.get("RawKernel")}
        classes[base.__name__] = type(base.__name__, (base,), members)
    return classes
