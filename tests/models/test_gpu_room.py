"""The room on a GPU whose memory nothing measures, as under Vulkan."""

import asyncio
from types import SimpleNamespace

import pytest

from neargpu.broker.leases import Leases
from neargpu.broker.models.confined import ConfinedServer
from neargpu.broker.workers.llama import Llama
from neargpu.errors import OutOfMemory, SetupError
from neargpu.protocol.devices import Device
from neargpu.protocol.models import Load, ModelFile
from neargpu.protocol.terms import Terms
from neargpu.store.pairings import Borrower
from neargpu.store.settings import Settings

GB = 2**30


class Loaded:
    process = idle_since = None

    def kill(self):
        pass

    async def gone(self):
        pass


def lender(tmp_path, terms):
    leases, device = (
        Leases(Settings(), tmp_path, str, recorded=False),
        Device(id="webgpu:0", name="Radeon", kind="webgpu"),
    )
    llama = Llama("llama-server", frozenset(), {"Vulkan0": "Radeon"}, {"Vulkan0": 8 * GB}, None)

    async def load(size):
        lease, runner = leases.begin(device, terms, Borrower("a", "a", "", []), Loaded)
        asked = Load(
            name="it", files=[ModelFile("0" * 64, size)], context=9, least_context=9, fixed_bytes=0, token_bytes=0
        )
        await ConfinedServer(lease, leases, SimpleNamespace(), llama, None, None)._claim(asked, [tmp_path], None)
        return runner

    return leases, load


def test_a_second_model_is_refused_beside_a_busy_one_and_replaces_an_idle_one(tmp_path):
    async def scenario():
        leases, load = lender(tmp_path, Terms())
        first = await load(6 * GB)
        with pytest.raises(OutOfMemory, match="2 GB more than is free on Radeon"):
            await load(3 * GB)
        first.idle_since = 1.0
        await load(3 * GB)
        assert first not in [each.worker for each in leases.running]

    asyncio.run(scenario())


def test_under_a_limit_the_borrowers_own_estimate_is_not_enough(tmp_path):
    with pytest.raises(SetupError, match="llama-fit-params is missing"):
        asyncio.run(lender(tmp_path, Terms(memory_limit=4 * GB))[1](GB))
