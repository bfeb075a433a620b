"""Parsing numbers from text.

Kernels read plain numbers. The rare spellings of people and spreadsheets, such as `1.234,5` or
`12%`, are left to Python.
"""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy import uint64

from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.keys.loads import byte_at, uint32_at, uint64_at
from embedloom.keys.text import MINUS, MISSING_WORDS, ZERO, is_missing

UNREADABLE = np.inf
"""The result for text that is not a number. It is unambiguous, since infinities are refused too."""

_PLUS, _E = b"+e"
_POWERS = 10.0 ** np.arange(309)
_ZEROS, _TEN_TO_HIGH_BIT, _HIGH_BITS = (uint64(b * 0x0101010101010101) for b in (ZERO, 118, 128))
_NAN_IF_EMPTY = np.array([np.nan, 0, 0, 0, 0, 0, 0, 0])
_LOWER_CASE = uint64(0x20202020)
_TRUE, _FALS = (uint64(int.from_bytes(word, "little")) for word in (b"true", b"fals"))

_WORDS = {"true": 1.0, "yes": 1.0, "t": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "f": 0.0, "n": 0.0}
_BLANKS = {"", *(word.lower() for word in MISSING_WORDS)}
_GROUPERS = "'\u2019 \u00a0\u2009\u202f"  # apostrophes and spaces between thousands
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}{_GROUPERS}][0-9]{{3}})+)"
        rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[-+]?[0-9]{{1,3}})?"
    )
    for mark, group in (".,", ",.")
}
# The minus sign, and the full-width forms of East Asian keyboards.
_TO_ASCII = {0x2212: ord("-")} | {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_CURRENCY = re.compile(r"^([-+]?)[$€£¥₹]\s*|\s*[$€£¥₹]$")


@helper
def _word(data: np.ndarray, start: int, end: int) -> float:
    if is_missing(data, start, end):
        return np.nan
    if 4 <= end - start <= 5 and byte_at(data, end - 1) | 0x20 == _E:
        letters = uint32_at(data, start) | _LOWER_CASE
        if letters == (_TRUE if end - start == 4 else _FALS):
            return 1.0 if end - start == 4 else 0.0
    return UNREADABLE


@helper
def _number(data: np.ndarray, start: int, end: int, mark: int) -> float:
    if start == end:
        return np.nan
    sign = byte_at(data, start)
    first = at = start + ((sign == MINUS) | (sign == _PLUS))
    digits, exponent, mark_at = 0, 0, -1
    while at < end:
        byte = byte_at(data, at)
        if 0 <= byte - ZERO <= 9:
            if digits < 10**17:
                digits = digits * 10 + byte - ZERO
            else:
                exponent += 1
        elif byte == mark and mark_at < 0:
            mark_at = at
        else:
            break
        at += 1
    if at - first == (mark_at >= 0):
        return _word(data, start, end)
    if mark_at >= 0:
        exponent -= at - mark_at - 1
    if at < end:
        if byte_at(data, at) | 0x20 != _E or at + 1 == end:
            return UNREADABLE
        power_sign, power = byte_at(data, at + 1), 0
        at += 1 + ((power_sign == MINUS) | (power_sign == _PLUS))
        if at == end:
            return UNREADABLE
        while at < end:
            digit = byte_at(data, at) - ZERO
            if not 0 <= digit <= 9 or power > 999:
                return UNREADABLE
            power = power * 10 + digit
            at += 1
        exponent += -power if power_sign == MINUS else power
    value = float(digits)
    if exponent < 0:
        value /= _POWERS[-exponent if exponent > -308 else 308]
    elif exponent > 0:
        value *= _POWERS[exponent if exponent < 308 else 308]
    return -value if sign == MINUS else value


@helper
def _short_count(data: np.ndarray, start: int, end: int) -> tuple[bool, float]:
    """Read up to seven digits, or none, with no branch on how many there are."""
    size = end - start
    if size > 7 or start + 8 > len(data):
        return False, 0.0
    digits = (uint64_at(data, start) ^ _ZEROS) << uint64(56 - 8 * size) << uint64(8)
    are_digits = not (digits | digits + _TEN_TO_HIGH_BIT) & _HIGH_BITS
    pairs = (digits * uint64(10) + (digits >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
    fours = (pairs * uint64(100) + (pairs >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
    value = (fours * uint64(10_000) + (fours >> uint64(32))) & uint64(0xFFFFFFFF)
    return are_digits, np.int64(value) + _NAN_IF_EMPTY[size]


@kernel
def text_numbers(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    sources: np.ndarray,
    mark: int,
    out: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Parses the columns `sources` into `out[:, targets]`. Missing is NaN; bad is `UNREADABLE`."""
    for row in range(len(starts)):
        for i in range(len(sources)):
            source = uint64(sources[i])
            start, end = starts[row, source], ends[row, source]
            is_count, value = _short_count(data, start, end)
            out[row, uint64(targets[i])] = value if is_count else _number(data, start, end, mark)


@kernel
def has_exponent(data: np.ndarray) -> bool:
    """Whether `E+` or `e+` occurs in the bytes."""
    found = False
    for at in range(1, len(data)):
        found |= (data[uint64(at)] == _PLUS) & (data[uint64(at - 1)] | 0x20 == _E)
    return found


@kernel
def gather_texts(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, out: np.ndarray) -> None:
    """Copy the texts to `out`, one after another."""
    size = 0
    for row in range(len(starts)):
        at = starts[row]
        while at < ends[row]:
            out[size] = byte_at(data, at)
            size += 1
            at += 1


def _read(text: str, mark: str) -> float | None:
    if not _NUMBER[mark].fullmatch(text):
        return None
    return float(re.sub(rf"[^-+0-9e{mark}]", "", text).replace(",", "."))


def possible_values(text: str, mark: str | None = None) -> set[float]:
    """Returns the numbers that a text may mean: none, one, or two if `mark` is not known.

    >>> possible_values("1.234,5"), sorted(possible_values("1,234")), possible_values("1,234", ".")
    ({1234.5}, [1.234, 1234.0], {1234.0})
    """
    text = text.strip().translate(_TO_ASCII).lower()
    if text in _BLANKS:
        return {math.nan}
    if text in _WORDS:
        return {_WORDS[text]}
    digits, divisor = _strip_format(text)
    if mark and (value := _read(digits, mark)) is not None:
        return {value / divisor}
    return {value / divisor for either in ".," if (value := _read(digits, either)) is not None}


def _strip_format(text: str) -> tuple[str, int]:
    """Removes currency, percent and accounting signs. Returns the digits and their divisor."""
    divisor = 1
    if negative := _NEGATIVE.fullmatch(text):
        text, divisor = negative[1] or negative[2], -1
    if text.endswith("%"):
        text, divisor = text[:-1].rstrip(), 100 * divisor
    return _CURRENCY.sub(r"\1", text), divisor


def decimal_mark(columns: Iterable[Sequence[str]]) -> str | None:
    """Returns the decimal mark, if some column is all numbers with one mark but not the other."""
    marks: set[str] = set()
    for column in columns:
        if len(fitting := _fitting_marks(column)) == 1:
            marks.update(fitting)
    return "." if "." in marks else "," if marks else None


def ambiguous_number(columns: Iterable[Sequence[str]]) -> str | None:
    """Returns a number such as 1.234 from a column that is valid with either decimal mark."""
    doubtful = (column for column in columns if len(_fitting_marks(column)) == 2)
    return next((text for column in doubtful for text in column if "." in text), None)


def _fitting_marks(column: Sequence[str]) -> list[str]:
    """The decimal marks with which all of a column is numbers, if it has a point or a comma."""
    if not re.search("[.,]", "".join(column)):
        return []
    texts = {_strip_format(text)[0] for text in {text.strip().lower() for text in column} - _BLANKS}
    return [mark for mark in ".," if all(_NUMBER[mark].fullmatch(text) for text in texts)]
