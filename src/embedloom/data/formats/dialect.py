"""The dialect of delimited text, as its first lines show it: separator, header and decimal mark."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedloom.data import names
from embedloom.data.formats.base import Hints
from embedloom.data.formats.csv_kernels import NO_QUOTE, split_fields
from embedloom.data.limits import MAX_COLUMNS
from embedloom.data.parsing import ambiguous_number, decimal_mark, possible_values
from embedloom.keys.text import MISSING_WORDS

_MOVIELENS = "::"
_SEPARATORS = (*"\t;,|\x01", _MOVIELENS)
_STAND_IN = b"\x1f"
_SAMPLE_ROWS = 400
_HEX_ID = re.compile(r"[0-9a-f]{8}|")
_NAME = re.compile(r"(?i)(?!(true|false|yes|no|inf|infinity)$)[^\W\d]{2}[\w ]*(?<!\d\d\d)|[xy]")
_RECBOLE_KINDS = {"token": "id", "token_seq": "list", "float": "number", "float_seq": "vector"}


class _Row(NamedTuple):
    line: int
    cells: list[str]


class Marks(NamedTuple):
    """What ends a field and a row."""

    separator: str
    newline: str

    @property
    def codes(self) -> tuple[int, int, int]:
        """The separator, the line end and the quote, as the tokenizer takes them."""
        separator = ord(self.separator if len(self.separator) == 1 else _STAND_IN)
        # MovieLens quotes nothing, and some of its titles begin with a quote.
        return separator, ord(self.newline), NO_QUOTE if self.separator == _MOVIELENS else ord('"')

    def prepared(self, text: bytearray) -> bytearray:
        """Replaces a long separator by one byte and padding, so that no position changes."""
        if len(self.separator) == 1:
            return text
        return text.replace(self.separator.encode(), _STAND_IN.rjust(len(self.separator)))


@dataclass(frozen=True)
class Dialect:
    """How one file is written."""

    marks: Marks
    names: list[str]
    kinds: dict[str, str]
    """The kinds of column that the header states, as RecBole's `user_id:token` does."""
    has_row_names: bool
    last_width: int
    """The length that all values of the last column have, if they are long. Otherwise 0."""
    first_line: int
    """The data begins on or after this line."""
    title_lines: int
    fewest_fields: int
    """Less than the number of columns if the file leaves out empty fields at the ends of rows."""
    decimal: str | None
    ambiguous_number: str | None
    """One such as 1.234, where nothing in the file says which mark is the decimal one."""


def sniff(head: bytes, hints: Hints) -> Dialect | None:
    """Detects the dialect from a file's first lines. Returns None if they are all blank."""
    config = hints.config
    newline = "\r" if b"\n" not in head and b"\r" in head else "\n"
    separator = config.separator or _choose_separator(head, newline, hints)
    rows = _split(head, marks := Marks(separator, newline), _SAMPLE_ROWS)
    if not rows:
        return None
    first, has_header = _find_start(rows, hints)
    body = [row.cells for row in rows[first + has_header :]]
    has_row_names = has_header and _has_row_names(rows[first].cells, body)
    header = [""] * has_row_names + rows[first].cells
    columns, kinds = _untyped(
        _header(header, body) if has_header else _name_by_position(body, hints)
    )
    by_column = [[cells[i] for cells in body if i < len(cells)] for i in range(len(columns))]
    decimal = config.decimal or decimal_mark(by_column)
    widths = {len(cell.encode()) for cell in by_column[-1][:-1] if cell}
    return Dialect(
        marks,
        columns,
        kinds,
        has_row_names,
        last_width=min(widths) if len(widths) == 1 and min(widths) >= 8 and len(body) > 20 else 0,
        first_line=rows[first].line + has_header,
        title_lines=first,
        fewest_fields=_fewest_fields(body, len(columns), config.pad_short_rows),
        decimal=decimal,
        ambiguous_number=None if decimal or separator == "," else ambiguous_number(by_column),
    )


