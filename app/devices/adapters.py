"""Puts WebGPU's adapters on the cards that NVML and PyTorch list, and makes cards of the rest.

An adapter joins a card only when it is sure to be that GPU. One that might be a listed card's is left out.
"""

import re

from ..protocol.devices import WEBGPU, Device
from ..protocol.worker_ipc import Adapter

_VENDORS = {"cuda": 0x10DE, "rocm": 0x1002, "xpu": 0x8086}
_TWINS = "WebGPU cannot tell it from an identical GPU in this machine, so neither is lent through it"


def _model(name: str) -> str:
    """Return a name to compare, without the trade marks and code name that drivers add in brackets."""
    return "".join(re.sub(r"\(.*?\)", "", name).lower().split())


def _is_makers(card: Device, adapter: Adapter) -> bool:
    return adapter.name.startswith("Apple") if card.kind == "mps" else _VENDORS.get(card.kind) == adapter.vendor


def _adapter_of(card: Device, cards: list[Device], adapters: list[Adapter]) -> Adapter | None:
    kin = [each for each in adapters if _is_makers(card, each) and not each.software]
    uuid = (card.uuid or "").lower().replace("-", "")
    if same := [each for each in kin if each.uuid and uuid.endswith(each.uuid)]:
        return same[0]
    if card.kind == "cuda":  # whose UUID is the same in Vulkan, so one that differs is another GPU's
        kin = [each for each in kin if not each.uuid]
    alike = [each for each in kin if card.kind == "mps" or _model(each.name) == _model(card.name)]
    twins = [each for each in cards if each.kind == card.kind and _model(each.name) == _model(card.name)]
    return alike[0] if len(alike) == len(twins) == 1 else None


def join_adapters(cards: list[Device], adapters: list[Adapter]) -> list[Device]:
    """Set each card's adapter, and return the devices that only WebGPU reaches. Software comes last."""
    found = [_adapter_of(card, cards, adapters) for card in cards]
    for card, adapter in zip(cards, found, strict=True):
        card.adapter = adapter.key if adapter and not adapter.twinned else None
    unmatched = [card for card, adapter in zip(cards, found, strict=True) if adapter is None]
    rest = [each for each in adapters if each not in found and not any(_is_makers(card, each) for card in unmatched)]
    return [
        Device(
            id=f"{WEBGPU}:{number}",
            name=f"Software adapter ({each.name.partition(' (')[0]})" if each.software else each.name,
            kind=WEBGPU,
            uuid=each.key,
            memory_total=each.memory,
            software=each.software,
            adapter=None if each.twinned else each.key,
            problem=_TWINS if each.twinned else None,
        )
        for number, each in enumerate(sorted(rest, key=lambda each: (each.software, each.key)))
    ]


def llama_device(card: Device, listed: dict[str, str]) -> str | None:
    """Return llama.cpp's id for a card, from the names that it lists, if that is sure to be the card."""
    if card.kind == "cpu":
        return None
    if card.kind == "cuda" and "CUDA0" in listed:
        return "CUDA0"  # its process is shown no other
    name = card.name.partition("(")[2].removesuffix(")") if card.software else card.name
    alike = [
        key
        for key, its_name in listed.items()
        if _model(its_name) == _model(name) or (card.kind == "mps" and key.startswith(("Metal", "MTL")))
    ]
    return alike[0] if len(alike) == 1 else None
