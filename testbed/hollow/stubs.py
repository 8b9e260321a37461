"""Writes the thousands of NVIDIA's functions that need only succeed, from their prototypes."""

import re
from collections.abc import Iterable
from pathlib import Path

_WORKSPACE_BYTES = 256

_GIVES_A_SIZE = re.compile("Size|Workspace|MakePlan|Estimate")
_LAUNCHES_NOTHING = re.compile(f"^(__|cuda|cu[A-Z]|nv)|Create|Destroy|Set|Get|Finalize|Restore|{_GIVES_A_SIZE.pattern}")


def read_prototypes(headers: Iterable[Path]) -> dict[str, list[str]]:
    """Return each function's parameters, as the headers declare them."""
    source = "\n".join(header.read_text("latin-1") for header in headers)
    code = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", " ", source)
    declared = re.findall(r"\b((?:cu|nvrtc)\w+)\s*\(([^()]*)\)\s*;", code)
    return {name: [each.strip() for each in parameters.split(",")] for name, parameters in declared}


def stub(name: str, parameters: list[str]) -> str:
    """Return C that counts a launch, makes a handle or asks for a small workspace, as the function's name suggests."""
    statements = [] if _LAUNCHES_NOTHING.search(name) else [f'context_launch("{name}");']
    handles = [at for at, parameter in enumerate(parameters) if re.search(r"_t\s*\*", parameter)]
    if "Create" in name and handles:
        statements.append(f"*(void **)a{handles[0]} = context_handle();")
    for at, parameter in enumerate(parameters if _GIVES_A_SIZE.search(name) else ()):
        if kind := re.match(r"size_t(?=\s*\*)|int(?=\s*\*\s*[lL]work)", parameter):
            statements.append(f"if (a{at}) *({kind[0]} *)a{at} = {_WORKSPACE_BYTES};")
    signature = ", ".join(f"void *a{at}" for at in range(len(parameters)))
    return f"int {name}({signature}) {{ {' '.join(statements)} return 0; }}"
