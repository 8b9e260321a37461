"""A compiled graph under autograd: its forward and backward passes are recorded together, and then replayed."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ....protocol.ops.torch_operations import refusal
from .. import internals
from ..dispatch.layout import Layout, Place, like, places_of
from ..dispatch.remote_device import RemoteDevice
from .graphs import Replay, Seen, as_tensor, handles_of
from .recording import Recording, Unrepeatable, recorded

Tensor = torch.Tensor

Used = tuple[int, ...]
"""The positions of the results that a backward pass brings gradients for."""


@dataclass
class Plan:
    """What is known of a graph for one signature of arguments."""

    signature: object
    fits: Callable[..., bool]
    remote: RemoteDevice | None  # None if it must run eagerly
    leaves: list[int] = field(default_factory=list)  # the arguments that get gradients
    changed: list[int] = field(default_factory=list)  # those whose version it moves on
    gradients: dict[int, Layout] = field(default_factory=dict)  # for the results that have them, by position
    forward: Replay | None = None
    backward: dict[Used, Replay] = field(default_factory=dict)  # for the results that were used, and for all
    kept: list[int] = field(default_factory=list)  # among arguments and results: what a backward pass reads

    @contextlib.contextmanager
    def or_eagerly(self) -> Iterator[None]:
        try:
            yield
        except Unrepeatable:
            self.remote = None

    def move_versions(self, args: Sequence[Any]) -> None:
        if self.changed:
            internals.bump_versions([args[at] for at in self.changed])

    def check_places(self, tensors: Sequence[Tensor], before: list[Place]) -> None:
        if places_of(tensors) != before:
            self.remote = None
            raise refusal(
                "A tensor's .data was replaced between a compiled graph's forward and backward passes. Run the step "
                "again, which is then eager, or leave torch.compile off this part of the model."
            )

    def watch(self, args: Sequence[Any], outputs: Iterable[Tensor]) -> None:
        """Stay eager if the backward pass of the first call does what a replay cannot."""
        weights = [weakref.ref(arg) for arg in args if isinstance(arg, Tensor)]
        places = places_of([arg for arg in args if isinstance(arg, Tensor)])

        def notice(gradient: Tensor) -> None:
            now = [weight() for weight in weights]
            moved = any(each is not None and places_of([each]) != [old] for each, old in zip(now, places, strict=True))
            if moved or torch.is_grad_enabled():
                self.remote = None

        for output in outputs:
            output.register_hook(notice)


def _new(layout: Layout, remote: RemoteDevice) -> torch.Tensor:
    """Make a tensor of zeros: the lender clears new memory."""
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=remote.device)


def _laid_out(gradient: Tensor, layout: Layout, remote: RemoteDevice) -> torch.Tensor:
    if gradient is None:
        return _new(layout, remote)
    same = gradient.stride() == layout.strides and gradient.dtype == layout.dtype and not gradient.storage_offset()
    return gradient if same and not (gradient.is_conj() or gradient.is_neg()) else _new(layout, remote).copy_(gradient)


class _Eager:
    """A forward pass that ran eagerly, on tensors of its own, and waits for its backward pass to be recorded too."""

    def __init__(self, run: Callable[..., Any], remote: RemoteDevice, plan: Plan, args: Sequence[Any]) -> None:
        own = {id(args[at]): args[at].detach().requires_grad_() for at in plan.leaves}
        unclaimed = own.copy()
        self._leaves = [unclaimed.pop(id(args[at]), None) for at in plan.leaves]  # one tensor may stand in two places
        with torch.enable_grad(), recorded(remote) as self._recording:
            returned = run(*(own.get(id(arg), arg) for arg in args))
        self.returned = [value.detach() if isinstance(value, Tensor) else value for value in returned]
        self._outputs = {at: returned[at] for at in plan.gradients}
        self._given, self._arguments = handles_of([*args, *returned]), len(args)
        self._seen: list[Any] = []
        self._link, self._plan = remote, plan
        with plan.or_eagerly():
            self._seen = [*map(Seen.of, returned)]
            if self._recording.unrepeatable:
                raise Unrepeatable

    def backward(self, gradients: dict[int, Any], again: bool) -> list[Any]:
        plan, every = self._plan, tuple(self._outputs)
        if plan.remote is None or plan.backward:
            return self._derive(gradients, again)
        passes = {}
        if tuple(gradients) != every:
            try:
                passes[every] = self._record(dict.fromkeys(every), True)[1:]
            except RuntimeError:  # a result that is not used need not have a derivative
                plan.remote = None
        found, recording, handles, seen = self._record(gradients, again)
        passes[tuple(gradients)] = recording, handles, seen
        with plan.or_eagerly():
            self._finish(passes)
        return found

    def _derive(self, gradients: dict[int, Any], again: bool) -> list[Any]:
        outputs, leaves = [self._outputs[at] for at in gradients], [leaf for leaf in self._leaves if leaf is not None]
        found = iter(torch.autograd.grad(outputs, leaves, [*gradients.values()], again, allow_unused=True))
        return [None if leaf is None else next(found) for leaf in self._leaves]

    def _record(self, gradients: dict[int, Any], again: bool) -> tuple[list[Any], Recording, list[Any], list[Any]]:
        remote = self._link  # each gradient gets a storage of its own, as any may have later
        apart = {at: _laid_out(each, like(self._outputs[at]), remote).clone() for at, each in gradients.items()}
        with recorded(remote) as recording:
            found = self._derive(apart, again)
        seen = []
        with self._plan.or_eagerly():
            seen = [*map(Seen.of, found)]
        return found, recording, handles_of([*apart.values()]), seen

    def _finish(self, passes: dict[Used, tuple[Recording, list[Any], list[Any]]]) -> None:
        plan, forward, given = self._plan, self._recording, self._given
        recordings = [recording for recording, _, _ in passes.values()]
        if plan.remote is None or any(each.written & {*forward.made, *given} for each in recordings):
            raise Unrepeatable
        read = forward.taped.union(*(each.read for each in recordings))
        saved = [handle for handle in forward.made if handle in read and handle not in given]
        kept = [at for at, handle in enumerate(given) if handle in read]
        backward = {
            used: Replay(recording, [*gradients, *(given[at] for at in kept)], seen, restored=saved)
            for used, (recording, gradients, seen) in passes.items()
        }
        plan.forward = Replay(forward, given[: self._arguments], self._seen, saved=saved)
        plan.kept, plan.backward = kept, backward


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], plan: Plan, remote: RemoteDevice, *args: Any) -> Any:
        ctx.plan, ctx.remote, ctx.count, ctx.eager = plan, remote, len(args), None
        ctx.set_materialize_grads(False)
        if not plan.backward or plan.forward is None:
            ctx.eager = _Eager(run, remote, plan, args)
            returned, ctx.eager.returned = ctx.eager.returned, []
            ctx.weights = [arg for arg in args if isinstance(arg, Tensor) and arg.is_leaf]
            ctx.places = places_of(ctx.weights)
        else:
            returned, token = plan.forward(remote, args, as_tensor)
            plan.move_versions(args)
            kept = [*map([*args, *returned].__getitem__, plan.kept)]
            ctx.save_for_backward(token, *kept)
            ctx.places = places_of(kept)
        plain = (each for at, each in enumerate(returned) if isinstance(each, Tensor) and at not in plan.gradients)
        ctx.mark_non_differentiable(*plain)
        return tuple(returned)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        plan, remote, again = ctx.plan, ctx.remote, internals.keeps_its_graph()
        if torch.is_grad_enabled():
            plan.remote = None
            raise refusal("A compiled graph has no second derivative. Leave torch.compile off this part of the model.")
        gradients = {at: given[at] for at in plan.gradients if given[at] is not None}
        by_argument, used = [None] * ctx.count, tuple(gradients)
        if not used:
            return None, None, None, *by_argument
        if plan.backward and used not in plan.backward:
            plan.remote = None  # this once, unused results get gradients of zero, as they always do under Inductor
            used = tuple(plan.gradients)
        if ctx.eager is not None:
            plan.check_places(ctx.weights, ctx.places)
            found = ctx.eager.backward(gradients, again)
        else:
            replay, (token, *kept) = plan.backward[used], ctx.saved_tensors
            plan.check_places(kept, ctx.places)
            inputs = [_laid_out(given[at], plan.gradients[at], remote) for at in used]
            found = replay(remote, [*inputs, *kept], as_tensor, token, not again)[0]
            for at in replay.sharing:  # autograd would take each for a `.grad` of its own, and add to it
                found[at] = found[at].clone()
        for at, gradient in zip(plan.leaves, found, strict=True):
            by_argument[at] = gradient
        return None, None, None, *by_argument


def differentiably(run: Callable[..., Any], plan: Plan, remote: RemoteDevice, args: Sequence[Any]) -> Any:
    """An argument that gets no gradient is detached, or autograd would go on into whatever made it."""
    leaves = set(plan.leaves)
    wanted = (
        arg if at in leaves or not getattr(arg, "requires_grad", False) else arg.detach() for at, arg in enumerate(args)
    )
    return _Compiled.apply(run, plan, remote, *wanted)  # type: ignore[no-untyped-call]
