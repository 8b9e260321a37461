"""Makes text from people and peers safe to show and easy to compare."""

import unicodedata

MAX_NAME = 63  # characters

# These reorder the text around them, so a name could disguise the rest of its line.
_DIRECTION_MARKS = frozenset("\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")
_QUOTES = "\"'`<>\u2018\u2019\u201c\u201d"
_LIVE_IN_QUOTES = frozenset('"$`\\!%\u201c\u201d\u201e')  # in sh, cmd or PowerShell


def plain_text(text: str, limit: int = MAX_NAME) -> str:
    """Return one bounded line with no control characters."""
    kept = (
        " " if unicodedata.category(letter) in ("Cc", "Cs") else letter
        for letter in text[: limit * 4]
        if letter not in _DIRECTION_MARKS
    )
    return " ".join("".join(kept).split())[:limit].rstrip()


def plain_lines(text: str) -> str:
    """Keep line breaks and tabs, and drop whatever else a terminal would act on."""
    return "".join(
        letter
        for letter in text
        if letter in "\n\t" or not (unicodedata.category(letter) in ("Cc", "Cs") or letter in _DIRECTION_MARKS)
    )


def typed(text: str) -> str:
    """Undo what typing and pasting add: quotes, spaces, invisible marks and full-width forms."""
    visible = "".join(letter for letter in text if unicodedata.category(letter) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).split()).strip(_QUOTES + " ")


def folded(name: str) -> str:
    """Return the form in which two spellings of a name are equal."""
    return typed(name).casefold().replace("\u2019", "'")


def quoted(name: str, otherwise: str) -> str:
    """Write a name for a command that someone may paste. One that some shell would act on gives way to `otherwise`."""
    if name.startswith("-") or _LIVE_IN_QUOTES.intersection(name):
        return otherwise
    return name if all(letter.isalnum() or letter in "-_.:/" for letter in name) else f'"{name}"'


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
