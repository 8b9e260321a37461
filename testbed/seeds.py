"""Lets a program that draws random numbers on a CPU lender be compared with the same program on the host."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def drawing_as_the_host() -> Iterator[None]:
    """Within it, seeding undoes what sets a CPU lender's stream apart. It does nothing where NearGPU is not active."""
    if (generators := sys.modules.get("neargpu.client.pytorch.dispatch.generators")) is None:
        yield
        return
    import torch

    from neargpu.protocol.ops.tensors import CPU_SEED_MASK

    mask = CPU_SEED_MASK if torch.cuda.get_device_name().startswith("CPU") else 0
    manual_seed = generators.Generator.manual_seed

    def masked(generator: Any, seed: int) -> Any:
        return manual_seed(generator, seed ^ mask)

    with mock.patch.object(generators.Generator, "manual_seed", masked):
        yield
