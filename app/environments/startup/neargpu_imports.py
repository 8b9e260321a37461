"""Follows or replaces an import. It needs nothing of NearGPU's, so any Python from 3.6 can load it at start-up."""

import importlib.machinery
import sys

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

CUPY = ("cupy", "cupyx")


class _Loader:
    def __init__(self, loader: "Any", first: "Callable[[], object]", then: "Callable[[], object]") -> None:
        self._loader, self._first, self._then = loader, first, then

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._first()
        if module.__spec__ is not None:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        # A package may put another object in its place, while a second thread already waits with this one in hand.
        final = sys.modules.get(module.__name__, module)
        if final is not module:
            vars(module)["__getattr__"] = lambda name: getattr(final, name)
        self._then()


class _Finder:
    """Calls back around an import. It outlasts a search, since libraries look for a module long before using it."""

    def __init__(self, name: str, first: "Callable[[], object]", then: "Callable[[], object]") -> None:
        self._name, self._first, self._then = name, first, then

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None  # an old six's
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self._first, self._imported)  # type: ignore[assignment]
                return spec
        return None

    def _imported(self) -> None:
        self._name = ""
        self._then()


def _when_finished(spec: "ModuleSpec", callback: "Callable[[], object]") -> None:
    """Call back when a module has run to its end. The only sign of that is a flag being cleared on its spec."""
    kind = type(spec)

    def notice(self: "Any", name: str, value: "Any") -> None:
        object.__setattr__(self, name, value)
        if name == "_initializing" and not value:
            self.__class__ = kind
            kind.__setattr__(self, name, value)  # for an earlier callback
            after_import(spec.name, callback)  # which waits for the next try, if this one failed

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": notice})


def before_import(name: str, callback: "Callable[[], object]") -> None:
    """Call back when a module has been found and is about to run. If that raises, so does the import."""
    sys.meta_path.insert(0, _Finder(name, callback, lambda: None))


def after_import(name: str, callback: "Callable[[], object]") -> None:
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Finder(name, lambda: None, callback))


def after_whole_import(name: str, callback: "Callable[[], object]") -> None:
    """Call back once a module is whole. It may be half imported now, as the one that first imports PyTorch is."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is not None and getattr(spec, "_initializing", False):
        _when_finished(spec, callback)
    else:
        after_import(name, callback)


class _StandIn:
    def __init__(self, packages: "tuple[str, ...]", make: "Callable[[str], ModuleType]", unless: str) -> None:
        self.packages, self._make, self._unless = packages, make, unless

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name.partition(".")[0] not in self.packages or self._unless in sys.modules:
            return None
        from importlib.util import find_spec

        # A program that only asks is told that a part is missing. An import goes on, to an error that says why.
        caller = sys._getframe(1).f_back  # noqa: SLF001
        if "." in name and caller is not None and caller.f_code is find_spec.__code__:
            try:
                self._make(name)
            except ModuleNotFoundError:
                return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> "ModuleType":
        return self._make(spec.name)

    def exec_module(self, module: "ModuleType") -> None:
        """Do nothing, since the module is whole when it is made."""


def stand_in(packages: "tuple[str, ...]", make: "Callable[[str], ModuleType]", unless: str = "") -> None:
    """Have these packages, and all within them, come from `make`, even where they are installed.

    A process that has imported the module `unless` gets the real ones.
    """
    sys.meta_path.insert(0, _StandIn(packages, make, unless))
