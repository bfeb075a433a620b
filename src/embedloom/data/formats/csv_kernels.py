"""The CSV tokenizer, which splits delimited text into rows and fields.

PyArrow's parser cannot pad short rows or give a row's line, and copies every field. This one
notes only where each field is, and the next kernel goes from there straight to keys.
"""

import numpy as np

from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.keys.loads import (
    VECTOR_BYTES,
    WIDE_BYTES,
    byte_at,
    matches_at,
    trailing_zeros,
    wide_matches_at,
)

OPEN_QUOTE = -1
STRAY_QUOTE = -2
NO_QUOTE = 0xFF
"""As the quote, it turns quoting off: UTF-8 never has this byte."""

_QUOTE, _SPACE, _NEWLINE, _RETURN = b'" \n\r'
_LOW_63 = 2**63 - 1


@helper
def _find(data: np.ndarray, at: int, one: int, other: int) -> int:
    """The position of the next of two bytes, or the end."""
    while at + VECTOR_BYTES <= len(data):
        found = matches_at(data, at, one) | matches_at(data, at, other)
        if found:
            return at + trailing_zeros(found)
        at += VECTOR_BYTES
    while at < len(data) and byte_at(data, at) != one and byte_at(data, at) != other:
        at += 1
    return at


@helper
def _closing_quote(data: np.ndarray, at: int, newline: int, quote: int) -> tuple[int, int, bool]:
    """Its position or the end, the line breaks on the way, and whether a quote was doubled."""
    breaks, doubled = 0, False
    while True:
        at = _find(data, at, quote, newline)
        if at < len(data) and byte_at(data, at) == newline:
            breaks += 1
        elif at + 1 < len(data) and byte_at(data, at + 1) == quote:
            doubled = True
            at += 1
        else:
            return at, breaks, doubled
        at += 1


@helper
def _is_padding(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _RETURN)


@helper
def _unescape(data: np.ndarray, start: int, end: int) -> int:
    """Turn each doubled quote into one, in place, and give the new end."""
    to = start
    while start < end:
        byte = byte_at(data, start)
        data[to] = byte
        to += 1
        start += 2 if byte == _QUOTE else 1
    return to


@helper
def _plain_row(
    data: np.ndarray,
    at: int,
    separator: int,
    newline: int,
    quote: int,
    starts: np.ndarray,
    ends: np.ndarray,
) -> int:
    """Split a full row that has no quotes or spaces, and give the position after it, or else -1.

    One mask holds the separators of 64 bytes, so no field waits for the search before it.
    """
    row_start = start = at
    field, last = 0, len(starts) - 1
    while at + WIDE_BYTES <= len(data):
        breaks = wide_matches_at(data, at, newline)
        within = (breaks & -breaks) - 1
        odd = wide_matches_at(data, at, quote) | wide_matches_at(data, at, _SPACE)
        returns = wide_matches_at(data, at, _RETURN) & ~(breaks >> 1 & _LOW_63)
        if (odd | returns) & within:
            return -1
        separators = wide_matches_at(data, at, separator) & within
        while separators:
            if field == last:
                return -1
            end = at + trailing_zeros(separators)
            starts[np.uint64(field)], ends[np.uint64(field)] = start, end
            field, start = field + 1, end + 1
            separators &= separators - 1
        if breaks:
            stop = at + trailing_zeros(breaks)
            end = stop - (stop > start and byte_at(data, stop - 1) == _RETURN)
            starts[last], ends[last] = start, end
            return stop + 1 if field == last and end - row_start > last else -1
        at += WIDE_BYTES
    return -1


