"""What `torch.compile` does with a graph that uses a borrowed device: it goes to the lender once, and is called by id.

For each signature of arguments, the first call runs as usual and shows whether the graph can be repeated. The second
runs as usual too, while the calls that it forwards are recorded, and so does its backward pass. From then on each pass
is one message. The lender runs the very operations of eager mode, its fused attention included, so the results are the
same. Whatever cannot be repeated goes on running eagerly.
"""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import internals, patches
from ..dispatch.arguments import tensors_in
from ..dispatch.devices import Devices
from ..dispatch.layout import LOWEST_POINTER, OFFSET_BITS, OFFSET_MASK, like
from ..dispatch.remote_device import RemoteDevice
from .graphs import Replay, Seen, as_view, handle_of, handles_of
from .passes import Plan, differentiably
from .recording import recorded

Tensor = torch.Tensor

_SIGNATURES = 64  # remembered for each graph
_PLAIN = (int, bool, type(None))
_PURE_MODULES = ("torch", "_operator", "operator", "builtins", "math")
_SIDE_EFFECTS = ("hook", "print", "retain_grad", "requires_grad_", "backward", "accumulate_grad", "stream", "event")
_TENSORS = {Tensor, torch.nn.Parameter}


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


def _may_read_the_host_later(graph: Any, values: list[Any]) -> bool:
    """A program's own backward function may draw or read numbers on the CPU. No signature, taken before, has those."""
    has_one = any("autograd_function" in str(getattr(node.target, "__name__", "")) for node in _nodes(graph))
    return has_one and any(not tensor.is_cuda for tensor in tensors_in(values))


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


def _reached(outputs: list[Tensor], args: Sequence[Any]) -> list[int] | None:
    """Return the arguments that these results have gradients for, or None if they lead to any other leaf."""
    wanting = [at for at, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad]
    edges = {at: torch.autograd.graph.get_gradient_edge(args[at])[:2] for at in wanting}
    borders, seen = set(edges.values()), set[tuple[Any, int]]()
    pending = [(output.grad_fn, output.output_nr) for output in outputs]
    while pending:
        if (edge := pending.pop()) not in seen:
            seen.add(edge)
            if edge not in borders:
                if edge[0] is None or not edge[0].next_functions:
                    return None
                pending += [each for each in edge[0].next_functions if each[0] is not None]
    return [at for at, edge in edges.items() if edge in seen]


def _checkpoint(body: Any, *args: Any, **options: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    # Buffers are among the arguments here, and `checkpoint` would object to their changing.
    watched = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
    same_draws = options.get("preserve_rng_state", True)
    return checkpoint(lambda *_: body(*args), *watched, use_reentrant=False, preserve_rng_state=same_draws)


def _restore_checkpoints(graph: Any) -> None:
    """The compiler leaves only a tag for Inductor. Run as it is, that would draw new random numbers to recompute."""
    for part in [part for part in graph.modules() if hasattr(part, "graph")]:
        tags = [node for node in part.graph.nodes if "activation_checkpoint" in getattr(node.target, "__name__", "")]
        for node in tags:
            node.target = _checkpoint
        if tags:
            part.recompile()


class _Compiled:
    def __init__(self, run: Callable[..., Any], devices: Devices, index: int) -> None:
        self._run, self._devices, self._index = run, devices, index
        self._plans: deque[Plan] = deque(maxlen=_SIGNATURES)  # the newest first

    def __call__(self, *args: Any) -> Any:
        parts = _take_apart(args) if internals.is_plain_context() else None
        if parts is None:
            return self._run(*args)
        tensors, signature = parts
        plan = next((each for each in self._plans.copy() if each.signature == signature and each.fits(*tensors)), None)
        if plan is not None and plan.remote is not None and plan.remote.lease.over:  # a pool may have opened another
            self._plans.clear()
            plan = None
        if plan is None:
            return self._try_out(Plan(signature, internals.guard_on(tensors), self._devices.remote(self._index)), args)
        if (remote := plan.remote) is None:
            return self._run(*args)
        if plan.gradients:
            return differentiably(self._run, plan, remote, args)
        if plan.forward is None:
            return self._record(plan, remote, args)
        returned = plan.forward(remote, args, as_view)[0]
        plan.move_versions(args)
        return returned

    def _try_out(self, plan: Plan, args: Sequence[Any]) -> Any:
        versions, held, random = _versions(args), handles_of(args), torch.get_rng_state()
        returned = self._run(*args)
        tensors_now, signature_now = _take_apart(args) or ((), None)
        plan.changed = [at for at, (old, new) in enumerate(zip(versions, _versions(args), strict=True)) if old != new]
        outputs = {at: each for at, each in enumerate(returned) if isinstance(each, Tensor) and each.requires_grad}
        plan.gradients = {at: like(output) for at, output in outputs.items()}
        storages = [handle for handle in handles_of([*args, *returned]) if handle is not None]
        leaves = _reached([*outputs.values()], args) if outputs and torch.is_grad_enabled() else None
        repeatable = (
            (signature_now, handles_of(args)) == (plan.signature, held)
            and plan.fits(*tensors_now)
            and random.equal(torch.get_rng_state())
            and all(args[at].is_cuda for at in plan.changed)
            and all(isinstance(value, (Tensor, float, *_PLAIN)) for value in returned)
            and (leaves or not outputs)
            # Autograd would not know that two of them share memory, or that the graph had changed one.
            and all(storages.count(handle_of(output) or 0) <= 1 for output in outputs.values())
            and not (torch.is_grad_enabled() and any(args[at].requires_grad for at in plan.changed))
        )
        plan.remote, plan.leaves = plan.remote if repeatable else None, leaves or []
        if repeatable:
            plan.watch(args, outputs.values())
        self._plans.appendleft(plan)
        return returned

    def _record(self, plan: Plan, remote: RemoteDevice, args: Sequence[Any]) -> Any:
        with recorded(remote) as recording:
            returned = self._run(*args)
        with plan.or_eagerly():
            plan.forward = Replay(recording, handles_of(args), [*map(Seen.of, returned)])
        return returned


def install(devices: Devices) -> None:
    def wrap(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
        def compile_for_its_device(graph: Any, *args: Any, **kwargs: Any) -> Any:
            values = [node.meta.get("example_value", node.meta.get("val")) for node in _nodes(graph)]
            places = {tensor.device.index or 0 for tensor in tensors_in(values) if tensor.is_cuda}
            if not places:
                return compile_graph(graph, *args, **kwargs)
            _restore_checkpoints(graph)
            if len(places) > 1 or not all(map(_is_pure, _nodes(graph))) or _may_read_the_host_later(graph, values):
                return graph.forward
            return _Compiled(graph.forward, devices, places.pop()).__call__

        return compile_for_its_device

    patches.wrap("torch._inductor.compile_fx:compile_fx", wrap)  # which would write Triton
