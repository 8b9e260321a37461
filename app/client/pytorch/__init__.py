"""The PyTorch device: plain tensors whose storages are on a lender. CONTRIBUTING.md tells how it works."""

import os

import torch

from ...environments.variables import DETERMINISTIC
from ...errors import SetupError
from ...protocol.ops.tensors import is_untested
from ..registry import Registry
from . import self_check
from .compat import (
    autocast,
    collectives,
    cuda,
    encoder,
    foreign,
    hugging_face,
    parallel,
    plain_path,
    profiler,
    recurrent,
    saving,
    scripting,
    streams,
    tensors,
)
from .compat.interchange import Interchange
from .compat.storages import Storages
from .compat.transfers import Transfers
from .compile import compiler
from .dispatch import attention, core, generators, guard, kernels, layers, outside, sparse
from .dispatch.devices import Devices


def install(registry: Registry) -> None:
    if torch.cuda.is_initialized():
        raise SetupError("This program has already used its own GPU. Restart Python, and activate NearGPU first.")
    if not guard.install():
        raise SetupError(
            "Another library has taken PyTorch's one slot for an outside device. Run without it, or with "
            "TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    devices = Devices(registry)
    storages, transfers = Storages(devices), Transfers(devices)
    cuda.install(devices)
    tensors.install(devices)
    generators.install(devices)
    streams.install(devices)
    storages.install()
    transfers.install()
    special = transfers.kernels() | storages.kernels() | attention.kernels(devices) | sparse.dense_kernels(devices)
    forwarded = kernels.install(devices, special | layers.install(devices) | encoder.install())
    outside.install(devices)
    sparse.install(devices)
    recurrent.install(devices)
    casts = autocast.install(devices)
    core.install(devices, [*forwarded, *attention.operators()], kernels.VIEWS, casts)
    scripting.install()
    parallel.install()
    collectives.install()
    foreign.install()
    plain_path.install()
    profiler.install()
    Interchange(devices).install()
    saving.install(devices)
    hugging_face.install(devices, transfers)
    compiler.install(devices)
    if is_untested(torch.__version__):
        self_check.check_names()
        devices.check_first_use = self_check.check_answers
    if os.environ.get(DETERMINISTIC):  # these reach the lender like the program's own settings
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
