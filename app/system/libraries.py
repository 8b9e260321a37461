"""The system's libraries that Qt needs on Linux, and that its wheels do not bring."""

import ctypes
import sys

_XCB = "cursor.0 icccm.4 image.0 keysyms.1 randr.0 render-util.0 render.0 shape.0 shm.0 sync.1 util.1 xfixes.0 xkb.1"

# With the package that has each on Debian and Ubuntu.
QT_LIBRARIES = {
    "libEGL.so.1": "libegl1",
    "libGL.so.1": "libgl1",
    "libX11-xcb.so.1": "libx11-xcb1",
    "libX11.so.6": "libx11-6",
    "libdbus-1.so.3": "libdbus-1-3",
    "libfontconfig.so.1": "libfontconfig1",
    "libglib-2.0.so.0": "libglib2.0-0",
    "libxkbcommon-x11.so.0": "libxkbcommon-x11-0",
    **{f"libxcb-{each.replace('.', '.so.')}": f"libxcb-{each.replace('.', '')}" for each in _XCB.split()},
}


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def lacking_for_qt() -> str | None:
    """Say which libraries are missing, and how to get them. Qt itself often blames the wrong one."""
    missing = [library for library in QT_LIBRARIES if sys.platform == "linux" and not _loads(library)]
    if not missing:
        return None
    packages = " ".join(QT_LIBRARIES[library] for library in missing)
    return f"The window needs {', '.join(missing)}. On Debian or Ubuntu, run `sudo apt install {packages}`."
