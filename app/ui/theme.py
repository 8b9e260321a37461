"""The light and dark colours, and which of them is in use."""

from importlib.resources import files
from pathlib import Path
from string import Template

from PySide6.QtCore import QObject, Qt
from PySide6.QtGui import QColor, QPalette
from PySide6.QtWidgets import QApplication

_NAMES = "page card raised border text muted grey blue green amber purple rose teal".split()
_VALUES = {
    "dark": "11151b 1b2028 252b36 2d3440 e8ecf2 98a2b3 7c8696 5aa2ff 47c98a f2b04c b48cf2 ee7f8f 5ccfd6",
    "light": "f3f5f8 ffffff f3f5f8 d9dee6 171c24 586274 8a94a5 1763d1 0f7a46 9a5b00 7a45cf c23a52 0d7a84",
}
SCHEMES = {
    scheme: {name: f"#{value}" for name, value in zip(_NAMES, values.split(), strict=True)}
    for scheme, values in _VALUES.items()
}
COLOURS = dict(SCHEMES["dark"])  # those in use

_ROLES = {
    "page": "Window HighlightedText",
    "card": "Base",
    "raised": "Button AlternateBase ToolTipBase",
    "text": "WindowText Text ButtonText ToolTipText",
    "muted": "PlaceholderText",
    "blue": "Highlight Link Accent",
}


def resource(name: str) -> bytes:
    return files("neargpu.resources").joinpath(name).read_bytes()


class Theme(QObject):
    """Follows the system, unless the user has chosen light or dark."""

    def __init__(self, parent: QObject, choice: str) -> None:
        super().__init__(parent)
        self.scheme = ""
        self._choice = choice
        hints = QApplication.styleHints()
        self._system = hints.colorScheme()
        hints.colorSchemeChanged.connect(self._on_system)
        self.choose(choice)

    def _on_system(self, scheme: Qt.ColorScheme) -> None:
        self._system = scheme
        self.choose(self._choice)

    def choose(self, choice: str) -> None:
        self._choice = choice
        scheme = choice if choice in SCHEMES else "dark" if self._system == Qt.ColorScheme.Dark else "light"
        application = QApplication.instance()
        if scheme == self.scheme or not isinstance(application, QApplication):
            return
        self.scheme = scheme
        COLOURS.update(SCHEMES[scheme])
        palette = QPalette(QColor(COLOURS["raised"]), QColor(COLOURS["page"]))
        for colour, roles in _ROLES.items():
            for role in roles.split():
                palette.setColor(QPalette.ColorRole[role], QColor(COLOURS[colour]))
        application.setPalette(palette)
        folder = Path(str(files("neargpu.resources"))).as_posix()
        application.setStyleSheet(Template(resource("window.qss").decode()).substitute(COLOURS, folder=folder))
