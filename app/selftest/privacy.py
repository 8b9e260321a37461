"""Takes out of a text whatever names this machine, its user or its device."""

import getpass
import re
import socket
from collections.abc import Iterable

from ..text import plain_text

_LONGEST = 400  # characters
_FOLDERS = re.compile(r"""(?<![\w/.])(?:[A-Za-z]:|~)?[/\\](?:[^/\\"':\n]+[/\\])+""")
_IDENTIFIERS = re.compile(r"(?i)\b(?:(?:GPU|MIG)-)?[0-9a-f]{8}(?:-?[0-9a-f]{4,})+\b")


def anonymous(text: str, names: Iterable[str] = ()) -> str:
    text = _IDENTIFIERS.sub("ID", _FOLDERS.sub("…/", text))
    host = socket.gethostname()
    for name in filter(None, [host, host.partition(".")[0], getpass.getuser(), *names]):
        text = re.sub(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", "NAME", text)
    return plain_text(text, _LONGEST)
