"""Serves `torch.distributed`. Whichever back end is named, Gloo carries copies that pass through this machine."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import internals, patches
from ..dispatch.arguments import tensors_in
from ..dispatch.outside import mapped

_NOTHING_ALONE = ("c10d::allreduce_", "c10d::broadcast_")  # in a world of one, they change no value

_unfinished: set[object] = set()  # C++ does not keep the Python half of a Work alive


def _by_gloo(make_group: Callable[..., Any], default: str | None) -> Callable[..., Any]:
    @functools.wraps(make_group)
    def make(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(make_group).bind(*args, **kwargs).arguments
        backend = str(given.get("backend") or "").lower()
        if "nccl" in backend or "cuda" in backend or (default and not backend):
            given |= {"backend": "gloo", "pg_options": None}
        given.pop("device_id", None)
        return make_group(**given)

    return make


def _group(named: dict[str, Any]) -> Any:
    return torch.distributed.ProcessGroup.unbox(named["process_group"])


def _changes_nothing(name: str, named: dict[str, Any]) -> bool:
    if name not in _NOTHING_ALONE or _group(named).size() > 1:
        return False
    scales = "reduce_op" in named and named["reduce_op"].op() == torch.distributed.ReduceOp.PREMUL_SUM.value
    return len(named["tensors"]) == 1 and not scales


def _receiving(finish: Callable[[], None]) -> Any:
    """Return a Work that finishes when it is waited for, since two ranks may both start receiving before they send."""

    class Receiving(torch.distributed.Work):
        def wait(self, timeout: Any = None) -> bool:
            if self in _unfinished:
                finish()
                _unfinished.discard(self)
            return True

    _unfinished.add(receiving := Receiving())
    return receiving.boxed()


def _through_the_host(overload: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a collective on copies. Only its first argument is ever written."""
    schema, written = internals.schema_of(overload), [*tensors_in(args[:1])]
    named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    if not _changes_nothing(schema.name, named):
        hosts = {id(each): each.detach().cpu() for each in tensors_in(args)}
        outcome = overload(*mapped(args, lambda each: hosts[id(each)]), **kwargs)
        if outcome is None or schema.name == "c10d::send":
            return outcome
        work = torch.distributed.Work.unbox(outcome[-1] if isinstance(outcome, tuple) else outcome)
        # As with NCCL, `reduce` leaves the other ranks' tensors alone.
        untouched = schema.name == "c10d::reduce_" and _group(named).rank() != named["root_rank"]

        def finish() -> None:
            work.wait()
            for tensor in () if untouched else written:
                tensor.data.copy_(hosts[id(tensor)])

        if schema.name == "c10d::recv_":
            return _receiving(finish)
        finish()
        if schema.name == "c10d::recv_any_source_":  # which knows the sender
            return outcome
    done = internals.finished_work(written)
    return (args[0], done) if len(schema.returns) == 2 else done


def install() -> None:
    if torch.distributed.is_available():
        for overload in internals.operators_of("c10d"):
            internals.override_outside(overload, functools.partial(_through_the_host, overload), "PrivateUse1")
        patches.wrap("distributed.init_process_group", functools.partial(_by_gloo, default="gloo"))
        patches.wrap("distributed.new_group", functools.partial(_by_gloo, default=None))
