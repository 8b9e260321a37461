"""Runs the rounds, and keeps the checkpoint."""

import contextlib
import math
import numbers
import operator
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from ...client.gpu import Gpu
from ...errors import BadInput, Error, OperationFailed, StoreError
from ...system import expanded
from . import checkpoint as file
from .batches import Batches
from .master import Master
from .models import Schedule, make_optimizer, restore
from .record import Round
from .replica import Outcome, Plan, Recipe, Replica, State, Tally, bytes_moved

if TYPE_CHECKING:
    from ..pool import Pool

_MOST_SUGGESTED = 500  # the most that OpenDiLoCo's published runs use
_TRIAL_STEPS = 2, 8  # the first round's time goes to warming up
_WASTED_ROUNDS = 5  # in a row, before giving up


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or float(value) < least or float(value) % 1 != 0:
        raise BadInput(f"{name}={value!r} will not do. Give a whole number from {least}.")
    return operator.index(math.floor(value))


def _real(name: str, value: Any, wanted: str, fits: Callable[[float], bool]) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not fits(float(value)):
        raise BadInput(f"{name}={value!r} will not do. Give a number {wanted}.")
    return float(value)


def _mean(losses: list[float]) -> float:
    return sum(losses) / len(losses) if losses else math.nan


def _label(gpu: Gpu) -> str:
    return f"{gpu.device.name} on {gpu.peer}"


