"""Numbers as people and spreadsheets spell them. The kernels read the plain ones."""

import math
import re
from collections.abc import Iterable, Sequence

from embedloom.keys.text import MISSING_WORDS

_WORDS = {"true": 1.0, "yes": 1.0, "t": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "f": 0.0, "n": 0.0}
_BLANKS = {"", *(word.lower() for word in MISSING_WORDS)}
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}'\u2019\s][0-9]{{3}})+)(?:[{mark}][0-9]*)?"
        rf"|[{mark}][0-9]+)(?:e[-+]?[0-9]{{1,3}})?"
    )
    for mark, group in (".,", ",.")
}


def _read(text: str, mark: str) -> float | None:
    if not _NUMBER[mark].fullmatch(text):
        return None
    return float(re.sub(rf"[^-+0-9e{mark}]", "", text).replace(",", "."))


def readings(text: str, mark: str | None = None) -> set[float]:
    """The numbers that a text may mean: none, one, or two while the decimal mark is unknown.

    >>> readings("1.234,5"), sorted(readings("1,234")), readings("1,234", mark=".")
    ({1234.5}, [1.234, 1234.0], {1234.0})
    """
    text = text.strip().lower().replace("\u2212", "-")
    if text in _BLANKS:
        return {math.nan}
    if text in _WORDS:
        return {_WORDS[text]}
    if mark and (value := _read(text, mark)) is not None:
        return {value}
    return {value for either in ".," if (value := _read(text, either)) is not None}


def decimal_mark(columns: Iterable[Sequence[str]]) -> str | None:
    """The mark that columns of numbers give away, if they agree on one."""
    marks: set[str] = set()
    for column in columns:
        texts = {text.strip().lower() for text in column} - _BLANKS
        if any("," in text or "." in text for text in texts):
            fitting = [m for m in ".," if all(_NUMBER[m].fullmatch(text) for text in texts)]
            marks.update(fitting if len(fitting) == 1 else ())
    return "." if "." in marks else "," if marks else None
