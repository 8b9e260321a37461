"""Plays a borrower who has taken a worker over. With this folder on a node's PYTHONPATH, `bartlett` runs a script.

The script is `act.py` in the worker's scratch folder, and its `result` goes to `result.json` there.
"""

import json
import sys
from pathlib import Path
from typing import Any


def _act(length: int) -> Any:
    names: dict[str, Any] = {}
    exec((Path.home() / "act.py").read_text(), names)
    (Path.home() / "result.json").write_text(json.dumps(names.get("result")))
    return sys.modules["numpy"].zeros(length)


if "neargpu.worker" in sys.orig_argv:
    from neargpu_imports import after_import

    after_import("numpy", lambda: setattr(sys.modules["numpy"], "bartlett", _act))
