"""Turns the user's data into one endless, numbered sequence of batches, which the lenders take in turn.

A batch depends only on the seed and its number. So a run repeats whichever thread asks first, and resumes from a count.
"""

import contextlib
import hashlib
import random
import threading
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ...errors import BadInput

_END = object()
_GENERATORS = threading.RLock()  # this process's own, which data sets draw from


def seed_for(*purpose: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:4])


@contextlib.contextmanager
def _seeded(*purpose: object) -> Iterator[None]:
    """Seed what shuffles and augmentations use, and leave the program's own random numbers as they were."""
    with _GENERATORS:
        before = torch.get_rng_state(), random.getstate(), np.random.get_state()
        for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed(seed_for(*purpose))
        try:
            yield
        finally:
            torch.set_rng_state(before[0])
            random.setstate(before[1])
            np.random.set_state(before[2])


def _batched(data: Any, batch_size: int | None) -> Any:
    streams = isinstance(data, IterableDataset)
    if not streams and isinstance(data, Iterator):
        raise BadInput("An iterator cannot be read again to resume. Give a Dataset, an IterableDataset or a list.")
    if not streams and not isinstance(data, DataLoader) and isinstance(data, Sized) and not len(data):
        raise BadInput("The data is empty.")
    if batch_size is None:
        samples = isinstance(data, Dataset | torch.Tensor | np.ndarray) and not streams
        if samples or not isinstance(data, Iterable):
            raise BadInput(f"A {type(data).__name__} is not a series of batches. Give batch_size=, or a DataLoader.")
        return data
    if isinstance(data, DataLoader):
        raise BadInput("A DataLoader has its own batch size. Leave out batch_size=.")
    if streams:
        return DataLoader(data, batch_size)
    if not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        raise BadInput(f"A {type(data).__name__} cannot be shuffled. Give a Dataset, an IterableDataset or a list.")
    return DataLoader(cast(Any, data), batch_size, shuffle=True, drop_last=len(data) >= batch_size)


class Batches:
    def __init__(self, data: Any, batch_size: int | None, seed: int) -> None:
        self._seed = seed
        self._source = source = _batched(data, batch_size)
        # Where samples have indices, only those are drawn in order. A lender's thread loads a batch when it is due.
        self._loader = None
        if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
            self._loader = source
            self._source = source.sampler if source.batch_sampler is None else source.batch_sampler
        self._lock = threading.Lock()
        self._early: dict[int, Any] = {}  # drawn on the way to a later one
        self._rewind(0)

    def begin(self, number: int) -> None:
        """No batch before this one will be asked for."""
        with self._lock:
            self._early.clear()
            if number < self._next or not self._next:
                self._rewind(number)
            while self._next < number:
                self._draw()

    def take(self, number: int) -> Any:
        with self._lock:
            while self._next <= number:
                at = self._next
                self._early[at] = self._draw()
            drawn = self._early.pop(number)
        if (loader := self._loader) is None:
            return drawn
        with _seeded(self._seed, "load", number):
            if loader.batch_sampler is None:
                return loader.collate_fn(loader.dataset[drawn])
            together = getattr(loader.dataset, "__getitems__", None)
            return loader.collate_fn(together(drawn) if together else [loader.dataset[index] for index in drawn])

    def _rewind(self, number: int) -> None:
        """Go to the start of the epoch that has this batch, or to the very start if epochs have no known length."""
        length = 0
        if self._loader is not None:
            with contextlib.suppress(TypeError):
                length = len(self._source)
        self._epochs = number // length if length else 0
        self._next = self._epochs * length
        self._epoch: Iterator[Any] = iter(())

    def _draw(self) -> Any:
        try:
            with _seeded(self._seed, "draw", self._next):
                drawn = next(self._epoch, _END)
            if drawn is _END:
                with _seeded(self._seed, "epoch", self._epochs):
                    self._begin_epoch()
                    drawn = next(self._epoch, _END)
        except BaseException:
            self._rewind(self._next)  # an iterator that has raised is finished
            raise
        if drawn is _END:
            raise BadInput(
                "The data gave no batch. Check that it is not empty, and that it can be read more than once."
            )
        self._next += 1
        return drawn

    def _begin_epoch(self) -> None:
        for part in (self._source, getattr(self._source, "sampler", None), getattr(self._source, "dataset", None)):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(self._epochs)
            if isinstance(own := getattr(part, "generator", None), torch.Generator):
                own.manual_seed(seed_for(self._seed, "order", self._epochs))
        self._epoch = iter(self._source)
        self._epochs += 1


def on_device(batch: Any) -> Any:
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biufc":
        batch = torch.from_numpy(batch.copy())
    if hasattr(batch, "to") and not isinstance(batch, Mapping):
        return batch.to("cuda")
    if isinstance(batch, Mapping):  # not by its own `to`, with which a tokenizer's result would move itself for good
        moved = {key: on_device(value) for key, value in batch.items()}
        with contextlib.suppress(TypeError):
            return type(batch)(moved)  # type: ignore[call-arg]
        return moved
    if isinstance(batch, tuple | list):
        parts = map(on_device, batch)
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch
