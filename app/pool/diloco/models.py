"""Copies of the user's model, and optimisers and schedules for them."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from ...errors import BadInput

Settings = list[dict[str, Any]]  # an optimiser's rate and its other options, for each group of parameters


def trained(model: Any) -> dict[str, Any]:
    """A tied weight comes once."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def lasting_buffers(model: Any) -> list[str]:
    """Those that a model does not save are caches, and stay each lender's own."""
    saved = model.state_dict(keep_vars=True)
    return [name for name, _ in model.named_buffers() if name in saved]


def widened(dtype: torch.dtype) -> Any:
    """Half precision loses small steps, so sums of them are kept in float32."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def twin(model: Any, weight: Callable[[Any], Any], other: Callable[[Any], Any] = lambda tensor: tensor) -> Any:
    """Copy a model, with `weight` making its trained tensors and `other` the rest. Ties are kept."""
    made = {id(buffer): other(buffer) for buffer in model.buffers()}
    for old in model.parameters():
        new = (weight if old.requires_grad else other)(old)
        if new is not old:
            new = torch.nn.Parameter(new.detach(), old.requires_grad)
            vars(new).update(vars(old))  # marks by which a user's optimiser may group them
        made[id(old)] = new
    copied = copy.deepcopy(model, made)
    wanted = {name: id(made[id(old)]) for name, old in model.named_parameters()}
    if {name: id(new) for name, new in copied.named_parameters()} != wanted:
        raise BadInput(
            f"copy.deepcopy does not give a true copy of this {type(model).__name__}, and each lender needs one. "
            "Give the model without its wrapper, or have its __deepcopy__ pass on the memo."
        )
    return copied


def make_optimizer(maker: Any, model: Any) -> Any:
    if maker is None:
        return torch.optim.AdamW(trained(model).values(), 4e-4, betas=(0.9, 0.95), weight_decay=0.1)
    advice = "Give a function that makes one for any copy: optimizer=lambda m: torch.optim.AdamW(m.parameters())."
    if not callable(maker):
        raise BadInput(f"Each lender needs an optimiser of its own. {advice}")
    kind = maker.func if isinstance(maker, functools.partial) else maker
    optimizer = maker(trained(model).values() if isinstance(kind, type) else model)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise BadInput(f"optimizer= made a {type(optimizer).__name__}, not an optimiser. {advice}")
    own = {id(weight) for weight in model.parameters()}
    if any(id(weight) not in own for group in optimizer.param_groups for weight in group["params"]):
        raise BadInput(f"The optimiser was made for another model than its function was given. {advice}")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise BadInput("LBFGS computes the loss several times in a step, which DiLoCo does not. Choose another.")
    return optimizer


def take_step(optimizer: Any, settings: Settings, clip: float | None = None) -> None:
    for group, options in zip(optimizer.param_groups, settings, strict=True):
        group.update(options)
    if clip is not None:
        torch.nn.utils.clip_grad_norm_([each for group in optimizer.param_groups for each in group["params"]], clip)
    optimizer.step()


def restore(optimizer: Any, state: dict[int, dict[str, Any]]) -> None:
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


class Schedule:
    """Runs the user's scheduler here, on an optimiser that trains nothing, so that any lender can start at any step."""

    def __init__(self, optimizer: Any, scheduler: Any) -> None:
        if scheduler is not None and not callable(scheduler):
            raise BadInput(
                "Give a function that makes the scheduler: scheduler=lambda optimizer: StepLR(optimizer, 9)."
            )
        self._optimizer = optimizer
        self._scheduler = None if scheduler is None else scheduler(optimizer)
        if scheduler is not None and not hasattr(self._scheduler, "step"):
            raise BadInput(f"scheduler= made a {type(self._scheduler).__name__}, not a learning-rate scheduler.")
        if isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise BadInput(
                "ReduceLROnPlateau needs a figure at every step. Choose a schedule that depends on the step."
            )
        optimizer.step()  # does nothing without gradients, but a scheduler warns if it goes first
        self._reached = 0
        self._known = {0: self._current()}

    def settings(self, first: int, count: int) -> list[Settings]:
        """`first` never goes back."""
        while self._reached < first + count - 1:
            if self._scheduler is not None:
                self._scheduler.step()
            self._reached += 1
            if self._reached >= first:
                self._known[self._reached] = self._current()
        self._known = {step: each for step, each in self._known.items() if step >= first}
        return [self._known[step] for step in range(first, first + count)]

    def _current(self) -> Settings:
        return [
            {key: copy.copy(value) if key != "lr" else float(value) for key, value in group.items() if key != "params"}
            for group in self._optimizer.param_groups
        ]
