"""The errors for things that the user can put right."""

from collections.abc import Iterable


class InputError(ValueError):
    """A bad file, setting or argument. The message names the cause and stands on its own.

    The command prints it without a traceback and exits with status 2.
    """


class Diverged(InputError):
    """A model's loss or scores are no longer finite."""


def printable(text: str) -> str:
    """Names come from files, and must not reach a terminal as control codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listed(names: Iterable[str], limit: int = 30) -> str:
    """Quote up to `limit` names for a message."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return (", ".join(quoted[:limit]) or "none") + rest
