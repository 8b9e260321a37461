"""Puts elementwise work off, so that a chain of it becomes one shader and its temporaries never exist.

A step is only noted as a recipe. It is computed when something other than an elementwise step needs it, when its
chain has grown too long, before anything that it reads is overwritten, when memory runs short, or at the next wait.
"""

import functools
import math
from typing import Any

import numpy as np

from ....errors import Error, Failure, OperationFailed
from ....protocol.ops.webgpu import DTYPES, check_shape
from . import shaders
from .functions import CASTS, LOOPING, kind_of_number, loop_of, number, promoted
from .pool import WORD, Pool
from .queue import Queue
from .transfers import Host, Transfers
from .views import Number, Recipe, Shape, Storage, View, common_shape, packed, ramp

MAX_FUSED = 40  # steps and arrays in one shader
MAX_PENDING = 128  # arrays that the program holds and that are not computed yet

_MOST_READ = shaders.MAX_BUFFERS - 2  # beside the result, and the addresses of a scatter

Operand = Any  # a View, a Number, or a number of Python's or NumPy's


def kind_of(operand: Operand) -> str:
    return operand.kind if isinstance(operand, View | Number) else kind_of_number(operand)


def shape_of(operand: Operand) -> Shape:
    return operand.shape if isinstance(operand, View) else ()


@functools.lru_cache(4096)
def _laid_out(shape: Shape) -> tuple[int, Shape]:
    check_shape(shape, size := math.prod(shape))
    return size, packed(shape)


def _leaves(source: View | Number) -> list[View | Storage]:
    """List what a shader for this source would read from buffers."""
    leaves: list[View | Storage] = []
    seen, operands = set(), list[View | Number | Storage]([source])
    for operand in operands:  # which grows
        if type(operand) is Storage:
            leaves.append(operand)
        elif type(operand) is View and (storage := operand.storage):
            if storage.recipe is None:
                leaves.append(operand)
            elif storage not in seen:
                seen.add(storage)
                operands += storage.recipe.operands
    return leaves


