"""What several commands share: argument types, and a running node."""

import re
from typing import Annotated

import typer

from ..api.actions import GetStatus
from ..control.client import Control
from ..store.choices import Choices
from .output import note

UNIT = re.compile(r"%|[kmgt]i?b?", re.IGNORECASE)  # which arrives as a word of its own, from `8 GB` without quotes

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DeviceName = Annotated[str | None, typer.Argument(metavar="[DEVICE]", help="As `neargpu gpus` lists it.")]
PeerName = Annotated[str, typer.Argument(metavar="PEER", help="A name, an id or an address.")]
Port = Annotated[int | None, typer.Option(min=0, max=65535, help="The TCP port to lend on. It is remembered.")]


def start_node(control: Control) -> bool:
    """Start a node if need be, and return whether it was. It takes up stored shares, which must not go unseen."""
    started = control.start() is not None
    if started and Choices.load(control.home).shares:
        note("NearGPU has started in the background, and is sharing as before. `neargpu unshare` ends that.")
    if started and (problem := control(GetStatus()).identity_problem):
        note(problem)
    return started


def node() -> Control:
    control = Control()
    start_node(control)
    return control
