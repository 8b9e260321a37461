"""What `torch.compile` does with a graph that uses a borrowed device: it goes to the lender once, and is called by id.

For each signature of arguments, the first call runs as usual and shows whether the graph can be repeated. The second
runs as usual too, while the calls that it forwards are recorded, and so does its backward pass. From then on each pass
is one message. The lender runs the very operations of eager mode, its fused attention included, so the results are the
same. Whatever cannot be repeated goes on running eagerly.
"""

import contextlib
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from . import internals
from .arguments import tensors_in
from .devices import Devices
from .graphs import Replay, Seen, as_tensor, as_view, handle_of
from .layout import LOWEST_POINTER, OFFSET_BITS, OFFSET_MASK, Layout, like
from .link import Link
from .recording import Recording, Unrepeatable

Tensor = torch.Tensor

_SIGNATURES = 64  # remembered for each graph
_PLAIN = (int, bool, type(None))
_PURE_MODULES = ("torch", "_operator", "operator", "builtins", "math")
_SIDE_EFFECTS = ("hook", "print", "retain_grad", "requires_grad_", "backward", "accumulate_grad", "stream", "event")
_TENSORS = {Tensor, torch.nn.Parameter}


@dataclass
class _Plan:
    """What is known of one signature."""

    signature: "_Signature"
    fits: Callable[..., bool]
    link: Link | None  # None if it must run eagerly
    leaves: list[int] = field(default_factory=list)  # the arguments that get gradients
    changed: list[int] = field(default_factory=list)  # those whose version it moves on
    gradients: dict[int, Layout] = field(default_factory=dict)  # for the results that have them, by position
    forward: Replay | None = None
    backward: Replay | None = None
    kept: list[int] = field(default_factory=list)  # among arguments and results: what the backward pass reads


def _nodes(graph: Any) -> Iterator[Any]:
    return (node for part in graph.modules() if hasattr(part, "graph") for node in part.graph.nodes)


def _is_pure(node: Any) -> bool:
    """Whether all that a node does shows in the calls that it forwards. A custom operator may do anything."""
    if node.op not in ("call_function", "call_method"):
        return bool(node.op != "call_module")
    name = str(getattr(node.target, "__name__", node.target)).lower()
    if any(word in name for word in _SIDE_EFFECTS):
        return False
    module = str(getattr(node.target, "__module__", None) or "torch")
    if module.startswith(("torch._ops.", "torch.ops.")):
        return module.rpartition(".")[2] in ("aten", "prims", "higher_order")
    return module.partition(".")[0] in _PURE_MODULES


class _Signature(NamedTuple):
    """With the tensors' own layouts, all that the forwarded calls can depend on."""

    others: tuple[Any, ...]  # numbers, and the values of the tensors that are on the CPU
    offsets: tuple[int, ...]
    sharing: tuple[int, ...]
    state: str


def _take_apart(args: Sequence[Any]) -> tuple[Sequence[Any], _Signature] | None:
    """It runs at every call, over all of a model's weights, so its loops are `map`s."""
    tensors, others = args, list[Any]()
    if not set(map(type, args)) <= _TENSORS:
        tensors = [arg for arg in args if type(arg) in _TENSORS]
        others = [arg for arg in args if type(arg) not in _TENSORS]
        if not all(type(other) in _PLAIN for other in others):
            return None
    pointers = [*map(Tensor.data_ptr, tensors)]
    if min(pointers, default=0) < LOWEST_POINTER:
        on_host = [tensor for tensor in tensors if not tensor.is_cuda]
        if any(tensor.numel() != 1 or tensor.requires_grad for tensor in on_host):
            return None
        others += [repr(tensor.item()) for tensor in on_host]
        pointers = [pointer if pointer >= LOWEST_POINTER else 0 for pointer in pointers]
    slots = [*map(operator.rshift, pointers, itertools.repeat(OFFSET_BITS))]
    sharing = () if len(set(slots)) == len(slots) else tuple(map(slots.index, slots))
    offsets = tuple(map(operator.and_, pointers, itertools.repeat(OFFSET_MASK)))
    return tensors, _Signature(tuple(others), offsets, sharing, repr(internals.thread_state()))