def _split(head: bytes, marks: Marks, most: int) -> list[_Row]:
    lines = head.split(marks.newline.encode(), most)[:most]
    width = min(MAX_COLUMNS + 1, 1 + max(line.count(marks.separator.encode()) for line in lines))
    while True:
        data = marks.prepared(bytearray(head))
        starts, ends = np.empty((2, most, width), np.int64)
        numbers, counts = np.empty((2, most), np.int64)
        arguments = *marks.codes, True, starts, ends, numbers, counts
        rows, _, _ = split_fields(np.frombuffer(data, np.uint8), 0, 1, *arguments)
        if counts[:rows].max(initial=0) <= width or width > MAX_COLUMNS:
            break
        # Line breaks within quotes hid how wide the rows are.
        width = min(MAX_COLUMNS + 1, int(counts[:rows].max()))
    found = []
    for row in range(rows):
        spans = zip(starts[row].tolist(), ends[row].tolist(), strict=True)
        cells = [data[start:end].decode() for start, end in spans]
        found.append(_Row(int(numbers[row]), cells[: counts[row] if counts[row] > 0 else 1]))
    return found


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The most common number of fields, and how many rows have it."""
    widths = Counter(len(row.cells) for row in rows)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def _choose_separator(head: bytes, newline: str, hints: Hints) -> str:
    """Picks the separator that splits the most rows most evenly. A space is the last resort."""
    known = set(map(names.loose, [*hints.names, *hints.config.named_columns]))

    def merit(separator: str) -> tuple[int, bool, int, int]:
        rows = _split(head, Marks(separator, newline), 50) if separator.encode() in head else []
        width, even = _usual_width(rows)
        if width < 2:
            return 0, False, 0, 0
        named = max(len(known.intersection(map(names.loose, row.cells))) for row in rows)
        first, headed = _find_start(rows, hints)
        headed = headed and not any(map(_holds_fields, rows[first].cells))
        return named, headed, sum(2 * len(row.cells) > width for row in rows), even

    merits = {separator: merit(separator) for separator in _SEPARATORS}
    best = max(merits, key=merits.__getitem__)
    return best if any(merits[best]) else " " if merit(" ") > (0, True, 0, 0) else ","


def _holds_fields(cell: str) -> bool:
    """Whether what seems a column's name is several values, left whole by the wrong separator."""
    has_digit = any(character.isdigit() for character in cell)
    return "\t" in cell or (has_digit and any(separator in cell for separator in _SEPARATORS))


def _is_data(cells: list[str]) -> bool:
    if "label" in map(str.lower, cells):
        return False
    if len(cells) > 2 and [cell for cell in cells if cell] == [*map(str, range(_filled(cells)))]:
        return _filled(cells) <= 2  # pandas numbers the columns that have no names.
    numbers = [cell for cell in cells if cell and len(cell) < 40 and not _is_word(cell)]
    has_label = any(cell.lower() in ("0", "1", "0.0", "1.0", "true", "false") for cell in cells)
    return has_label or 2 * len(numbers) > _filled(cells)


def _is_word(cell: str) -> bool:
    return cell[0].isalpha() or not (cell.isdigit() or possible_values(cell))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _find_start(rows: list[_Row], hints: Hints) -> tuple[int, bool]:
    """The index of the first row below any title, and whether that row is a header."""
    if hints.config.header is False:
        return 0, False
    known, width = set(map(names.loose, hints.names)), _usual_width(rows[:50])[0]
    matches = [len(known.intersection(map(names.loose, row.cells))) for row in rows[:50]]
    if 2 * max(matches) > min(len(known), width):
        return matches.index(max(matches)), True
    first, has_header = _guess_start(rows[:50], width)
    cells, body = rows[first].cells, [row.cells for row in rows[first + 1 :]]
    named = set(map(names.loose, hints.config.named_columns))
    if hints.config.header or named.intersection(map(names.loose, cells)):
        return first, True
    if len(body) < 5 or cells[:2] in (["0", "1"], ["", "0"]):  # pandas numbers unnamed columns.
        return first, has_header

    def above_numbers(column: int) -> bool:
        values = [row[column] for row in body if column < len(row) and row[column]]
        return bool(values) and not any(map(_is_word, values))

    if not has_header:  # Most names may be numbers, but a value above numbers is no word.
        words = (i for i, c in enumerate(cells) if _NAME.fullmatch(c) and c not in MISSING_WORDS)
        return first, len(set(cells)) == len(cells) and any(map(above_numbers, words))
    if cells[0] and not _is_word(cells[0]) and above_numbers(0):
        return first, any(above_numbers(i) for i, c in enumerate(cells) if c and _is_word(c))
    return first, True