@kernel
def split_fields(
    data: np.ndarray,
    at: int,
    line: int,
    separator: int,
    newline: int,
    quote: int,
    ended: bool,
    starts: np.ndarray,
    ends: np.ndarray,
    lines: np.ndarray,
    counts: np.ndarray,
) -> tuple[int, int, int]:
    """Split whole rows from position `at`, which is on `line`, until the outputs are full.

    Fields lose their quotes and the spaces around them, and blank rows are skipped. `counts`
    gets each row's number of fields (without surplus empty ones), or a fault. Returns the number
    of rows, and the position and line to go on from.
    """
    size, width, rows = len(data), starts.shape[1], 0
    while at < size and rows < len(lines):
        after = _plain_row(data, at, separator, newline, quote, starts[rows], ends[rows])
        if after >= 0:
            lines[rows], counts[rows] = line, width
            rows, at, line = rows + 1, after, line + 1
            continue
        row_start, breaks, fields, count, filled, fault, escaped = at, 0, 0, 0, 0, 0, False
        while True:
            stop = _find(data, at, separator, newline)
            start, end = at, stop
            if start < end and byte_at(data, start) <= _QUOTE:
                while start < end and byte_at(data, start) == _SPACE:
                    start += 1
                if start < end and byte_at(data, start) == quote:
                    start += 1
                    end, inner_breaks, doubled = _closing_quote(data, start, newline, quote)
                    breaks += inner_breaks
                    escaped |= doubled
                    if end == size:
                        fault = OPEN_QUOTE
                    stop = _find(data, end, separator, newline)
                    at = end + 1
                    while at < stop:
                        if byte_at(data, at) > _SPACE:
                            fault = STRAY_QUOTE
                        at += 1
            if end == stop:
                while start < end and _is_padding(byte_at(data, end - 1)):
                    end -= 1
            if fields < width:
                starts[rows, np.uint64(fields)], ends[rows, np.uint64(fields)] = start, end
                count = fields + 1
            elif start < end:
                count = fields + 1
            filled |= end - start
            fields += 1
            at = stop + 1
            if stop == size or byte_at(data, stop) == newline:
                break
        if at > size and not ended:
            return rows, row_start, line
        if filled or fault:
            column = 0 if escaped else fields
            while column < width:
                start = starts[rows, column]
                if column >= fields:
                    starts[rows, column] = ends[rows, column] = 0
                elif start > row_start and byte_at(data, start - 1) == quote:
                    ends[rows, column] = _unescape(data, start, ends[rows, column])
                column += 1
            lines[rows], counts[rows] = line, fault if fault else count
            rows += 1
        line += breaks + 1
    return rows, at if at < size else size, line


@kernel
def find_rows(
    data: np.ndarray,
    at: int,
    line: int,
    separator: int,
    newline: int,
    quote: int,
    ended: bool,
    offsets: np.ndarray,
    lines: np.ndarray,
    one_start: np.ndarray,
    one_end: np.ndarray,
) -> tuple[int, int, int]:
    """Note the position and line of each row that `split_fields` would give, and return as it does.

    A line that begins with a value and has no quote is a row, so only the others are split.
    `one_start` and `one_end` are [1, 1], to split them into.
    """
    size, rows = len(data), 0
    while at < size and rows < len(lines):
        stop, first = at, byte_at(data, at)
        while stop + WIDE_BYTES <= size:
            if wide_matches_at(data, stop, newline) | wide_matches_at(data, stop, quote):
                break
            stop += WIDE_BYTES
        stop = _find(data, stop, newline, quote)
        if stop < size and byte_at(data, stop) == newline and _SPACE < first != separator:
            offsets[rows], lines[rows] = at, line
            rows, at, line = rows + 1, stop + 1, line + 1
            continue
        own_line, count = lines[rows : rows + 1], offsets[rows : rows + 1]
        found, after, next_line = split_fields(
            data, at, line, separator, newline, quote, ended, one_start, one_end, own_line, count
        )
        if not found:
            return rows, after, next_line
        while line < lines[rows]:  # Blank rows came first.
            at, line = _find(data, at, newline, newline) + 1, line + 1
        offsets[rows] = at
        rows, at, line = rows + 1, after, next_line
    return rows, at, line
