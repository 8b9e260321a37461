"""The private names of CuPy's that the engine uses."""

import contextlib
import os
from importlib import import_module
from pathlib import Path
from typing import Any


def give_nvrtc_ascii_paths() -> None:
    """On Windows NVRTC cannot open a path with a letter outside ASCII, which a user's folder may have.

    It does open one that is relative to such a folder.
    """
    nvrtc = import_module("cupy.cuda.compiler").nvrtc
    create, compile_program = nvrtc.createProgram, nvrtc.compileProgram

    def create_by_name(source: str, path: str, *headers: Any) -> Any:
        return create(source, path if path.isascii() else Path(path).name, *headers)

    def compile_from_within(program: Any, options: tuple[str, ...]) -> Any:
        folders = {each: Path(each[2:]) for each in options if each.startswith("-I") and not each.isascii()}
        if not folders:
            return compile_program(program, options)
        first = next(iter(folders.values()))
        start = next(each for each in (first, *first.parents) if not each.name.isascii())
        relative = {each: f"-I{os.path.relpath(folder, start)}" for each, folder in folders.items()}
        with contextlib.chdir(start):
            return compile_program(program, tuple(relative.get(each, each) for each in options))

    nvrtc.createProgram, nvrtc.compileProgram = create_by_name, compile_from_within
