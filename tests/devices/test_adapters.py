"""One physical GPU is one device, and a worker gets that GPU and no other. The drivers' answers are stand-ins."""

from types import SimpleNamespace

import pytest

from neargpu.devices.adapters import join_adapters, llama_device
from neargpu.devices.inventory import Inventory
from neargpu.protocol.devices import Device, best_device, find_device
from neargpu.protocol.worker_ipc import Engines
from neargpu.worker.engines.webgpu import adapters
from neargpu.worker.engines.webgpu.vulkan import Physical

GIB = 2**30
FIRST, SECOND = (Physical("NVIDIA GeForce RTX 4090", 0x10DE, 1, digit * 32, 4, False, 24 * GIB) for digit in "ab")
RADEON = Physical("AMD Radeon RX 7900 XTX (RADV NAVI31)", 0x1002, 2, "c" * 32, 3, False, 24 * GIB)
BUILT_IN = Physical("Intel(R) UHD Graphics 770", 0x8086, 3, "d" * 32, 6, False, None)
SOFTWARE = Physical("llvmpipe (LLVM 15.0.6, 256 bits)", 0x10005, 0, "e" * 32, 13, True, None)


def nvidia(number, digit):
    uuid = "GPU-" + "-".join(digit * length for length in (8, 4, 4, 4, 12))
    return Device(id=f"cuda:{number}", name=FIRST.name, kind="cuda", uuid=uuid, memory_total=8 * GIB)


def rocm(number=0):
    return Device(id=f"rocm:{number}", name="AMD Radeon RX 7900 XTX", kind="rocm", uuid=f"rocm-{number}-x")


def by_directx(gpu):
    return gpu._replace(uuid="", driver=-1)


def joined(cards, *gpus):
    return join_adapters(cards, adapters.distinct([*gpus]))


def test_twins_join_their_cards_by_uuid_whatever_the_order():
    cards = [nvidia(0, "b"), nvidia(1, "a")]
    assert joined(cards, FIRST, SECOND, by_directx(FIRST), by_directx(SECOND)) == []
    assert [card.adapter[-1] for card in cards] == ["b", "a"]


def test_a_card_never_gets_an_adapter_that_may_be_another_gpu():
    for cards, gpus in [
        ([nvidia(0, "a")], [SECOND]),
        ([nvidia(0, "a"), nvidia(1, "b")], [by_directx(FIRST), by_directx(SECOND)]),
        ([rocm()], [RADEON, RADEON._replace(uuid="f" * 32)]),
        ([rocm(0), rocm(1)], [RADEON]),
    ]:
        assert joined(cards, *gpus) == []
        assert [card.adapter for card in cards] == [None] * len(cards)


def test_a_sole_card_is_known_by_its_name():
    apple = Device(id="mps:0", name="Apple GPU", kind="mps", uuid="mps")
    cards = [rocm(), nvidia(0, "a"), apple]
    others = joined(cards, RADEON, by_directx(FIRST), Physical("Apple M2", 0, 0, "", -1, False, None), BUILT_IN)
    assert all(card.adapter for card in cards) and [each.name for each in others] == [BUILT_IN.name]


def test_a_gpu_under_several_drivers_is_listed_once_and_its_uuid_does_not_depend_on_the_others():
    listed = joined([], SOFTWARE, RADEON, RADEON._replace(driver=2, name="AMD Radeon"), by_directx(RADEON), BUILT_IN)
    assert [(each.id, each.name) for each in listed] == [
        ("webgpu:0", RADEON.name),
        ("webgpu:1", BUILT_IN.name),
        ("webgpu:2", "Software adapter (llvmpipe)"),
    ]
    assert [joined([], gpu)[0].uuid for gpu in (RADEON, BUILT_IN, SOFTWARE._replace(uuid="0"))] == [
        each.uuid for each in listed
    ]


def test_twins_with_no_uuid_are_not_lent():
    (device,) = joined([], by_directx(RADEON), by_directx(RADEON))
    assert device.adapter is None and "identical GPU" in device.problem


def test_software_is_never_preferred_and_is_no_gpu():
    radeon, software = joined([], RADEON, SOFTWARE)
    cpu, cuda = Device(id="cpu", name="CPU", kind="cpu", memory_total=64 * GIB), nvidia(0, "a")
    assert [best_device([software, cpu, radeon, cuda][:count]) for count in (1, 2, 3, 4)] == [
        software,
        cpu,
        radeon,
        cuda,
    ]
    (alone,) = joined([], SOFTWARE)
    assert [find_device([alone, cpu], word) for word in ("gpu", "0", "gpu:0", "webgpu:0")] == [None, None, None, alone]
    assert find_device([software, cpu, radeon], "gpu") is radeon
    assert alone.offered(paired=False).software and alone.offered(paired=False).adapter is None


def test_without_wgpu_a_gpu_says_how_to_get_it_and_software_is_not_shown():
    inventory, found = Inventory(), adapters.distinct([RADEON, SOFTWARE])
    devices = inventory._read(Engines({"cpu": ["arrays"]}, {}, [], found, "wgpu is not installed"))
    (radeon,) = (each for each in devices if each.kind == "webgpu")
    assert (radeon.engines, radeon.problem) == ([], "wgpu is not installed")
    assert inventory.packages_for(radeon) == {"webgpu": ["wgpu>=0.33,<0.34"], "llama": ["llama.cpp * *"]}


def test_a_worker_opens_its_own_twin_or_none(monkeypatch):
    info = {"device": FIRST.name, "vendor_id": FIRST.vendor, "device_id": 1, "adapter_type": "DiscreteGPU"}
    offered = [SimpleNamespace(info={**info, "backend_type": "Vulkan"}, number=number) for number in range(2)]
    keys = [each.key for each in adapters.distinct([FIRST, SECOND])]
    monkeypatch.setattr(adapters, "_offered", lambda: offered)
    monkeypatch.setattr(adapters, "_vulkan", lambda: [SECOND, FIRST])
    assert [adapters.open_adapter(key).number for key in keys] == [1, 0]
    del offered[0]
    for key in (*keys, "webgpu-gone", None):
        with pytest.raises(LookupError):
            adapters.open_adapter(key)


def test_llama_cpp_gets_a_card_only_when_it_is_sure_to_be_that_one():
    def found(kind, name, **listed):
        return llama_device(Device(id=kind, name=name, kind=kind), listed)

    geforce, radeon = "NVIDIA GeForce RTX 4090", "AMD Radeon RX 7900 XTX"
    assert found("cuda", geforce, Vulkan0=geforce, CUDA0=geforce, CUDA1=geforce) == "CUDA0"
    assert found("rocm", radeon, Vulkan0=geforce, Vulkan1=f"{radeon} (RADV NAVI31)") == "Vulkan1"
    assert found("mps", "Apple GPU", MTL0="Apple M3", BLAS="Accelerate") == "MTL0"
    assert found("cuda", geforce, Vulkan0=geforce, Vulkan1=geforce) is found("cuda", geforce, BLAS="MKL") is None
