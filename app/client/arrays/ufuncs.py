"""The functions of a namespace that go straight to the lender, and the methods that its ufuncs have."""

from inspect import Parameter, Signature
from typing import Any, NoReturn, Self

from ...errors import unknown_operation
from ...protocol.ops.operations import OPERATIONS, Operation
from .array import ON_THE_HOST
from .place import Place, takes_a_device

_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}
_SCANS = {"add": "cumsum", "multiply": "cumprod"}


class Forwarded:
    def __init__(self, place: Place, operation: Operation) -> None:
        self.__name__ = operation.name.rpartition(".")[2]
        self.__doc__ = f"{operation.name}, computed on the lender."
        self._place = place
        self._operation = operation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._place.run(self._operation, args, kwargs)

    @property
    def __signature__(self) -> Signature:
        """List the parameters. A default is the lender's library's own, and shows as an ellipsis."""
        operation, parameters = self._operation, []
        for name in [*operation.marks, "device"] if takes_a_device(operation) else operation.marks:
            kind: Any = Parameter.KEYWORD_ONLY
            if name in operation.ordered:
                kind = Parameter.VAR_POSITIONAL if operation.marks[name] == "*" else Parameter.POSITIONAL_OR_KEYWORD
            parameters.append(Parameter(name, kind, default=Parameter.empty if name in operation.required else ...))
        return Signature(parameters)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{self._operation.name}, computed on the lender>"


class Ufunc(Forwarded):
    @property
    def nin(self) -> int:
        return len(self._operation.required)

    def at(self, a: Any, indices: Any, b: Any = None) -> None:
        self._place.call(self._method("at"), a, indices, b)

    def reduceat(self, *args: Any, **kwargs: Any) -> Any:
        return self._place.call(self._method("reduceat"), *args, **kwargs)

    def reduce(self, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        name, typed = _REDUCTIONS.get(self.__name__) or self._lacks("reduce"), {} if dtype is None else {"dtype": dtype}
        return self._place.call(name, array, axis, out=out, keepdims=keepdims, **typed)

    def accumulate(self, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        return self._place.call(_SCANS.get(self.__name__) or self._lacks("accumulate"), array, axis, dtype, out)

    def outer(self, a: Any, b: Any, **options: Any) -> Any:
        a, b = self._place.array(a), self._place.array(b)
        return self(a.reshape(a.shape + (1,) * b.ndim), b, **options)

    def _method(self, method: str) -> str:
        name = f"{self._operation.name}.{method}"
        return name if name in OPERATIONS else self._lacks(method)

    def _lacks(self, method: str) -> NoReturn:
        raise unknown_operation(f"{self._operation.name}.{method}", "NearGPU", ON_THE_HOST)


def forwarded(place: Place, operation: Operation) -> Forwarded:
    return (Ufunc if "casting" in operation.marks and operation.operands[0] == "#" else Forwarded)(place, operation)
