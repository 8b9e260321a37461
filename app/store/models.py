"""The user's language models, and the endpoint that serves them."""

from typing import Annotated, ClassVar

import msgspec

from ..api.models import AddedModel
from .files import StoredFile


class Models(StoredFile):
    FILE: ClassVar[str] = "models.json"
    IF_DELETED: ClassVar[str] = "and add your models again; their files are elsewhere"

    models: list[AddedModel] = msgspec.field(default_factory=list)


class StoredEndpoint(StoredFile):
    FILE: ClassVar[str] = "endpoint.json"
    IF_DELETED: ClassVar[str] = "and run `neargpu endpoint` for a new key"

    on: bool = False
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0  # until it is first turned on
    key: str = ""
    needs_key: bool = True
    origins: list[str] = msgspec.field(default_factory=list)