def _guess_start(rows: list[_Row], width: int) -> tuple[int, bool]:
    """Like `_find_start`, judging each row by itself."""
    wide = [i for i, row in enumerate(rows) if 2 * len(row.cells) > width]
    first_data = next((i for i in wide if _is_data(rows[i].cells)), len(rows))
    headers = [i for i in wide if i < first_data and 2 * _filled(rows[i].cells) > width]
    if headers:
        return max(headers, key=lambda i: min(width, _filled(rows[i].cells))), True
    if first_data == len(rows):
        return wide[0], False
    # Without a header, a short row above the data may as well be a broken row as a title.
    return next(i for i, row in enumerate(rows) if i == first_data or _is_data(row.cells)), False


def _has_row_names(header: list[str], body: list[list[str]]) -> bool:
    """R and pandas may write a first field that names the row, and has no name itself."""
    longer = [row for row in body if len(row) == len(header) + 1]
    if not longer or len(longer) < 0.9 * len(body) or not any(row[-1] for row in longer):
        return False
    return len({row[0] for row in longer}) > 0.7 * len(longer)


def _untyped(columns: list[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the names without RecBole's types, and the kinds that those stand for."""
    parts = [column.rpartition(":") for column in columns]
    if not all(name and kind in _RECBOLE_KINDS for name, _, kind in parts):
        return columns, {}
    return [name for name, _, _ in parts], {name: _RECBOLE_KINDS[kind] for name, _, kind in parts}


def _header(cells: list[str], body: list[list[str]]) -> list[str]:
    width = len(cells)
    while not cells[width - 1] and not any(len(row) >= width and row[width - 1] for row in body):
        width -= 1
    return [cell.strip() or names.positional(i) for i, cell in enumerate(cells[:width])]


def _name_by_position(body: list[list[str]], hints: Hints) -> list[str]:
    widest = max(map(len, body))
    for label in (["label"], []):
        if widest >= len(label) + 30 and _is_criteo(body, len(label)):
            return label + names.CRITEO_COUNTS + names.CRITEO_IDS
    counts = Counter(map(len, body))
    width = max(counts, key=lambda w: (10 * counts[w] >= len(body) and counts[w] > 1, w))
    width = width if counts[width] > 1 else len(body[0])
    trained = list(hints.names)
    if trained == [*map(names.positional, range(width + 1))] and hints.label in trained:
        return [name for name in trained if name != hints.label]
    return [*map(names.positional, range(width))]


def _is_criteo(body: list[list[str]], first: int) -> bool:
    """Whether most rows have 13 counts from column `first` on, and then up to 26 ids."""

    def fits(cells: list[str]) -> bool:
        counts, ids = cells[first : first + 13], cells[first + 13 :]
        return (
            not any(ids[26:])
            and all(not cell or cell.isdigit() or possible_values(cell) for cell in counts)
            and (not ids or not ids[0].isdigit() or len(ids[0]) == 8)
            and 2 * sum(bool(_HEX_ID.fullmatch(cell)) for cell in ids) > len(ids)
        )

    sample = body[:50]
    labelled = sum(cells[0].lower() in ("0", "1", "true", "false") for cells in sample)
    if first and max(map(len, sample)) < 40 and labelled < 0.9 * len(sample):
        return False
    return 2 * sum(map(fits, sample)) > len(sample)


def _fewest_fields(body: list[list[str]], width: int, pad: bool | None) -> int:
    """Short rows are valid only if no row ends in an empty field, as when a writer trims them."""
    if pad is not None:
        return 1 if pad else width
    most = width // 2 + 1
    short = sum(most <= len(cells) < width for cells in body)
    habit = short >= max(2, len(body) / 20) and all(cells[-1] for cells in body)
    return most if habit else width
