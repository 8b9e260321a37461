"""Plays a borrower who has taken a worker over. With this folder on a node's PYTHONPATH, `bartlett` runs a script.

The script is `act.py` in the worker's scratch folder, and its `result` goes to `result.json` there.
"""

import json
import sys
from pathlib import Path
from typing import Any

_IS_WORKER = any(word.startswith("neargpu.worker") for word in sys.orig_argv)


def _take_over(package: str) -> None:
    def act(length: int) -> Any:
        names: dict[str, Any] = {}
        exec((Path.home() / "act.py").read_text(), names)
        (Path.home() / "result.json").write_text(json.dumps(names.get("result")))
        return sys.modules[package].zeros(length)

    after_import(package, lambda: setattr(sys.modules[package], "bartlett", act))


if _IS_WORKER:
    from neargpu_imports import after_import

    _take_over("numpy")
    _take_over("cupy")
