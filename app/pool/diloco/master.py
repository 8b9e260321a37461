"""The borrower's weights, and the steps that it takes on them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...errors import BadInput
from .models import Settings, lasting_buffers, make_optimizer, take_step, trained, twin, widened
from .packed import PackedTensors
from .replica import Outcome, Recipe


def _check(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise BadInput(f"A {type(model).__name__} is not a model. Give a torch.nn.Module.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise BadInput(f"The model's {name} has no shape yet. Run one batch through the model first.")
        if not tensor.is_cpu:
            raise BadInput(f"The model's {name} is on {tensor.device}. Keep it on the CPU; each lender gets a copy.")
    if not trained(model):
        raise BadInput("The model has no parameter that requires a gradient, so there is nothing to train.")


def _mean(tensors: Sequence[torch.Tensor], count: int, dtype: torch.dtype) -> torch.Tensor:
    """Summed in the order given, so that a run repeats bit for bit."""
    total = tensors[0].to(dtype, copy=True)
    for tensor in tensors[1:]:
        total += tensor
    return total.div_(count)


class Master:
    def __init__(self, model: Any, recipe: Recipe, outer_lr: float, outer_momentum: float) -> None:
        _check(model)
        self._users, self._clip = model, recipe.clip
        self.model = twin(model, lambda weight: weight.detach().to(widened(weight.dtype), copy=True))
        self.weights = trained(self.model)
        self.dtypes = {id(self.weights[name]): weight.dtype for name, weight in trained(model).items()}
        self.buffers = {name: self.model.get_buffer(name) for name in lasting_buffers(model)}  # shared with the user's
        self.moving: set[str] = set()  # the buffers that have ever changed. Only they are sent in each round
        self.inner = make_optimizer(recipe.optimizer, self.model)
        self.outer = torch.optim.SGD(self.weights.values(), outer_lr, outer_momentum, nesterov=outer_momentum > 0)
        self._parcel: PackedTensors[str] | None = None

    def tensors(self) -> dict[str, Any]:
        return dict(self.model.named_parameters()) | self.buffers

    def packed(self) -> PackedTensors[str]:
        """It is the same object until the weights change, so a lender can tell that it has them."""
        if self._parcel is None:
            weights = {name: weight.detach().to(self.dtypes[id(weight)]) for name, weight in self.weights.items()}
            self._parcel = PackedTensors(
                weights | {name: each for name, each in self.buffers.items() if name in self.moving}
            )
        return self._parcel

    def is_sound(self, outcome: Outcome) -> bool:
        # A buffer may hold infinities on purpose.
        new = [each.isfinite() | ~self.buffers[name].isfinite() for name, each in outcome.buffers.items()]
        finite = (each.isfinite() for each in outcome.changes.values())
        return math.isfinite(outcome.loss) and all(each.all() for each in finite) and all(each.all() for each in new)

    def update(self, outcomes: Sequence[Outcome], settings: Settings | None) -> None:
        """With `settings`, the outcomes hold gradients for the user's optimiser. Otherwise this is the outer step."""
        for name, weight in self.weights.items():
            changes = [outcome.changes[name] for outcome in outcomes if name in outcome.changes]
            weight.grad = _mean(changes, len(outcomes), weight.dtype) if changes else None
        if settings is None:
            self.outer.step()
        else:
            take_step(self.inner, settings, self._clip)
        self.model.zero_grad()
        with torch.no_grad():
            for name in {name for outcome in outcomes for name in outcome.buffers}:
                buffer = self.buffers[name]
                if buffer.is_floating_point() or buffer.is_complex():
                    values = [outcome.buffers.get(name, buffer) for outcome in outcomes]
                    buffer.copy_(_mean(values, len(values), widened(buffer.dtype)))
                else:  # a count or a flag has no average
                    buffer.copy_(next(outcome.buffers[name] for outcome in outcomes if name in outcome.buffers))
                self.moving.add(name)
        self.publish()

    def publish(self) -> None:
        self._parcel = None
        with torch.no_grad():
            for name, weight in self.weights.items():
                self._users.get_parameter(name).copy_(weight)
            for name in self.moving:  # moving the model to a device and back gives it other buffers
                self._users.get_buffer(name).copy_(self.buffers[name])

    def adopt(self) -> None:
        """Take over any weight that the user has changed since it was published."""
        _check(self._users)
        self._parcel = None
        with torch.no_grad():
            for name, weight in self.weights.items():
                if not torch.equal(own := self._users.get_parameter(name), weight.to(own.dtype)):
                    weight.copy_(own)
