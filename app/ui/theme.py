"""The window's colours and style sheet."""

from importlib.resources import files
from string import Template

COLOURS = {
    "page": "#11151b",
    "card": "#1b2028",
    "raised": "#252b36",
    "border": "#2d3440",
    "text": "#e8ecf2",
    "muted": "#98a2b3",
    "grey": "#7c8696",
    "blue": "#5aa2ff",
    "green": "#47c98a",
    "amber": "#f2b04c",
    "purple": "#b48cf2",
    "rose": "#ee7f8f",
    "teal": "#5ccfd6",
}


def resource(name: str) -> bytes:
    return files("neargpu.resources").joinpath(name).read_bytes()


def style_sheet() -> str:
    return Template(resource("window.qss").decode()).substitute(COLOURS)
