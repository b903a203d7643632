"""The errors that the command line prints as one line, without a traceback."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_HOW_TO_LABEL = "; to start labelling, use nbl label, or nbl suggest for a table to fill in"


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the fix."""


class NoLabels(InputError):
    """A dataset has no labels yet. The message says how to get some."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause + _HOW_TO_LABEL)


class RunError(OSError):
    """The machines failed a study, not its input. The same command carries on."""


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest valid ones."""
    names, name = list(valid), name[:200]
    nearest = get_close_matches(name, names, n=3, cutoff=0.5)
    hint = f"did you mean {' or '.join(nearest)}?" if nearest else f"choose from {some(names, 20)}"
    return InputError(f"unknown {kind} {name!r}; {hint}")


def some(items: Sequence[object], most: int = 5) -> str:
    """The first few items, and how many follow."""
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def first_line(error: BaseException) -> str:
    """Give the start of an error's message, as a clause without a full stop."""
    return str(error).strip().partition("\n")[0].removesuffix(".") or type(error).__name__


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, or that would reorder the line."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda found: ascii(found[0])[1:-1], text)


def without_secrets(text: str) -> str:
    """Drops the user, password and query from every URI."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://\S*@", "://", text))
