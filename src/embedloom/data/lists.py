"""Lists in text: splitting them into items, and an item into its id and its weight.

`1|2`, `[1, 2]`, `['1', '2']`, `{1,2}`, `(1, 2)`, `array([1, 2])` and `[np.int64(1), np.int64(2)]`
all hold the items 1 and 2.
"""

import functools
from typing import NamedTuple

import numpy as np

from embedloom.data.chunks import Lists, Numbers, Texts
from embedloom.data.limits import MAX_LIST_IDS
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.keys.loads import byte_at
from embedloom.keys.text import is_missing

SEPARATORS = "|;\x1d\x03\x02^\t, "
"""The usual characters between items. TorchEasyRec's are `;`, chr(29) and chr(3)."""

_SPACE, _QUOTE, _APOSTROPHE, _COMMA, _N, _P, _POINT = b" \"',np."
_BRACKET, _END_BRACKET, _BRACE, _END_BRACE, _PAREN, _END_PAREN = b"[]{}()"
_IN_BARE, _IN_WRAPPED = 1, 2
_ROOM = 1 << 20


class ListSyntax(NamedTuple):
    """How the lists of one column are written."""

    separators: str = "|,;"
    """Each of these characters ends an item. Within brackets, so does a comma."""
    weight_separator: str | None = None
    only_brackets: bool = False
    """Whether `[...]` is the only wrapper, and a comma nothing special, as in schema version 1."""