class Fusion:
    def __init__(self, queue: Queue, pool: Pool) -> None:
        self.queue = queue
        self.pool = pool
        self.transfers = Transfers(queue, pool)
        self._pending: dict[Storage, None] = {}  # the oldest first

    # Noting steps

    def apply(self, name: str, *operands: Operand, kind: str | None = None) -> View:
        """Apply one of NumPy's ufuncs."""
        kinds = "".join([each.kind if type(each) is View else kind_of(each) for each in operands])
        code, takes, gives = loop_of(name, kinds, kind)
        alike = [each if type(each) is View and each.kind == takes else self.cast(each, takes) for each in operands]
        return self.step(code, gives, *alike)

    def where(self, condition: Operand, chosen: Operand, other: Operand) -> View:
        kind = promoted(kind_of(chosen) + kind_of(other))
        choices = self.cast(other, kind), self.cast(chosen, kind)
        return self.step("select({0}, {1}, {2})", kind, *choices, self.cast(condition, "b"))

    def cast(self, operand: Operand, kind: str) -> Any:
        if not isinstance(operand, View | Number):
            return number(operand, kind)
        return operand if operand.kind == kind else self.step(CASTS[operand.kind + kind], kind, operand)

    def copy(self, operand: Operand, kind: str | None = None, shape: Shape | None = None) -> View:
        kind = kind or kind_of(operand)
        if shape is not None and isinstance(operand, View):
            operand = operand.spread(shape)
        return self.step("{0}", kind, self.cast(operand, kind), shape=shape)

    def step(self, code: str, kind: str, *operands: View | Number | Storage, shape: Shape | None = None) -> View:
        if shape is None:
            shapes = {each.shape for each in operands if type(each) is View}
            shape = shapes.pop() if len(shapes) == 1 else common_shape([(), *shapes])
        size, strides = _laid_out(shape)
        storages = [storage for each in operands if (storage := self._ready(each, shape))]
        while True:
            reads, buffers, loops = set(), set(), code.startswith(LOOPING)
            for storage in storages:
                reads.add(storage.serial)
                if (recipe := storage.recipe) is None:
                    buffers.add(storage.serial)
                else:
                    reads |= recipe.reads
                    buffers |= recipe.buffers
                    loops |= recipe.loops
            if len(reads) < MAX_FUSED and len(buffers) <= _MOST_READ:
                break
            self.compute(max(storages, key=lambda each: len(each.recipe.reads) if each.recipe else -1))
        recipe = Recipe(code, operands, kind, shape, reads, buffers, loops)
        return View(Storage(self.pool, WORD * size, None, recipe), kind, shape, strides)

    def _ready(self, operand: View | Number | Storage, shape: Shape) -> Storage | None:
        """Compute an operand now, unless a shader over this shape can do so in line. Return its storage."""
        if type(operand) is Storage:
            self.compute(operand)
            return operand
        if type(operand) is not View:
            return None
        if (storage := operand.storage) and (recipe := storage.recipe):
            whole = shape == recipe.shape and operand == (storage, recipe.kind, shape, packed(shape), 0)
            # One that the program uses again is worth keeping.
            if not whole or storage.failure or (storage.inlined and storage.holders and recipe.reads):
                self.compute(storage)
        return storage

    def fused(self, operand: View | Number, shape: Shape) -> list[View | Storage]:
        """Get an operand ready to be the source of a shader over this shape, and return what it reads."""
        storage = self._ready(operand, shape)
        leaves = _leaves(operand)
        # Steps that have been computed since they were noted now count as buffers.
        if storage and storage.recipe and len({getattr(each, "storage", each) for each in leaves}) > _MOST_READ:
            for inner in storage.recipe.operands:
                if isinstance(inner, View):
                    self.computed(inner)
            leaves = _leaves(operand)
        return leaves

    # Computing

    def allocate(self, kind: str, shape: Shape) -> View:
        """Make a C-contiguous array, all of which the caller fills."""
        size, strides = _laid_out(shape)
        return View(Storage(self.pool, WORD * size, self._take(WORD * size)), kind, shape, strides)

    def _take(self, size: int) -> Any:
        if not self.pool.has_room(size):
            self.settle()  # which lets go of arrays that only recipes still read
        return self.pool.take(size)

    def fill(self, view: View, host: Host) -> View:
        """Copy a host array in. The view is allocated first, so that the owner's limit also bounds the host's."""
        self.transfers.write(view, 0, host.astype(DTYPES[view.kind]).tobytes())
        return view

    def upload(self, host: Host) -> View:
        return self.fill(self.allocate(host.dtype.kind, host.shape), host)

    def download(self, view: View) -> Host:
        self.pool.check_size(WORD * view.size)
        pieces = self.transfers.pieces(self.computed(view))
        return np.concatenate([np.empty(0, DTYPES[view.kind]), *pieces]).reshape(view.shape)

    def computed(self, view: View) -> View:
        if view.storage is not None:
            self.compute(view.storage)
        return view

    def compute(self, storage: Storage) -> None:
        if storage.failure is not None:
            raise storage.failure.error()
        if (recipe := storage.recipe) is None:
            return
        whole = View(storage, recipe.kind, recipe.shape, packed(recipe.shape))
        storage.inlined = False
        promised = storage in self._pending
        try:
            self.fused(whole, whole.shape)
            self._forget(storage)
            result = Storage(self.pool, storage.nbytes, self.pool.take(storage.nbytes, promised))
            if whole.size:
                shaders.store(self.queue, result, ramp(whole.shape), whole)
        except Exception as error:
            self._forget(storage)  # or every later wait would fail with it
            if promised:  # what it reads is no longer kept from changing
                storage.failure = Failure.of(error if isinstance(error, Error) else OperationFailed(str(error)[:1000]))
            raise
        storage.buffer, result.buffer, storage.recipe = result.buffer, None, None

    def settle(self) -> None:
        """Compute all that the program holds."""
        while self._pending:
            self.compute(next(iter(self._pending)))

    def hold(self, storage: Storage) -> None:
        """Note that the program has a new handle to a storage, and set aside the memory that it will take."""
        if storage.recipe is not None and storage not in self._pending:
            self.pool.check_size(storage.nbytes)
            if not self.pool.has_room(storage.nbytes):
                self.settle()
                self.compute(storage)
            else:
                if len(self._pending) >= MAX_PENDING:
                    self.compute(next(iter(self._pending)))
                self._pending[storage] = None
                self.pool.promise(storage.nbytes)
        storage.holders += 1

    def release(self, storage: Storage) -> None:
        storage.holders -= 1
        if not storage.holders:
            self._forget(storage)

    def _forget(self, storage: Storage) -> None:
        if storage in self._pending:
            del self._pending[storage]
            self.pool.promised -= storage.nbytes

    # Writing

    def writable(self, target: View) -> Storage:
        """Compute the target, and all that the program holds and that still has to read it."""
        storage = target.storage
        if storage is None or any(n > 1 and not step for n, step in zip(target.shape, target.strides, strict=True)):
            raise ValueError("a broadcast array is read-only. Write into a copy of it")
        self.compute(storage)
        for other in [*self._pending]:
            if other.recipe and storage.serial in other.recipe.reads:
                self.compute(other)
        return storage

    def assign(self, target: View, value: Operand, places: View | None = None) -> None:
        """Write a value into a view, or with `places` at those addresses in its storage."""
        direct = ramp(target.shape, target.strides, target.offset)
        shape = (direct if places is None else places).shape
        source = self.cast(value, target.kind)
        if isinstance(source, View):
            source = source.spread(shape)
        if not math.prod(shape) or (places is None and source == target):  # `a[1:] += b` ends by doing that
            return
        storage, addresses = self.writable(target), direct if places is None else self.computed(places)
        # A thread may read the element that it writes, and no other of that storage.
        own = target if places is None else None
        if any(getattr(leaf, "storage", leaf) is storage and leaf != own for leaf in self.fused(source, shape)):
            source = self.computed(self.copy(source))
        shaders.store(self.queue, storage, addresses, source)
