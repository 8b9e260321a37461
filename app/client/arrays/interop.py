"""How other libraries reach an array: NumPy's dispatch protocols, the array API's entry points, and DLPack."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ...errors import BadInput, Unsupported, blended

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
_DLPACK_CPU, _DLPACK_OTHER = 1, 12


AS_ARRAY = "__neargpu_array__"  # a tensor's method: return an array on its memory, or None if it is on the CPU


class Exported:
    """Stands for a DLPack capsule, which only CuPy and PyTorch can open here."""

    def __init__(self, value: Any) -> None:
        self.value = value


def adopted(value: Any) -> Any:
    """Return an array in place of a borrowed tensor, and anything else as it is."""
    value = value.value if isinstance(value, Exported) else value
    share = getattr(type(value), AS_ARRAY, None)
    return value if share is None or (array := share(value)) is None else array


class NotHere(Unsupported, BufferError):
    pass


def _dispatched(xp: Any, path: str) -> Any:
    """Look a function up by its path. NumPy expects a TypeError from an array type that lacks one."""
    try:
        for name in path.split("."):
            xp = getattr(xp, name)
    except Unsupported as error:
        raise blended(Unsupported, "TypeError", str(error)) from None
    return xp


def _restored(host: np.ndarray[Any, Any]) -> Any:
    return import_module("cupy").asarray(host)


class Interop:
    __slots__ = ()
    __array_priority__ = 100

    if TYPE_CHECKING:
        _dispatcher: Any

        def get(self) -> np.ndarray[Any, Any]: ...

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise blended(Unsupported, "TypeError", "This array is on the lender. Copy it here explicitly with .get().")

    def __reduce__(self) -> tuple[Any, ...]:
        """Let its values go to another process, as in CuPy. What goes to a lender never takes this way."""
        if not self._dispatcher.stands_in:
            self.__array__()
        return _restored, (self.get(),)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(_overrides(each, self) for each in (*inputs, *kwargs.get("out", ()))):
            return NotImplemented
        name = ufunc.__name__
        owner = "" if getattr(np, name, None) is ufunc else "_scipy.special."
        path = f"{owner}{name}" if method == "__call__" else f"{owner}{name}.{method}"
        return _dispatched(self._dispatcher.xp, path)(*inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not all(issubclass(kind, Interop | np.ndarray) for kind in types):
            return NotImplemented
        path = ".".join([*function.__module__.split(".")[1:], function.__name__])
        return _dispatched(self._dispatcher.xp, path)(*args, **kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *API_VERSIONS):
            raise BadInput(f"Version {api_version!r} of the array API is not supported. Use {API_VERSIONS[-1]}.")
        return self._dispatcher.xp

    @property
    def device(self) -> Any:
        return self._dispatcher.device

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        return self._dispatcher.xp.asarray(self, device=device)

    def toDlpack(self) -> Exported:
        return Exported(self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_OTHER, 0

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if dl_device != (_DLPACK_CPU, 0) or copy is False:
            raise NotHere("This array's memory is on the lender, so DLPack cannot share it. Copy it here with .get().")
        return self.get().__dlpack__(**{"max_version": max_version} if max_version else {})


def _overrides(value: Any, array: Interop) -> bool:
    """Whether a wrapper, such as an xarray, should have its turn."""
    return hasattr(type(value), "__array_ufunc__") and not isinstance(value, type(array) | np.ndarray)
