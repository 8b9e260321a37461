"""A lease on the software adapter, and an engine in this very process."""

import pytest

from neargpu.api.actions import PermitKernels


@pytest.fixture(scope="session")
def lease(webgpu_laptop):
    webgpu_laptop.lender.ask(PermitKernels(webgpu_laptop.name, True))
    with webgpu_laptop.borrow() as gpu:
        yield gpu


@pytest.fixture
def xp(lease):
    return lease.xp


@pytest.fixture(scope="session")
def queue(lavapipe):
    from neargpu.worker.engines.webgpu.adapters import list_adapters, open_adapter
    from neargpu.worker.engines.webgpu.queue import Queue

    with pytest.MonkeyPatch.context() as patch:
        for name, value in lavapipe.items():
            patch.setenv(name, value)
        return Queue(open_adapter(list_adapters()[0].key))