class DiLoCo:
    """Trains `model`, which stays on the CPU and holds the weights of the last finished round.

    `data` is a DataLoader, a list of batches, or a data set with `batch_size`, which is for each lender.
    `loss(model, batch)` gets a lender's copy of the model, and a batch that is already on its device.
    `optimizer(model)` and `scheduler(optimizer)` make those. `clip` bounds the norm of each step's gradient.
    By default the outer step is the plain average of the lenders' weights, which is safe for a run of any length.
    `int8` rounds what the lenders send back. If the file `checkpoint` exists, training goes on from it; it is written
    every `checkpoint_every` seconds, and whenever `train` ends.
    """

    def __init__(
        self,
        pool: "Pool",
        model: Any,
        data: Any,
        loss: Callable[[Any, Any], Any],
        *,
        batch_size: int | None = None,
        optimizer: Callable[[Any], Any] | None = None,
        scheduler: Callable[[Any], Any] | None = None,
        clip: float | None = None,
        outer_lr: float = 1.0,
        outer_momentum: float = 0.0,
        int8: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 300.0,
        seed: int = 0,
    ) -> None:
        if not hasattr(pool, "each"):
            raise BadInput("The first argument is a neargpu.Pool: DiLoCo(pool, model, data, loss).")
        if not callable(loss) or (isinstance(loss, torch.nn.Module) and type(loss).__module__.startswith("torch.")):
            raise BadInput(
                "Give loss as a function of both: lambda model, batch: criterion(model(batch[0]), batch[1])."
            )
        seed = _whole("seed", seed, 0)
        batches = Batches(data, None if batch_size is None else _whole("batch_size", batch_size, 1), seed)
        clip = None if clip is None else _real("clip", clip, "above 0", lambda value: value > 0)
        self._pool = pool
        self._recipe = recipe = Recipe(loss, optimizer, batches, clip, bool(int8), seed, checkpoint is not None)
        self._master = master = Master(
            model,
            recipe,
            _real("outer_lr", outer_lr, "above 0", lambda value: 0 < value < math.inf),
            _real("outer_momentum", outer_momentum, "from 0, and below 1", lambda value: 0 <= value < 1),
        )
        self._schedule = Schedule(make_optimizer(optimizer, master.model), scheduler)
        self._replica = pool.per_device(lambda gpu: Replica(gpu, master.model, master.dtypes, recipe))
        self._every_s = _real("checkpoint_every", checkpoint_every, "of seconds from 0", lambda value: value >= 0)
        self._path = None if checkpoint is None else expanded(os.fspath(checkpoint)).resolve()
        self.rounds: list[Round] = []
        self._drawn = 0
        self._gpus: list[Gpu] = []  # those that have a replica
        self._saved_states: list[State] = []  # until a round has given them to the lenders
        self._measured: Round | None = None
        if self._path is not None:
            if (found := file.read(self._path)) is not None:
                self._resume(found)
            file.check_writable(self._path)
        self._saved_rounds = len(self.rounds)

    @property
    def step(self) -> int:
        """How many steps the model has had."""
        return self.rounds[-1].step if self.rounds else 0

    def train(
        self, steps: int, local_steps: int = 100, on_round: Callable[[Round], object] | None = None
    ) -> list[Round]:
        """Train until the model has had `steps` steps in all, and return the record of every round so far.

        In a step, each lender takes one batch. With one local step this is plain data parallelism.
        """
        steps, local_steps = _whole("steps", steps, 0), _whole("local_steps", local_steps, 1)
        self._master.adopt()
        saved_at, wasted = perf_counter(), 0
        try:
            # Ctrl-C strikes only the main thread. So what must not be left half done runs in this other one.
            with ThreadPoolExecutor(1, "neargpu-diloco") as steady:
                while self.step < steps:
                    record = self._round(steady, min(local_steps, steps - self.step), local_steps == 1)
                    if perf_counter() - saved_at >= self._every_s:
                        self._save()
                        saved_at = perf_counter()
                    if on_round is not None:
                        on_round(record)
                    wasted = 0 if record.devices else wasted + 1
                    if wasted == _WASTED_ROUNDS:
                        raise OperationFailed(
                            f"No lender gave a finite loss and weights in {wasted} rounds. The model is as it was at "
                            f"step {self.step}. Lower the learning rate, give clip=, or look for NaN in the data."
                        )
        finally:
            self._save()
        return self.rounds

    def suggest_local_steps(self, overhead: float = 0.1) -> int:
        """Return the fewest local steps, up to 500, at which synchronising takes only this share of the time.

        It goes by the last round. Before the first, it times a few steps and throws their result away.
        """
        overhead = _real("overhead", overhead, "between 0 and 1", lambda value: 0 < value < 1)
        if (last := self._measured) is None:
            with ThreadPoolExecutor(1, "neargpu-diloco") as steady:
                try:
                    for count in _TRIAL_STEPS:
                        plan, _ = self._attempt(steady, count, only_gradients=False, trial=True)
                finally:
                    self._on_replicas(Replica.forget, self._gpus)
            sync_s = max(tally.sync_s for tally in plan.tallies.values())
            step_s = max(tally.compute_s for tally in plan.tallies.values()) / count
        else:
            sync_s, step_s = last.sync_s, last.compute_s / last.local_steps
        return min(math.ceil(sync_s / step_s * (1 - overhead) / overhead), _MOST_SUGGESTED)

    def _attempt(
        self, steady: ThreadPoolExecutor, count: int, only_gradients: bool, trial: bool = False
    ) -> tuple[Plan, dict[Gpu, Outcome]]:
        """Have the lenders work, until at least one gets to the end."""
        settings = steady.submit(self._schedule.settings, self.step, 1 if trial else count).result()
        settings, weights = settings * count if trial else settings, self._master.packed()
        while True:
            self._recipe.batches.begin(self._drawn)
            self._gpus = [*self._pool.gpus]
            tallies = {gpu: Tally(bytes_moved(gpu)) for gpu in self._gpus}
            saved = [] if trial else self._saved_states
            plan = Plan(len(self.rounds), tallies, self._drawn, settings, only_gradients, weights, saved)
            try:
                results = self._pool.each(self._work, plan)
            finally:
                plan.stop.set()
            if outcomes := {gpu: outcome for gpu, outcome in results.items() if outcome is not None}:
                return plan, outcomes

    def _work(self, gpu: Gpu, plan: Plan) -> Outcome | None:
        if gpu not in plan.tallies or plan.stop.is_set():  # one that has only just come waits for the next round
            return None
        outcome: Outcome | None = self._replica(gpu).run(plan)
        return outcome

    def _on_replicas(self, action: Callable[[Replica], Any], gpus: list[Gpu]) -> list[Any]:
        if not any(gpu in gpus for gpu in self._pool.gpus):
            return []
        results = self._pool.each(lambda gpu: action(self._replica(gpu)) if gpu in gpus else None)
        return [result for gpu, result in results.items() if gpu in gpus]

    def _round(self, steady: ThreadPoolExecutor, count: int, only_gradients: bool) -> Round:
        started = perf_counter()
        plan, outcomes = self._attempt(steady, count, only_gradients)
        sound = {gpu: outcome for gpu, outcome in outcomes.items() if self._master.is_sound(outcome)}
        if unsound := [gpu for gpu in outcomes if gpu not in sound]:
            self._on_replicas(Replica.forget, unsound)
            who = ", ".join(map(_label, unsound))
            warnings.warn(f"The loss or the weights were not finite on {who}. That work was left out.", stacklevel=3)
        return steady.submit(self._commit, plan, sound, started).result()

    def _commit(self, plan: Plan, outcomes: dict[Gpu, Outcome], started: float) -> Round:
        count, tallies, stepping = len(plan.settings), plan.tallies, perf_counter()
        if outcomes:
            self._master.update([*outcomes.values()], plan.settings[0] if plan.only_gradients else None)
        stepping_s, local_loss = perf_counter() - stepping, _mean([outcome.loss for outcome in outcomes.values()])
        loss = local_loss if plan.only_gradients else math.nan
        try:
            if not plan.only_gradients:
                loss = self._judged([*outcomes], tallies)
        finally:  # the model has moved, so the round counts even if its loss cannot be had
            record = Round(
                step=self.step + (count if outcomes else 0),
                local_steps=count,
                loss=loss,
                local_loss=local_loss,
                devices=[*map(_label, outcomes)],
                left_out=[_label(gpu) for gpu in tallies if gpu not in outcomes],
                sync_bytes=sum(tally.sync_bytes for tally in tallies.values()),
                all_bytes=sum(bytes_moved(gpu) - tally.bytes_before for gpu, tally in tallies.items()),
                seconds=perf_counter() - started,
                compute_s=max(tallies[gpu].compute_s for gpu in outcomes or tallies),
                sync_s=max(tallies[gpu].sync_s for gpu in outcomes or tallies) + stepping_s,
            )
            self.rounds.append(record)
            self._drawn += count * len(tallies)
            self._measured, self._saved_states = record, []
        return record

    def _judged(self, gpus: list[Gpu], tallies: dict[Gpu, Tally]) -> float:
        """The outer step can make a model worse than every copy that went into it, so only its own loss will do."""
        weights = self._master.packed()
        return _mean(self._on_replicas(lambda replica: replica.judge(weights, tallies[replica.gpu]), gpus))

    def _kind_of_optimizer(self) -> str:
        inner = self._master.inner
        return (
            f"{type(inner).__name__} on {' + '.join(str(len(each['params'])) for each in inner.param_groups)} tensors"
        )

    def _save(self) -> None:
        if self._path is None or self._saved_rounds == len(self.rounds):
            return
        number, lenders = len(self.rounds), []
        try:
            with contextlib.suppress(Error):
                lenders = self._on_replicas(lambda replica: replica.state_at(number), self._gpus)
        finally:  # the weights are worth saving even if no lender can be asked
            file.write(self._path, self._checkpoint(lenders))
        self._saved_rounds = number

    def _checkpoint(self, lenders: list[State]) -> file.Checkpoint:
        master = self._master
        return file.Checkpoint(
            rounds=self.rounds,
            batches=self._drawn,
            optimizer=self._kind_of_optimizer(),
            trained=[*master.weights],
            tensors=master.tensors(),
            moving=sorted(master.moving),
            outer=master.outer.state_dict()["state"],
            inner=master.inner.state_dict()["state"],
            lenders=lenders,
        )

    def _resume(self, found: file.Checkpoint) -> None:
        master = self._master

        def described(tensors: dict[str, Any], trained: Any, name: str) -> str:
            if not isinstance(tensor := tensors.get(name), torch.Tensor):
                return "missing"
            return f"{'trained' if name in trained else 'not trained'}, {tensor.dtype} {[*tensor.shape]}"

        ours = master.tensors()
        pairs = {
            name: (described(found.tensors, found.trained, name), described(ours, master.weights, name))
            for name in ours | found.tensors
        } | {"the optimiser": (found.optimizer, self._kind_of_optimizer())}
        for name, (there, here) in pairs.items():
            if there != here:
                raise StoreError(
                    f"{self._path} is of another run: {name} is {there} there, {here} here. {file.ELSEWHERE}"
                )
        with torch.no_grad():
            for name, tensor in ours.items():
                tensor.copy_(found.tensors[name])
        restore(master.outer, found.outer)
        restore(master.inner, found.inner)
        master.moving = {*found.moving}
        master.publish()
        self.rounds, self._drawn, self._saved_states = found.rounds, found.batches, found.lenders
