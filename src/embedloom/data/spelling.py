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
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_CURRENCY = re.compile(r"^([-+]?)[$€£¥₹]\s*|\s*[$€£¥₹]$")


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
    digits, divisor = _undress(text)
    if mark and (value := _read(digits, mark)) is not None:
        return {value / divisor}
    return {value / divisor for either in ".," if (value := _read(digits, either)) is not None}


def _undress(text: str) -> tuple[str, int]:
    """A number without what a cell's format put around it, and what to divide it by."""
    divisor = 1
    if negative := _NEGATIVE.fullmatch(text):
        text, divisor = negative[1] or negative[2], -1
    if text.endswith("%"):
        text, divisor = text[:-1].rstrip(), 100 * divisor
    return _CURRENCY.sub(r"\1", text), divisor


def decimal_mark(columns: Iterable[Sequence[str]]) -> str | None:
    """The mark that columns of numbers give away, if they agree on one."""
    marks: set[str] = set()
    for column in columns:
        if len(fitting := _fitting_marks(column)) == 1:
            marks.update(fitting)
    return "." if "." in marks else "," if marks else None


def maybe_grouped(columns: Iterable[Sequence[str]]) -> str | None:
    """A number such as 1.234, from a column that makes sense with either decimal mark."""
    doubtful = (column for column in columns if len(_fitting_marks(column)) == 2)
    return next((text for column in doubtful for text in column if "." in text), None)


def _fitting_marks(column: Sequence[str]) -> list[str]:
    """The decimal marks with which all of a column is numbers, if it has a point or a comma."""
    if not re.search("[.,]", "".join(column)):
        return []
    texts = {_undress(text)[0] for text in {text.strip().lower() for text in column} - _BLANKS}
    return [mark for mark in ".," if all(_NUMBER[mark].fullmatch(text) for text in texts)]
