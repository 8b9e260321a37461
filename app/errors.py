"""Every error that NearGPU raises, and the record that carries one between processes.

A message says what happened, on which machine, and what to do next.
"""

import builtins
import functools
import sys
from importlib import import_module
from typing import TextIO

import msgspec

from .text import plain_text


class Error(Exception):
    """The base of all NearGPU errors."""

    def __init__(self, what: object = "", advice: str = "") -> None:
        """Give `advice` apart wherever `what` is also shown by itself, as in the owner's record of leases."""
        self.what, self.advice = str(what).rstrip("."), advice
        super().__init__(f"{self.what}. {advice}" if advice else what)


class BadInput(Error, ValueError):
    """Something that a person typed cannot be understood."""


class UnknownPeer(Error):
    """A name, id or address fits no peer, or fits several."""


class UnknownModel(Error):
    """A name fits no language model of this user's, nor of a lender's."""


class NotPaired(Error):
    """The lender has not agreed to lend to this machine, or no longer does."""


class NotAllowed(Error):
    """The owner has not granted this machine what the call needs."""


class NotAttached(Error):
    """No device is attached, and none was named."""


class NotShared(Error):
    """The device is not on offer."""


class Busy(Error):
    """The other side has reached a limit for now."""


class NeedsConsent(Error):
    """The sandbox lacks a layer on this machine, and the owner has not agreed to share without it."""


class Unreachable(Error):
    """None of a peer's addresses answers."""


class IdentityChanged(Error):
    """The machine that answers does not hold the certificate that was pinned."""


class VersionMismatch(Error):
    """The two sides have no protocol version in common, or the lender's PyTorch is too old or too new."""


class PairingFailed(Error):
    """A pairing exchange ended, and nothing was stored."""


class LenderLost(Error):
    """The lease is over, and its arrays are gone."""


class EndedByOwner(LenderLost):
    """The owner ended this very lease, so a program should not borrow again by itself."""


class OutOfMemory(Error, MemoryError):
    """The device, or the owner's limit, has no room. The lease goes on."""


class Unsupported(Error):
    """NearGPU does not forward this operation, argument or dtype."""


class OperationFailed(Error):
    """An operation raised an error. It is also of the type that NumPy or PyTorch would have raised."""


class CompileException(Error):
    """A kernel does not compile. It has CuPy's name and methods, since programs catch it by those."""

    def get_message(self) -> str:
        return str(self)

    def dump(self, f: TextIO) -> None:
        f.write(f"{self}\n")


class CheckFailed(Error):
    """A lender returned a result that is provably wrong."""


class ProtocolError(Error):
    """The other side sent something that the protocol does not allow."""


class StoreError(Error):
    """A stored file cannot be read or written."""


class SetupError(Error):
    """This machine lacks something: a free port, a library, a screen."""


class NoNode(SetupError):
    """No node is running for this user."""


_KINDS = {name: kind for name, kind in globals().items() if isinstance(kind, type) and issubclass(kind, Error)}


# These tell cases apart on one machine. To another they go as their base class.


class LeaseClosed(Error):
    """The program itself has closed this lease, or has forked."""


class NoKey(NotAllowed):
    """A request to the endpoint lacks its key."""


class LayerMissing(SetupError):
    """This machine's kernel or libraries lack a layer of the sandbox."""


class AlreadyRunning(SetupError):
    """This user has a node already."""

    EXIT_CODE = 75  # of a background node that finds so


_BUILT_IN = "IndexError OverflowError ZeroDivisionError ValueError TypeError AttributeError NotImplementedError"

# The types that programs catch around array code, by class name, with the module and the name that reach each.
_FAMILIAR = {
    "LinAlgError": ("numpy.linalg", "LinAlgError"),
    "AxisError": ("numpy.exceptions", "AxisError"),
    "_LinAlgError": ("torch.linalg", "LinAlgError"),
    "OutOfMemoryError": ("torch", "OutOfMemoryError"),
    "AcceleratorError": ("torch", "AcceleratorError"),
    **{name: (builtins.__name__, name) for name in [*_BUILT_IN.split(), "RuntimeError"]},
}


@functools.cache
def _blend(name: str, familiar: str) -> type[Error]:
    kind = _KINDS[name]
    module, attribute = _FAMILIAR[familiar]
    other = getattr(import_module(module), attribute)
    if issubclass(kind, other):
        return kind

    def reduce(error: Error) -> tuple[object, ...]:
        # The class has no importable name, yet multiprocessing must be able to pass its instances on.
        return blended, (kind, familiar, str(error))

    return type(kind.__name__, (kind, other), {"__module__": "neargpu", "__reduce__": reduce})


def blended(kind: type[Error], familiar: str | None, what: str, advice: str = "") -> Error:
    """Make an error of `kind` that is also of the named Python, NumPy or PyTorch type."""
    if familiar not in _FAMILIAR or (_FAMILIAR[familiar][0].startswith("torch") and "torch" not in sys.modules):
        return kind(what, advice)
    return _blend(kind.__name__, familiar)(what, advice)


def unknown_operation(name: str, where: str, advice: str) -> Error:
    return blended(Unsupported, "AttributeError", f"{name} is not an operation that {where} runs. {advice}")


def familiar_type(error: BaseException) -> str | None:
    """Name the well-known type that `error` is an instance of, if there is one."""
    return next((base.__name__ for base in type(error).__mro__ if base.__name__ in _FAMILIAR), None)


class Failure(msgspec.Struct, frozen=True):
    """An error on the wire. Its shape is the same in every protocol version."""

    kind: str
    message: str
    familiar: str | None = None

    @classmethod
    def of(cls, error: Error) -> "Failure":
        kind = next(base.__name__ for base in type(error).__mro__ if base.__name__ in _KINDS)
        return cls(kind, str(error), familiar_type(error))

    def error(self, kind: type[Error] | None = None) -> Error:
        """Make the error. Its message crossed as one text, whose first sentence says what happened."""
        message = plain_text(self.message, 2000)
        what, _, advice = message.partition(". ")
        error = blended(kind or _KINDS.get(self.kind, Error), self.familiar, message)
        error.what, error.advice = what.rstrip("."), advice
        return error
