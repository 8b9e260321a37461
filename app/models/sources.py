"""Where a model's files come from: this machine's disk, its Ollama, or Hugging Face."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote
from urllib.request import url2pathname

import msgspec

from ..api.models import Adding
from ..errors import BadInput, SetupError
from ..sizes import format_size
from ..system import expanded
from ..text import plain_text, typed

Tell = Callable[[Adding], None]

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_HUB = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/|hf:/*)?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/?]+))?(?:/(?P<file>[^?:]+))?/?(?::(?P<tag>[\w.-]+))?(?:\?.*)?"
)
_USUAL = ("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q5_K_M", "Q8_0")  # as Ollama and llama.cpp prefer them
_OLLAMA_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama")
_LAYER = "application/vnd.ollama.image."


class Found(NamedTuple):
    name: str
    source: str
    paths: list[Path]
    remark: str | None = None


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None


def _parts(name: str) -> list[str]:
    """Return the names of all of a model's files, from that of any one."""
    if not (match := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{number:05}-of-{match[2]}", name) for number in range(1, int(match[2]) + 1)] or [name]


def _stem(name: str) -> str:
    return re.sub(r"\.gguf$", "", _PART.sub("", name.rpartition("/")[2]), flags=re.IGNORECASE)


def _choose(names: list[str], tag: str | None, where: str) -> str:
    ggufs = (name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name.lower())
    models = sorted({_parts(name)[0] for name in ggufs}, key=lambda name: (len(name), name))
    if not models:
        raise BadInput(f"{where} has no GGUF file", 'Look for a copy of the model with "GGUF" in its name.')
    for wanted in [tag] if tag else _USUAL:
        for name in models:
            if re.search(rf"(^|[-_./]){re.escape(wanted)}$", _stem(name), re.IGNORECASE):
                return name
    if len(models) == 1 and not tag:
        return models[0]
    lacks = f"has no {tag}" if tag else "has several models"
    raise BadInput(f"{where} {lacks}", f"Name one of these: {', '.join(models[:30])}.")


def _on_disk(path: Path) -> Found:
    if path.is_dir():
        names = [each.name for each in path.iterdir()]
        if len({_parts(name)[0] for name in names if name.lower().endswith(".gguf") and "mmproj" not in name}) > 1:
            raise BadInput(f"{path} has several models", "Name the file of one.")
        path /= _choose(names, None, str(path))
    paths = [path.absolute().with_name(name) for name in _parts(path.name)]
    if missing := [each.name for each in paths if not each.exists()]:
        raise BadInput(
            f"The model is in {len(paths)} parts, and {missing[0]} is missing", "Put them all in one folder."
        )
    return Found(_stem(path.name), str(paths[0]), paths)


def _in_ollama(name: str) -> Found | None:
    """Ollama's own store is read, so it need not be running."""
    model, _, tag = name.partition(":")
    words = model.split("/")
    place = [*["registry.ollama.ai", "library"][: max(0, 3 - len(words))], *words, tag or "latest"]
    for folder in map(expanded, filter(None, (os.environ.get("OLLAMA_MODELS"), *_OLLAMA_FOLDERS))):
        try:
            layers = msgspec.json.decode(folder.joinpath("manifests", *place).read_bytes(), type=_Manifest).layers
        except (OSError, ValueError, msgspec.MsgspecError):
            continue
        blobs = {
            each.media_type.removeprefix(_LAYER): folder / "blobs" / each.digest.replace(":", "-")
            for each in layers or ()
        }
        if "model" not in blobs or "adapter" in blobs:
            why = (
                "has an adapter, which NearGPU cannot apply" if "model" in blobs else "has no GGUF file on this machine"
            )
            raise BadInput(f"Ollama's {name} {why}", "Choose another model.")
        remark = "Ollama's system prompt for it is not used. Send it from your app." if "system" in blobs else None
        return Found(name.removesuffix(":latest"), f"ollama:{name}", [blobs["model"]], remark)
    return None


def _on_the_hub(match: re.Match[str], tell: Tell) -> Found:
    import huggingface_hub as hub
    from huggingface_hub import constants, errors
    from tqdm import tqdm

    repository, revision, done = match["repository"], match["revision"], 0

    class Progress(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, initial: int = 0, **options: Any) -> None:
            super().__init__(disable=True)
            self._got = initial

        def update(self, count: float | None = 1) -> None:
            self._got += int(count or 0)
            tell(Adding(f"Downloading {format_size(total)}", min(1.0, (done + self._got) / max(total, 1))))

    tell(Adding(f"Looking in {repository}"))
    try:
        listed = hub.model_info(repository, revision=revision, files_metadata=True)
        sizes = {each.rfilename: each.size or 0 for each in listed.siblings or ()}
        named = unquote(match["file"] or "")
        within = [name for name in sizes if name.startswith(named)]
        names = _parts(named if named in sizes else _choose(within, match["tag"], f"{repository}/{named}".rstrip("/")))
        total, paths = sum(sizes.get(name, 0) for name in names), []
        lacking = sum(
            sizes.get(name, 0)
            for name in names
            if not hub.try_to_load_from_cache(repository, name, revision=listed.sha)
        )
        (cache := Path(constants.HF_HUB_CACHE)).mkdir(parents=True, exist_ok=True)
        if (excess := lacking - shutil.disk_usage(cache).free) > 0:
            raise SetupError(f"The disk of {cache} is too full for it", f"Free {format_size(excess)}, or set HF_HOME.")
        for name in names:
            paths.append(Path(hub.hf_hub_download(repository, name, revision=listed.sha, tqdm_class=Progress)))
            done += sizes.get(name, 0)
    except errors.GatedRepoError:
        raise BadInput(
            f"{repository} is gated", "Accept its terms on its page, and log in with `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        what = f"{match[0]} is no file here, no model of this machine's Ollama, and no repository on Hugging Face"
        raise BadInput(what, "Check its spelling.") from None
    except (BadInput, SetupError):
        raise
    except Exception as error:  # the hub's client passes on those of its HTTP library and of the disk
        what = f"Downloading from {repository} failed: {plain_text(str(error), 300)}"
        raise SetupError(what, "Check the connection and the free disk space, and try again.") from None
    return Found(_stem(names[0]), f"hf:{repository}/{names[0]}", paths)


def find(source: str, tell: Tell) -> Found:
    text = typed(source)
    local = url2pathname(text[7:]) if text.startswith("file://") else source.strip().strip("\"'")
    for path in map(expanded, filter(None, (source, local, text))):
        if os.path.exists(path):  # noqa: PTH110 (which never raises)
            return _on_disk(path)
    named = re.sub(r"^ollama(:/*| run | pull )", "", text)
    if re.fullmatch(r"\w[\w./-]*(:[\w.-]+)?", named) and (found := _in_ollama(named)):
        return found
    if named == text and (match := _HUB.fullmatch(text)) and not match["repository"].lower().endswith(".gguf"):
        return _on_the_hub(match, tell)
    raise BadInput(
        f"{plain_text(source, 300)!r} is no file here, and no model of this machine's Ollama",
        "Give a GGUF file, a name that `ollama list` shows, or a Hugging Face repository as OWNER/NAME.",
    )