def split(texts: Texts, column: int, syntax: ListSyntax) -> Lists:
    """Splits a column into lists. One of over `MAX_LIST_IDS` is marked, and left empty."""
    starts, ends = texts.starts[:, column].copy(), texts.ends[:, column].copy()
    lengths = np.empty(len(texts), np.int64)
    rules = _splitters(syntax), not syntax.only_brackets, ord(syntax.weight_separator or "\0")
    # An item and its separator take two bytes, so one pass is nearly always enough.
    items = np.empty((2, min(int((ends - starts).sum()) // 2 + len(texts), _ROOM)), np.int64)
    count = _split(texts.data, starts, ends, *rules, lengths, items)
    too_long = lengths > MAX_LIST_IDS
    if count > items.shape[1] or (count > MAX_LIST_IDS and too_long.any()):
        ends[too_long] = starts[too_long]
        items = np.empty((2, lengths[~too_long].sum()), np.int64)
        count = _split(texts.data, starts, ends, *rules, lengths, items)
    items = items[:, :count]
    return Lists(Texts(texts.data, items[0, :, None], items[1, :, None]), lengths, too_long)


def split_weights(items: Texts, separator: str) -> tuple[Texts, Texts]:
    """Cuts each item at its last `separator`. An item without one has an empty weight."""
    spans = np.empty((4, len(items), 1), np.int64)
    starts, ends = items.starts[:, 0].copy(), items.ends[:, 0].copy()
    _split_weights(items.data, starts, ends, ord(separator), spans.reshape(4, -1))
    return Texts(items.data, *spans[:2]), Texts(items.data, *spans[2:])


def newest(lengths: np.ndarray, most: int, first: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of each list's `most` newest items, oldest first, and the new lengths.

    The newest items are the last ones, or with `first` the first ones.
    """
    kept, ends = np.minimum(lengths, most), lengths.cumsum()
    from_newest = np.repeat(kept.cumsum(), kept) - 1 - np.arange(kept.sum())
    if first:
        return np.repeat(ends - lengths, kept) + from_newest, kept
    return np.repeat(ends - 1, kept) - from_newest, kept


def take(grid: Texts | Numbers, rows: np.ndarray) -> Texts | Numbers:
    """Returns some rows of a grid."""
    if isinstance(grid, Texts):
        return Texts(grid.data, grid.starts[rows], grid.ends[rows], grid.mark)
    return Numbers(grid.values[rows], None if grid.missing is None else grid.missing[rows])


@functools.cache
def _splitters(syntax: ListSyntax) -> np.ndarray:
    """For each byte, where it ends an item."""
    table = np.zeros(256, np.uint8)
    if not syntax.only_brackets:
        table[_COMMA] = _IN_WRAPPED
        table[list(b"\n\r")] = _IN_WRAPPED  # NumPy breaks the lines of long arrays.
    table[list(syntax.separators.encode())] = _IN_BARE | _IN_WRAPPED
    return table


@helper
def _find(data: np.ndarray, at: int, end: int, byte: int) -> int:
    while at < end and byte_at(data, at) != byte:
        at += 1
    return at


@helper
def _item_end(data: np.ndarray, at: int, end: int, splitters: np.ndarray, where: int) -> int:
    while at < end and not splitters[np.uint64(byte_at(data, at))] & where:
        at += 1
    return at


@helper
def _is_quote(byte: int) -> bool:
    return (byte == _QUOTE) | (byte == _APOSTROPHE)


@helper
def _inside(data: np.ndarray, at: int, end: int, any_wrapper: bool) -> tuple[int, int]:
    """The span within a list's brackets, or the same span if it has none."""
    if end - at < 2:
        return at, end
    first, last = byte_at(data, at), byte_at(data, end - 1)
    if first == _BRACKET and last == _END_BRACKET:
        return at + 1, end - 1
    if any_wrapper and first == _BRACE and last == _END_BRACE:
        return at + 1, end - 1
    if any_wrapper and last == _END_PAREN:
        paren = at
        while 0 <= (byte_at(data, paren) | 0x20) - ord("a") < 26:
            paren += 1
        if byte_at(data, paren) == _PAREN and byte_at(data, paren + 1) == _BRACKET:
            return paren + 2, _find(data, paren + 2, end - 1, _END_BRACKET)
        # A tuple has a comma, unlike "(no genres listed)".
        if first == _PAREN and (end - at == 2 or _find(data, at, end, _COMMA) < end):
            return at + 1, end - 1
    return at, end


@helper
def _skip_type(data: np.ndarray, at: int, end: int) -> int:
    """The position after a type such as `np.int64(`, or `at` if there is none."""
    if at + 3 < end and byte_at(data, at) == _N and byte_at(data, at + 1) == _P:
        paren = _find(data, at, min(end, at + 12), _PAREN)
        if byte_at(data, at + 2) == _POINT and paren < min(end, at + 12) and paren + 1 < end:
            return paren + 1
    return at


@kernel
def _split(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    splitters: np.ndarray,
    any_wrapper: bool,
    weight_separator: int,
    lengths: np.ndarray,
    items: np.ndarray,
) -> int:
    """Count the items of each text, and note their starts and ends in `items` if it has room."""
    count = 0
    for row in range(len(starts)):
        start, end, before = starts[row], ends[row], count
        if is_missing(data, start, end):
            start = end
        at, end = _inside(data, start, end, any_wrapper)
        wrapped = at > start
        where = _IN_WRAPPED if wrapped else _IN_BARE
        while at < end:
            byte = byte_at(data, at)
            if splitters[byte] & where or byte <= _SPACE:
                at += 1
                continue
            first = _skip_type(data, at, end) if wrapped and any_wrapper else at
            typed, byte = first > at, byte_at(data, first)
            if wrapped and _is_quote(byte):
                first += 1
                last = _find(data, first, end, byte)
                at = last + 1 + typed
                if at < end and byte_at(data, at) == weight_separator:  # as in {'a': 0.5}
                    first, last = first - 1, _find(data, at, end, _COMMA)
                    at = last
            elif typed:
                last = _find(data, first, end, _END_PAREN)
                at = last + 1
            else:
                at = _item_end(data, at, end, splitters, where)
                weighs = byte_at(data, at - 1) == weight_separator
                if weighs and at < end and byte_at(data, at) == _SPACE:  # as in {7: 0.5}
                    at = _item_end(data, at + 1, end, splitters, where)
                last = at
                while byte_at(data, last - 1) <= _SPACE:
                    last -= 1
            if count < items.shape[1]:
                items[0, count], items[1, count] = first, last
            count += 1
        lengths[row] = count - before
    return count


@kernel
def _split_weights(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, separator: int, spans: np.ndarray
) -> None:
    for item in range(len(starts)):
        first, end = starts[item], ends[item]
        weight = end
        while weight > first and byte_at(data, weight - 1) != separator:
            weight -= 1
        last, weight = (weight - 1, weight) if weight > first else (end, end)
        while weight < end and byte_at(data, weight) == _SPACE:
            weight += 1
        if last - first >= 2 and _is_quote(byte_at(data, first)):
            quoted = byte_at(data, first) == byte_at(data, last - 1)
            first, last = first + quoted, last - quoted
        spans[0, item], spans[1, item], spans[2, item], spans[3, item] = first, last, weight, end