def _versions(args: Sequence[Any]) -> list[int | None]:
    return [internals.version_of(arg) if isinstance(arg, Tensor) else None for arg in args]


def _handles(values: Sequence[Any]) -> list[int | None]:
    return [handle_of(value) if isinstance(value, Tensor) else None for value in values]


class _Compiled:
    def __init__(self, run: Callable[..., Any], devices: Devices, index: int) -> None:
        self._run, self._devices, self._index = run, devices, index
        self._plans: deque[_Plan] = deque(maxlen=_SIGNATURES)  # the newest first

    def __call__(self, *args: Any) -> Any:
        parts = _take_apart(args) if internals.is_plain_context() else None
        if parts is None:
            return self._run(*args)
        tensors, signature = parts
        plan = next((each for each in self._plans.copy() if each.signature == signature and each.fits(*tensors)), None)
        if plan is None:
            return self._try_out(_Plan(signature, internals.guard_on(tensors), self._devices.link(self._index)), args)
        if (link := plan.link) is None:
            return self._run(*args)
        if plan.gradients:
            return _Differentiable.apply(self._run, plan, link, *args)
        if plan.forward is None:
            return self._record(plan, link, args)
        returned = plan.forward(link, args, as_view)[0]
        _move_versions(plan, args)
        return returned

    def _try_out(self, plan: _Plan, args: Sequence[Any]) -> Any:
        versions, random = _versions(args), torch.get_rng_state()
        returned = self._run(*args)
        tensors_now, signature_now = _take_apart(args) or ((), None)
        plan.changed = [at for at, (old, new) in enumerate(zip(versions, _versions(args), strict=True)) if old != new]
        tensors = {at: value for at, value in enumerate(returned) if isinstance(value, Tensor)}
        plan.gradients = {at: like(tensor) for at, tensor in tensors.items() if tensor.requires_grad}
        plan.leaves = [at for at, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad]
        storages = [handle for handle in _handles([*args, *returned]) if handle is not None]
        repeatable = (
            signature_now == plan.signature
            and plan.fits(*tensors_now)
            and random.equal(torch.get_rng_state())
            and all(args[at].is_cuda for at in plan.changed)
            and all(isinstance(value, (Tensor, float, *_PLAIN)) for value in returned)
            # Autograd would not know that two of them share memory, or that the graph had changed one.
            and all(storages.count(handle_of(tensors[at]) or 0) <= 1 for at in plan.gradients)
            and not (set(plan.changed) & set(plan.leaves) and (plan.gradients or torch.is_grad_enabled()))
            and all(tensors[at].grad_fn is not None for at in plan.gradients)
        )
        plan.link = plan.link if repeatable else None
        self._plans.appendleft(plan)
        return returned

    def _record(self, plan: _Plan, link: Link, args: Sequence[Any]) -> Any:
        with link.recorded() as recording:
            returned = self._run(*args)
        with _or_eagerly(plan):
            plan.forward = Replay(recording, _handles(args), [*map(Seen.of, returned)])
        return returned


@contextlib.contextmanager
def _or_eagerly(plan: _Plan) -> Iterator[None]:
    try:
        yield
    except Unrepeatable:
        plan.link = None


def _move_versions(plan: _Plan, args: Sequence[Any]) -> None:
    if plan.changed:
        internals.bump_versions([args[at] for at in plan.changed])


