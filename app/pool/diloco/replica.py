"""One lender's copy of the model, and its part in a round. All of it runs in that device's task."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from ...client.gpu import Gpu
from ...errors import BadInput
from .batches import Batches, on_device, seed_for
from .models import Settings, lasting_buffers, make_optimizer, restore, take_step, trained, twin, widened
from .packed import PackedTensors

_JUDGED_EVERY, _MOST_JUDGED = 10, 8  # of a round's batches, one in ten is read again with the new weights

State = dict[int, dict[str, Any]]  # an optimiser's, as in its state_dict


@dataclass(frozen=True)
class Recipe:
    """What is the same in every round."""

    loss: Callable[[Any, Any], Any]
    optimizer: Any
    batches: Batches
    clip: float | None
    int8: bool
    seed: int
    undoable: bool  # a lender keeps its optimiser's state from the start of the round, for a checkpoint in mid-round


@dataclass
class Tally:
    """What a lender has spent in a round, even if it is then lost."""

    bytes_before: int
    sync_bytes: int = 0
    sync_s: float = 0.0
    compute_s: float = 0.0


@dataclass(frozen=True)
class Plan:
    """What a round asks of its lenders."""

    number: int
    tallies: dict[Gpu, Tally]  # in the order in which they take batches
    first_batch: int
    settings: list[Settings]  # for each step
    only_gradients: bool  # plain data parallelism: the optimiser's step is the borrower's
    weights: PackedTensors[str]
    saved: list[State]  # from a checkpoint, by place
    stop: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Outcome:
    loss: float
    changes: dict[str, Any]  # gradients, or how far the weights fell
    buffers: dict[str, Any]  # those that changed


def bytes_moved(gpu: Gpu) -> int:
    report = gpu.report()
    return report.bytes_up + report.bytes_down


def _moved(state: State, device: str) -> State:
    """Step counts stay on the host, where optimisers want them."""
    tensors = {
        (index, key): value
        for index, values in state.items()
        for key, value in values.items()
        if isinstance(value, torch.Tensor) and (value.ndim or value.is_cuda)
    }
    moved = PackedTensors(tensors).open_on(device)
    return {
        index: {key: moved[index, key] if (index, key) in moved else copy.deepcopy(old) for key, old in values.items()}
        for index, values in state.items()
    }


class Replica:
    def __init__(self, gpu: Gpu, model: Any, dtypes: dict[int, Any], recipe: Recipe) -> None:
        """`model` is the master's, and `dtypes` has the user's own for each of its trained weights, by id."""
        self.gpu, self._recipe = gpu, recipe
        # Each round brings the trained weights. Frozen ones go now, as parameters, which the upload cache keeps.
        self._model = twin(
            model,
            lambda weight: torch.empty_like(weight, dtype=dtypes[id(weight)], device="cuda"),
            lambda tensor: tensor.to("cuda"),
        )
        self._wide = twin(self._model, lambda weight: weight.to(widened(weight.dtype)))
        self._weights, self._wide_weights = trained(self._model), trained(self._wide)
        wide = self._wide_weights
        self._halves = [(weight, wide[name]) for name, weight in self._weights.items() if weight is not wide[name]]
        self._buffers = {name: self._model.get_buffer(name).clone() for name in lasting_buffers(self._model)}
        self._optimizer: Any = None
        self._before: tuple[int, State] | None = None  # a round's number, and the state at its start
        self._judged_on: list[Any] = []  # the round's first batches, which its weights remember least
        self._arrived: tuple[PackedTensors[str], dict[str, Any]] | None = None  # weights that came early, to be judged

    def run(self, plan: Plan) -> Outcome | None:
        """Return None if the round was stopped."""
        recipe, tally, place = self._recipe, plan.tallies[self.gpu], [*plan.tallies].index(self.gpu)
        if not plan.only_gradients:
            self._prepare_optimizer(plan, place)
        start = self._load(plan.weights, tally)
        started = perf_counter()
        torch.cuda.manual_seed(seed_for(recipe.seed, "device", plan.first_batch + place))
        losses, self._judged_on = [], []
        for step, settings in enumerate(plan.settings):
            if plan.stop.is_set():
                return None
            batch = recipe.batches.take(plan.first_batch + step * len(plan.tallies) + place)
            if step < min(len(plan.settings) / _JUDGED_EVERY, _MOST_JUDGED):
                self._judged_on.append(batch)
            losses.append(self._backward(batch))
            if not plan.only_gradients:
                self._step(settings)
        loss = torch.stack(losses).mean().item()
        tally.compute_s = perf_counter() - started
        with self._synchronising(tally), torch.no_grad():
            if plan.only_gradients:
                changes = {name: each.grad for name, each in self._weights.items() if each.grad is not None}
            else:
                changes = {name: start[name].sub_(each) for name, each in self._wide_weights.items()}
            self._model.zero_grad()
            parcels = PackedTensors(changes, recipe.int8), PackedTensors(self._changed_buffers())
            return Outcome(loss, *(packed.open_on("cpu") for packed in parcels))

    def judge(self, weights: PackedTensors[str], tally: Tally) -> float:
        """Return the loss of the weights that the round has led to. They stay here for the next round."""
        self._arrived = weights, self._load(weights, tally)
        started = perf_counter()
        with torch.enable_grad():  # a loss may take a gradient itself
            losses = [self._loss(batch).detach().float().reshape(()) for batch in self._judged_on]
        loss = float(torch.stack(losses).mean().item())
        tally.compute_s += perf_counter() - started
        return loss

    def state_at(self, number: int) -> State:
        """Bring home the optimiser's state as it was at the start of this round."""
        if self._before is not None and self._before[0] == number:
            return _moved(self._before[1], "cpu")
        return {} if self._optimizer is None else _moved(self._optimizer.state_dict()["state"], "cpu")

    def forget(self) -> None:
        self._optimizer = self._before = None

    def _prepare_optimizer(self, plan: Plan, place: int) -> None:
        if self._before is not None and self._before[0] == plan.number:  # it was interrupted
            restore(self._optimizer, copy.deepcopy(self._before[1]))
            return
        if self._optimizer is None:
            self._optimizer = make_optimizer(self._recipe.optimizer, self._wide)
            if place < len(plan.saved) and plan.saved[place]:
                restore(self._optimizer, _moved(plan.saved[place], "cuda"))
        if self._recipe.undoable:
            self._before = None  # to free it first
            self._before = plan.number, copy.deepcopy(self._optimizer.state_dict()["state"])

    @contextlib.contextmanager
    def _synchronising(self, tally: Tally) -> Iterator[None]:
        moved, started = bytes_moved(self.gpu), perf_counter()
        try:
            yield
        finally:
            tally.sync_bytes += bytes_moved(self.gpu) - moved
            tally.sync_s += perf_counter() - started

    def _load(self, weights: PackedTensors[str], tally: Tally) -> dict[str, Any]:
        arrived, self._arrived = self._arrived, None
        with self._synchronising(tally):
            start = arrived[1] if arrived is not None and arrived[0] is weights else weights.open_on("cuda")
            self._start_from(start)
            torch.cuda.synchronize()
        return start

    def _start_from(self, start: dict[str, Any]) -> None:
        with torch.no_grad():
            for name, weight in self._weights.items():
                weight.copy_(start[name])
            for half, wide in self._halves:
                wide.copy_(half)
            for name, buffer in self._buffers.items():
                if name in start:
                    buffer.copy_(start[name])
                self._buffer(name).copy_(buffer)

    def _loss(self, batch: Any) -> Any:
        loss = self._recipe.loss(self._model, on_device(batch))
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            found = f"a tensor of shape {[*loss.shape]}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise BadInput(
                f"loss(model, batch) returned {found}. Return a tensor of one number, computed by the model that "
                "the function is given, and not detached."
            )
        return loss

    def _backward(self, batch: Any) -> Any:
        self._model.zero_grad()
        with torch.enable_grad():
            (loss := self._loss(batch)).backward()
        return loss.detach().float().reshape(())

    def _step(self, settings: Settings) -> None:
        for half, wide in self._halves:
            wide.grad = None if half.grad is None else half.grad.to(wide.dtype)
        take_step(self._optimizer, settings, self._recipe.clip)
        with torch.no_grad():
            for half, wide in self._halves:
                half.copy_(wide)
                wide.grad = None

    def _buffer(self, name: str) -> Any:
        buffer = self._model.get_buffer(name)  # anew each time, since a model may assign another
        if buffer.shape != self._buffers[name].shape:
            raise BadInput(f"The buffer {name} changed its shape, so it has no average. Give it persistent=False.")
        return buffer

    def _changed_buffers(self) -> dict[str, Any]:
        """Masks and tables are not sent."""
        if not self._buffers:
            return {}
        changed = torch.stack([(self._buffer(name) != old).any() for name, old in self._buffers.items()]).tolist()
        return {name: self._buffer(name) for name, differs in zip(self._buffers, changed, strict=True) if differs}
