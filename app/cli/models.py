"""The commands for language models: models, endpoint and chat."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Annotated

import msgspec
import typer

from ..api import actions, formatting
from ..api.models import Adding, ListedModel, LoadedModel
from ..control.chat import Chat
from ..control.client import Control
from ..errors import BadInput, Error
from ..protocol.limits import MAX_SLOTS
from ..protocol.models import find_model, parse_context
from ..sizes import format_size
from ..system.streams import printable_json
from ..text import plain_text, quoted, typed
from . import output
from .common import AsJson, node
from .output import note

commands, models = typer.Typer(), typer.Typer()
commands.add_typer(models, name="models")

_POLL_S = 0.2


class _Steps:
    """Says each step once, and on a terminal how far it has got."""

    def __init__(self) -> None:
        self._said = ""

    def __call__(self, step: Adding) -> None:
        if step.step != self._said:
            note(step.step)
            self._said = step.step
        if step.share is not None and sys.stderr.isatty():
            print(f"{step.share:4.0%}" if step.share < 1 else "    ", end="\r", file=sys.stderr, flush=True)


def _row(model: ListedModel, loaded: list[LoadedModel]) -> list[str]:
    fits = [each.alias + "?" * (each.fits is None) for each in model.devices if each.fits is not False]
    places = [f"{each.peer} ({each.state})" for each in loaded if each.name == model.name]
    size = output.UNKNOWN if model.size is None else format_size(model.size)
    return [model.name, size, model.lender or "yours", ", ".join(fits) or "none", ", ".join(places)]


def _print_obstacles(listed: list[ListedModel]) -> None:
    reasons = (why for model in listed for why in (model.problem, *(each.why for each in model.devices)))
    print(*(f"{why}\n" for why in dict.fromkeys(reasons) if why), sep="", end="")
    if listed and not any(model.devices for model in listed):
        print("No GPU is attached yet. Run `neargpu peers`, and then `neargpu attach PEER`.")


@models.callback(invoke_without_command=True)
def list_models(context: typer.Context, as_json: AsJson = False) -> None:
    """List your language models and your lenders' own, and the attached devices that each fits on."""
    if context.invoked_subcommand is not None:
        return
    listed = (control := node())(actions.GetModels())
    if as_json:
        output.print_json(listed)
    elif not listed:
        print("There is no model yet. Add one with `neargpu models add`.")
    else:
        loaded = control(actions.GetLoaded())
        output.print_table(["MODEL", "SIZE", "WHOSE", "FITS ON", "LOADED ON"], (_row(each, loaded) for each in listed))
        _print_obstacles(listed)


@models.command()
def add(
    source: Annotated[
        str, typer.Argument(help="A GGUF file, OWNER/REPOSITORY[:QUANTIZATION], or a model of Ollama's.")
    ],
    name: Annotated[str | None, typer.Option(help="What apps call it.")] = None,
    context: Annotated[str | None, typer.Option(metavar="TOKENS", help="Such as 32k. By default, what fits.")] = None,
    slots: Annotated[int, typer.Option(min=1, max=MAX_SLOTS, help="Requests that it answers at once.")] = 1,
    progress: Annotated[bool, typer.Option("--progress", help="Print a line of JSON at each step.")] = False,
) -> None:
    """Add a language model. Its files stay where they are, and are uploaded when it is first used."""
    from ..models import reading, sources

    def print_step(step: Adding) -> None:
        print(printable_json(msgspec.json.encode(step)), flush=True)

    if name is not None and not plain_text(typed(name)):
        raise BadInput("A name needs at least one visible character. Try --name mine.")
    tokens, control, tell = parse_context(context or ""), node(), print_step if progress else _Steps()
    found = sources.find(source, tell)
    model = reading.describe(found, plain_text(typed(name or found.name), 200), tell)
    if tokens and tokens > model.trained_context:
        raise BadInput(
            f"{model.name} was trained for a context of {model.trained_context:,} tokens. Give no more than that."
        )
    model.context, model.slots = tokens, slots
    control(actions.AddModel(model))
    if progress:
        print_step(Adding(found.remark or "", name=model.name))
        return
    hint = f" Next: `neargpu chat {quoted(model.name, 'MODEL')}`." if not model.embeds else " It makes embeddings."
    print(f"Added {model.name} ({format_size(model.size)}).{hint}", *filter(None, [found.remark]))
    _print_obstacles([each for each in control(actions.GetModels()) if each.name == model.name])


