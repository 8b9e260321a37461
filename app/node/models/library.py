"""The models that this user has added, and on which devices each would fit."""

from pathlib import Path
from typing import NamedTuple

from ...api.models import AddedModel, Fit, ListedModel
from ...errors import BadInput, Error, NotShared, OutOfMemory, SetupError, UnknownModel, VersionMismatch
from ...protocol.devices import LLAMA, Device
from ...protocol.models import Load, ModelFile, capacity, find_model
from ...sizes import format_size
from ...store.models import Models
from ...store.targets import Target
from ...text import plain_text, quoted

_USUAL_CONTEXT, _LEAST_CONTEXT = 16384, 2048
_EMBEDDING_CONTEXT = 2048  # a text is embedded in one batch, whose memory grows with its square


class Place(NamedTuple):
    """An attached device."""

    alias: str
    target: Target
    label: str  # NAME on PEER
    device: Device | None  # None while it is away
    serves_models: bool  # its NearGPU is new enough


def plan(model: AddedModel, embeddings: bool = False, context: int = 0) -> Load:
    """Say how to load a model. `context` is the least that a request wants."""
    embeddings = embeddings or model.embeds
    usual, least = (_EMBEDDING_CONTEXT,) * 2 if embeddings else (_USUAL_CONTEXT, _LEAST_CONTEXT)
    usual, least, context = (min(each, model.trained_context) for each in (usual, least, context))
    if model.context and embeddings == model.embeds:
        usual = least = model.context
    return Load(
        name=model.name,
        files=[ModelFile(file.sha256, file.size) for file in model.files],
        context=max(usual, context),
        least_context=max(least, context),
        slots=1 if embeddings else model.slots,
        embeddings=embeddings,
        pools=model.embeds,
        fixed_bytes=model.fixed_bytes,
        token_bytes=model.token_bytes,
    )


def obstacle(load: Load, place: Place) -> Error | None:
    """Say why a model cannot go there, as far as that shows from here."""
    lender, device = place.target[0].name, place.device
    if device is None:
        return NotShared(f"{place.label} is not available", "Try again when it is back, or attach another GPU.")
    if not place.serves_models:
        return VersionMismatch(f"NearGPU on {lender} is too old for language models", f"Update NearGPU on {lender}.")
    if LLAMA not in device.engines:
        return SetupError(
            f"{place.label} has no llama.cpp", "Its owner should click Install, or run `neargpu install`."
        )
    needs, room = load.estimate(load.least_context), capacity(device)
    if room is not None and needs > room:
        return OutOfMemory(
            f"{load.name} needs about {format_size(needs)} with a context of {load.least_context:,} tokens, which is "
            f"{format_size(needs - room)} more than {place.label} has to lend",
            "Use a smaller model or context, or attach a larger GPU.",
        )
    return None


def change_in(model: AddedModel) -> Error | None:
    """A lender would go on answering from the old weights."""
    for file in model.files:
        again = f"Add it again with `neargpu models add`, or run `neargpu models remove {quoted(model.name, 'NAME')}`."
        try:
            now = Path(file.path).stat()
        except OSError as error:
            return BadInput(f"Cannot read {file.path}: {error.strerror}", again)
        if (now.st_size, now.st_mtime_ns) != (file.size, file.modified_ns):
            return BadInput(f"{file.path} has changed since it was added", again)
    return None


class Library:
    def __init__(self, home: Path) -> None:
        self._home = home
        self.models = {model.name: model for model in Models.load(home).models}

    def find(self, name: str) -> AddedModel | None:
        return self.models.get(find_model(self.models, name) or "")

    def add(self, model: AddedModel) -> AddedModel | None:
        """Return the one that it replaces."""
        before = self.find(model.name)
        if before and not (before.source == model.source or before.files[0].sha256 == model.files[0].sha256):
            raise BadInput(f"There is a model called {before.name} already, from {before.source}. Give another --name.")
        self._store([*(each for each in self.models.values() if each is not before), model])
        return before

    def remove(self, name: str) -> AddedModel:
        if (model := self.find(name)) is None:
            raise unknown(name, [*self.models])
        self._store([each for each in self.models.values() if each is not model])
        return model

    def _store(self, models: list[AddedModel]) -> None:
        with Models.edit(self._home) as stored:
            stored.models = models
        self.models = {model.name: model for model in models}

    def listed(self, places: list[Place]) -> list[ListedModel]:
        listed = []
        for model in self.models.values():
            load, changed = plan(model), change_in(model)
            fits = [_fit(place, obstacle(load, place)) for place in places]
            problem = str(changed) if changed else None
            listed.append(
                ListedModel(name=model.name, size=model.size, embeds=model.embeds, devices=fits, problem=problem)
            )
        lent: dict[str, list[Place]] = {}
        for place in places:
            for name in place.device.models if place.device else ():
                lent.setdefault(name, []).append(place)
        for name, having in lent.items():
            if self.find(name) is None:
                lenders = ", ".join(dict.fromkeys(place.target[0].name for place in having))
                fits = [Fit(place.alias, place.label, True) for place in having]
                listed.append(ListedModel(name=name, lender=lenders, devices=fits))
        return listed


def _fit(place: Place, why: Error | None) -> Fit:
    unknown = place.device is None or (why is None and capacity(place.device) is None)
    return Fit(place.alias, place.label, None if unknown else why is None, str(why) if why else None)


def unknown(name: str, names: list[str]) -> Error:
    if not names:
        return UnknownModel("There is no model yet", "Add one on the Chat page, or with `neargpu models add`.")
    what = f"There is no model {plain_text(name)!r}" if name else "No model was named"
    return UnknownModel(what, f"There are: {', '.join(names)}. `neargpu models add` adds another.")