class _Pass:
    """A forward pass that ran eagerly, on tensors of its own, and waits for its backward pass to be recorded too."""

    def __init__(self, run: Callable[..., Any], link: Link, plan: _Plan, args: Sequence[Any]) -> None:
        own = {id(args[at]): args[at].detach().requires_grad_() for at in plan.leaves}
        self._leaves = [own.pop(id(args[at]), None) for at in plan.leaves]  # one tensor may stand in two places
        own = {id(args[at]): leaf for at, leaf in zip(plan.leaves, self._leaves, strict=True) if leaf is not None}
        with torch.enable_grad(), link.recorded() as self._recording:
            returned = run(*(own.get(id(arg), arg) for arg in args))
        self.returned = [value.detach() if isinstance(value, Tensor) else value for value in returned]
        self._outputs = [returned[at] for at in plan.gradients]
        self._given, self._arguments = _handles([*args, *returned]), len(args)
        self._seen: list[Any] | None = None
        with _or_eagerly(plan):
            self._seen = [*map(Seen.of, returned)]

    def backward(self, link: Link, plan: _Plan, gradients: list[Any], again: bool) -> list[Any]:
        gradients = [gradient.clone() for gradient in gradients]  # each in a storage of its own, as any may be later
        leaves = [leaf for leaf in self._leaves if leaf is not None]
        with link.recorded() as recording:
            found = iter(torch.autograd.grad(self._outputs, leaves, gradients, again, allow_unused=True))
        returned = [None if leaf is None else next(found) for leaf in self._leaves]
        if self._seen is not None and plan.backward is None:
            with _or_eagerly(plan):
                self._finish(plan, recording, _handles(gradients), returned)
        return returned

    def _finish(self, plan: _Plan, backward: Recording, gradients: list[int | None], returned: list[Any]) -> None:
        forward, given = self._recording, self._given
        needed = backward.read | forward.taped
        if backward.written & (forward.made.keys() | set(given)):
            raise Unrepeatable
        saved = [handle for handle in forward.made if handle in needed and handle not in given]
        kept = [at for at, handle in enumerate(given) if handle in needed]
        replays = (
            Replay(forward, given[: self._arguments], self._seen or [], saved=saved),
            Replay(backward, [*gradients, *(given[at] for at in kept)], [*map(Seen.of, returned)], restored=saved),
        )
        plan.kept, (plan.forward, plan.backward) = kept, replays


def _as_recorded(gradient: Any, layout: Layout) -> Any:
    laid_out = gradient.stride() == layout.strides and gradient.dtype == layout.dtype and not gradient.storage_offset()
    if laid_out and not (gradient.is_conj() or gradient.is_neg()):
        return gradient
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=gradient.device).copy_(gradient)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], plan: _Plan, link: Link, *args: Any) -> Any:
        ctx.plan, ctx.link, ctx.count, ctx.eager = plan, link, len(args), None
        ctx.set_materialize_grads(False)
        if plan.backward is None or plan.forward is None:
            ctx.eager = _Pass(run, link, plan, args)
            returned, ctx.eager.returned = ctx.eager.returned, []
        else:
            returned, token = plan.forward(link, args, as_tensor)
            _move_versions(plan, args)
            ctx.save_for_backward(token, *map([*args, *returned].__getitem__, plan.kept))
        plain = (each for at, each in enumerate(returned) if isinstance(each, Tensor) and at not in plan.gradients)
        ctx.mark_non_differentiable(*plain)
        return tuple(returned)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: Any) -> Any:
        plan, link, again = ctx.plan, ctx.link, internals.keeps_its_graph()
        gradients = [
            torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=link.device)  # zeros
            if given[at] is None
            else _as_recorded(given[at], layout)
            for at, layout in plan.gradients.items()
        ]
        if ctx.eager is not None:
            found = ctx.eager.backward(link, plan, gradients, again)
        else:
            token, *kept = ctx.saved_tensors
            found = plan.backward(link, [*gradients, *kept], as_tensor, token, not again)[0]
            for at in plan.backward.sharing:  # autograd would take each for a `.grad` of its own, and add to it
                found[at] = found[at].clone()
        by_argument = [None] * ctx.count
        for at, gradient in zip(plan.leaves, found, strict=True):
            by_argument[at] = gradient
        return None, None, None, *by_argument


def install(devices: Devices) -> None:
    def wrap(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
        def compile_for_its_device(graph: Any, *args: Any, **kwargs: Any) -> Any:
            values = [node.meta.get("example_value", node.meta.get("val")) for node in _nodes(graph)]
            places = {tensor.device.index or 0 for tensor in tensors_in(values) if tensor.is_cuda}
            if not places:
                return compile_graph(graph, *args, **kwargs)
            if len(places) > 1 or not all(map(_is_pure, _nodes(graph))):
                return graph.forward
            return _Compiled(graph.forward, devices, places.pop()).__call__

        return compile_for_its_device

    internals.wrap_inductor(wrap)  # which would write Triton