@models.command()
def remove(name: str) -> None:
    """Take a model off the list. No file is deleted."""
    model = node()(actions.RemoveModel(name))
    print(f"Removed {model.name}. Its file is still at {model.files[0].path}.")
    print("`neargpu cache` shows what lenders keep of it.")


@models.command()
def unload(name: Annotated[str | None, typer.Argument(metavar="[MODEL]")] = None) -> None:
    """Give a model's memory back to its lenders now, or that of all. This stops an upload too."""
    gone = node()(actions.UnloadModel(name))
    print("\n".join(f"Unloaded {each.name} from {each.peer}." for each in gone) or "It was not loaded.")


@commands.command()
def endpoint(
    off: Annotated[bool, typer.Option("--off", help="Turn it off. It keeps its address and key.")] = False,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Another port. It is remembered.")] = None,
    new_key: Annotated[bool, typer.Option("--new-key", help="Replace the key.")] = False,
    key: Annotated[bool | None, typer.Option("--key/--no-key", help="Without one, all users here may use it.")] = None,
    origin: Annotated[list[str] | None, typer.Option(metavar="ADDRESS", help="A web page to let in, or none.")] = None,
    as_json: AsJson = False,
) -> None:
    """Serve your models to apps on this machine, in OpenAI's, Anthropic's and Ollama's interfaces."""
    now = node()(actions.SetEndpoint(not off, port, new_key, key, origin))
    if as_json:
        output.print_json(now)
    elif now.on:
        output.print_table(["SETTING", "VALUE"], formatting.endpoint_rows(now).items())
    else:
        print("The endpoint is off.")


def _answer(control: Control, talk: Chat, model: str, prompt: str) -> None:
    """Print an answer, and until it begins how the model is getting on. On Windows Ctrl-C cannot break a read."""
    begun, steps = threading.Event(), _Steps()

    def listen() -> None:
        for said in talk.ask(model, prompt):
            begun.set()
            print(said.text, end="", flush=True, file=sys.stderr if said.thinking else sys.stdout)

    with ThreadPoolExecutor(1) as thread:
        listening = thread.submit(listen)
        try:
            while not wait([listening], _POLL_S).done:
                for each in () if begun.is_set() else control(actions.GetLoaded()):
                    if each.name == model and each.requests and each.state != "ready" and not begun.is_set():
                        steps(Adding(formatting.model_state(each), each.share))
            listening.result()
        finally:
            talk.stop()
            wait([listening])
            print(end="\n" * begun.is_set(), flush=True)


def _model_and_prompt(listed: list[ListedModel], words: list[str]) -> tuple[str, list[str]]:
    names = [each.name for each in listed if not each.embeds]
    if words and (found := find_model([each.name for each in listed], words[0])):
        return found, words[1:]
    if len(names) == 1 and (not words or " " in words[0]):
        return names[0], words
    if not names:
        raise BadInput("There is no model to chat with yet. Add one with `neargpu models add`.")
    what = f"There is no model {plain_text(words[0])!r}" if words and " " not in words[0] else "Name a model"
    raise BadInput(what, f"There are: {', '.join(names)}.")


@commands.command()
def chat(words: Annotated[list[str] | None, typer.Argument(metavar="[MODEL] [PROMPT]")] = None) -> None:
    """Chat with a model. With a prompt, or with input from a pipe, answer once."""
    control = node()
    model, words = _model_and_prompt(control(actions.GetModels()), words or [])
    talk, at_a_terminal = Chat(control), bool(sys.stdin and sys.stdin.isatty())

    if words or not at_a_terminal:
        piped = "" if at_a_terminal or not sys.stdin else sys.stdin.buffer.read().decode("utf-8-sig", "replace")
        if not (prompt := "\n\n".join(filter(None, [" ".join(words), piped.strip()]))):
            raise BadInput('There is nothing to ask. Write `neargpu chat MODEL "your question"`.')
        _answer(control, talk, model, prompt)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` its line editing)
    note(f"Chatting with {model}. Ctrl-C stops an answer, /new starts afresh, and /bye leaves.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (prompt := input("> ").strip()) not in ("/bye", "/exit", "/quit"):
            if prompt == "/new":
                talk.messages.clear()
            elif prompt:
                try:
                    _answer(control, talk, model, prompt)
                except KeyboardInterrupt:
                    pass
                except Error as error:
                    note(f"neargpu: {error}")
