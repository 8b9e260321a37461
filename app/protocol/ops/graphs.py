"""A graph: a run of PyTorch calls that is sent once, as one template, and then called by its slot.

Its storages lie in numbered registers. The call's inputs come first, then what an earlier graph saved for it, and each
step's results take the next.
"""

from typing import Annotated

import msgspec

from ..codec import Decoder
from ..devices import Count
from ..lease import Define, Spec
from ..limits import INLINE_BYTES

RUN = "graph.run"  # its one argument is a Graph, encoded


class Step(msgspec.Struct, array_like=True, gc=False):
    template: Count
    inputs: list[Count]
    numbers: list[bool | int | float]


class Constant(msgspec.Struct, array_like=True, tag=8):
    spec: Spec
    data: Annotated[bytes, msgspec.Meta(max_length=INLINE_BYTES)]


class Graph(msgspec.Struct, array_like=True):
    inputs: Count
    restored: Count  # If any, one more input is the token that holds them, and a number says whether to empty it
    templates: list[Define | Constant]
    steps: list[Step]
    results: list[Count]
    saved: list[Count]  # If any, one more result is a token that holds them


decode_graph: Decoder[Graph] = Decoder(Graph)
