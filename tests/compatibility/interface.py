"""Lists what programs, scripts and peers rely on by name, and compares it with an earlier list."""

import inspect
from inspect import Parameter
from typing import get_args, get_type_hints

import typer

import neargpu
from neargpu import errors
from neargpu.cli.main import app
from neargpu.protocol.ops.operations import OPERATIONS
from neargpu.protocol.ops.torch_operations import OPERATORS

LAZY = ("DaskPlugin", "DiLoCo")  # not in __all__, since they need Dask and PyTorch
CONSTRUCTED = ("Pool", *LAZY)  # a program is given the instances of the other classes


def signature(function):
    """Write it as Python does, with no annotations, no self, and ... for each default."""
    plain = [
        Parameter(name, each.kind, default=each.empty if each.default is each.empty else ...)
        for name, each in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def members(name, owner, *undocumented):
    kind = owner if isinstance(owner, type) else type(owner)
    bases = [base for base in kind.__mro__ if base.__module__.startswith("neargpu")]
    names = {*(each for base in bases for each in vars(base)), *getattr(owner, "__dict__", ())}
    for member in sorted(each for each in names - {*undocumented} if not each.startswith("_")):
        value = getattr(kind, member, None)
        yield f"{name}.{member}", signature(value) if inspect.isfunction(value) else ""


def exported(names):
    found = {}
    for name in names:
        value = getattr(neargpu, name)
        found[name] = signature(value) if inspect.isfunction(value) or name in CONSTRUCTED else ""
        if isinstance(value, type):
            found |= members(name, value)
    return found


def python_names(gpu):
    found = exported(neargpu.__all__) | dict([*members("Gpu", gpu), *members("exact array", neargpu.exact.asarray(1))])
    found |= members("PoolReport.devices[]", get_args(get_type_hints(neargpu.PoolReport)["devices"])[0], "of")
    return found | {f"exact.{name}": signature(getattr(neargpu.exact, name)) for name in dir(neargpu.exact)}


def takes_the_calls_of(now, before):
    now, before = (inspect.signature(eval(f"lambda {text[1:-1]}: None")) for text in (now, before))
    places = list(now.parameters.values())
    for at, old in enumerate(before.parameters.values()):
        if old.kind is Parameter.VAR_KEYWORD:
            kept = places[-1:] and places[-1].kind is old.kind
        elif old.kind is Parameter.KEYWORD_ONLY:
            kept = old.name in now.parameters
        elif old.kind is Parameter.POSITIONAL_ONLY:
            kept = at < len(places) and places[at].kind <= Parameter.POSITIONAL_OR_KEYWORD
        else:
            named = old.kind is Parameter.POSITIONAL_OR_KEYWORD
            kept = at < len(places) and places[at].kind is old.kind and (places[at].name == old.name or not named)
        if not kept:
            return False
    required = [each for each in before.parameters.values() if each.default is each.empty]
    try:
        now.bind(
            *[None for each in required if each.kind <= Parameter.POSITIONAL_OR_KEYWORD],
            **{each.name: None for each in required if each.kind is Parameter.KEYWORD_ONLY},
        )
    except TypeError:
        return False
    return True


def broken(now, promised):
    """Return the names that are gone or take other arguments, with what they were and are."""
    return {
        name: (before, now.get(name))
        for name, before in promised.items()
        if name not in now or (before and not (now[name] and takes_the_calls_of(now[name], before)))
    }


def commands(command=None, name="neargpu"):
    """An argument goes by its place. A flag that takes a value ends in =, and what is required in !."""
    command = command or typer.main.get_command(app)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    words = [f"#{at}{'!' * each.required}" for at, each in enumerate(arguments, 1)]
    words += [f"#{at}..." for at, each in enumerate(arguments, 1) if each.nargs < 0]
    for option in (each for each in command.params if each not in arguments):
        words += [flag + "=" * (not option.is_flag) + "!" * option.required for flag in option.opts]
        words += option.secondary_opts
    found = {name: " ".join(words)}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def word_lists(gpu):
    kinds = {name: kind for name, kind in vars(errors).items() if inspect.isclass(kind)}
    lists = {
        "__all__": neargpu.__all__,
        "gpu.xp": [name for name in dir(gpu.xp) if not name.startswith("_")],
        "array": [name for name in dir(gpu.xp.ndarray) if not name.startswith("_")],
        "array operations": OPERATIONS,
        "torch operators": OPERATORS,
        "errors": [
            f"{name}<{base.__name__}"
            for name, kind in kinds.items()
            if issubclass(kind, neargpu.Error)
            for base in kind.__mro__[1:-3]
        ],
    }
    return {title: " ".join(sorted(words)) for title, words in lists.items()}


def interface(gpu):
    return {"python": python_names(gpu), "lazy": exported(LAZY), "commands": commands(), "words": word_lists(gpu)}
