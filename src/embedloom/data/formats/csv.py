"""CSV, TSV and Criteo's text: the reader, and the detection of a file's dialect."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedloom.data import names
from embedloom.data.chunks import Chunk, Texts
from embedloom.data.formats.base import Decode, Hints
from embedloom.data.formats.csv_kernels import OPEN_QUOTE, STRAY_QUOTE, find_rows, split_fields
from embedloom.data.formats.streams import Starts, TextReader
from embedloom.data.limits import MAX_COLUMNS, chunk_rows
from embedloom.data.parsing import ambiguous_number, decimal_mark, possible_values
from embedloom.errors import InputError
from embedloom.keys.loads import as_bytes

_SEPARATORS = "\t;,|\x01"
_SAMPLE_ROWS = 400
_SCANNED_ROWS = 65_536
_HEX_ID = re.compile(r"[0-9a-f]{8}|")


class CsvReader(TextReader):
    """Reads delimited text, in the dialect that its first lines show."""

    def _inspect(self) -> list[str]:
        head = self._head()
        self._text(head, 1)
        dialect = _sniff(head, self.hints)
        if dialect is None:
            return []
        self._dialect = dialect
        if dialect.title_lines:
            self.warnings.append(f"skipped a title of {dialect.title_lines} line(s)")
        if dialect.fewest_fields < len(dialect.names) and not self.hints.config.pad_short_rows:
            self.warnings.append("rows end early, and their last fields are read as missing")
        if dialect.ambiguous_number:
            self.warnings.append(
                f"{dialect.ambiguous_number} is read as a fraction; if its point groups thousands,"
                " set data.decimal=','"
            )
        return dialect.names

    def _decoders(self, wanted: Collection[str] | None) -> Iterator[Decode]:
        dialect = self._dialect
        marks = ord(dialect.separator), ord(dialect.newline)
        shape = chunk_rows(len(dialect.names)), len(dialect.names)
        rest, line, ended = bytearray(), 1, False
        with self._open() as stream:
            while not ended:
                block, ended = self._next_block(stream, rest, line)
                if not block.isascii():  # The same id in two encodings would be two ids.
                    self._text(block, line, ended)
                data, at, rows = np.frombuffer(block, np.uint8), 0, shape[0]
                while rows == shape[0]:
                    spans = np.empty((2, *shape), np.int64)
                    notes = np.empty((2, shape[0]), np.int64)
                    rows, at, line = split_fields(data, at, line, *marks, ended, *spans, *notes)
                    used = slice(np.searchsorted(notes[0, :rows], dialect.first_line), rows)
                    if used.start < rows:
                        texts = Texts(
                            as_bytes(block), spans[0, used], spans[1, used], dialect.decimal
                        )
                        yield functools.partial(self._chunk, texts, *notes[:, used])
                rest = block[at:]

    def _starts(self) -> Iterator[Starts]:
        dialect = self._dialect
        marks, spare = (ord(dialect.separator), ord(dialect.newline)), np.empty((2, 1, 1), np.int64)
        rest, offset, line, ended = bytearray(), 0, 1, False
        starts, lines = np.empty((2, _SCANNED_ROWS), np.int64)
        with self._open() as stream:
            while not ended:
                block, ended = self._next_block(stream, rest, line)
                data, at, rows = np.frombuffer(block, np.uint8), 0, len(lines)
                while rows == len(lines):
                    rows, at, line = find_rows(data, at, line, *marks, ended, starts, lines, *spare)
                    used = slice(np.searchsorted(lines[:rows], dialect.first_line), rows)
                    yield Starts(offset + np.append(starts[used], at), lines[used])
                rest, offset = block[at:], offset + at

    def _decode_run(self, data: np.ndarray, run: np.ndarray) -> Chunk:
        dialect, counts = self._dialect, run["rows"]
        if data.max() > 127:
            for piece, line in zip(np.split(data, run["size"].cumsum()), run["line"], strict=False):
                self._text(piece.tobytes(), line)
        spans = np.empty((2, counts.sum(), len(dialect.names)), np.int64)
        lines, fields = np.empty((2, counts.sum()), np.int64)
        marks = ord(dialect.separator), ord(dialect.newline)
        self._check_size(
            split_fields(data, 0, 1, *marks, True, *spans, lines, fields)[0], len(lines)
        )
        lines += np.repeat(run["line"] - lines[counts.cumsum() - counts], counts)
        return self._chunk(
            Texts(as_bytes(data), spans[0], spans[1], dialect.decimal), lines, fields
        )

    def _chunk(self, texts: Texts, lines: np.ndarray, counts: np.ndarray) -> Chunk:
        columns = self._dialect.names
        chunk = Chunk(len(lines), lambda row: f"line {lines[row]}")
        chunk.grids = {name: (texts, index) for index, name in enumerate(columns)}
        bad = (counts < self._dialect.fewest_fields) | (counts > len(columns))
        for row in np.flatnonzero(bad).tolist():
            if counts[row] == OPEN_QUOTE:  # Skipping it would take the rest of the file along.
                raise InputError(f"{self.name}, line {lines[row]}: a quote is never closed")
            chunk.faults[row] = self._fault(int(counts[row]))
        return chunk

    def _fault(self, count: int) -> str:
        columns = self._dialect.names
        if count == STRAY_QUOTE:
            return 'text follows a closing quote; within quotes, write a quote as ""'
        fault = f"{count} field{'s' * (count != 1)} where there should be {len(columns)}"
        if count > len(columns):
            return fault
        return (
            f"{fault}, so the row ends before column {names.quoted(columns[count])}"
            " (if empty last fields are left out, set data.pad_short_rows=true)"
        )


class _Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class _Dialect:
    separator: str
    newline: str
    names: list[str]
    first_line: int
    """The data begins on or after this line."""
    title_lines: int
    fewest_fields: int
    """Less than the number of columns if the file leaves out empty fields at the ends of rows."""
    decimal: str | None
    ambiguous_number: str | None
    """One such as 1.234, where nothing in the file says which mark is the decimal one."""


def _sniff(head: bytes, hints: Hints) -> _Dialect | None:
    """Detects the dialect from a file's first lines. Returns None if they are all blank."""
    config = hints.config
    newline = "\r" if b"\n" not in head and b"\r" in head else "\n"
    separator = config.separator or _choose_separator(head, newline, hints)
    rows = _split(head, separator, newline, _SAMPLE_ROWS)
    if not rows:
        return None
    first, has_header = _find_start(rows, hints)
    body = [row.cells for row in rows[first + has_header :]]
    columns = _header(rows[first].cells, body) if has_header else _name_by_position(body, hints)
    by_column = [[cells[i] for cells in body if i < len(cells)] for i in range(len(columns))]
    decimal = config.decimal or decimal_mark(by_column)
    return _Dialect(
        separator,
        newline,
        columns,
        first_line=rows[first].line + has_header,
        title_lines=first,
        fewest_fields=_fewest_fields(body, len(columns), config.pad_short_rows),
        decimal=decimal,
        ambiguous_number=None if decimal or separator == "," else ambiguous_number(by_column),
    )


def _split(head: bytes, separator: str, newline: str, most: int) -> list[_Row]:
    lines = head.split(newline.encode(), most)[:most]
    width = min(MAX_COLUMNS + 1, 1 + max(line.count(separator.encode()) for line in lines))
    data = bytearray(head)
    while True:
        starts, ends = np.empty((2, most, width), np.int64)
        numbers, counts = np.empty((2, most), np.int64)
        arguments = ord(separator), ord(newline), True, starts, ends, numbers, counts
        rows, _, _ = split_fields(np.frombuffer(data, np.uint8), 0, 1, *arguments)
        if counts[:rows].max(initial=0) <= width or width > MAX_COLUMNS:
            break
        # Line breaks within quotes hid how wide the rows are.
        width, data = min(MAX_COLUMNS + 1, int(counts[:rows].max())), bytearray(head)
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
    known = set(map(names.loose, hints.names))

    def merit(separator: str) -> tuple[int, bool, int, int]:
        rows = _split(head, separator, newline, 50) if separator.encode() in head else []
        width, even = _usual_width(rows)
        if width < 2:
            return 0, False, 0, 0
        named = max(len(known.intersection(map(names.loose, row.cells))) for row in rows)
        first, headed = _find_start(rows, hints)
        headed = headed and not any("\t" in cell for cell in rows[first].cells)
        return named, headed, sum(2 * len(row.cells) > width for row in rows), even

    merits = {separator: merit(separator) for separator in _SEPARATORS}
    best = max(merits, key=merits.__getitem__)
    return best if any(merits[best]) else " " if merit(" ") > (0, True, 0, 0) else ","


def _is_data(cells: list[str]) -> bool:
    if "label" in map(str.lower, cells):
        return False
    if len(cells) > 2 and [cell for cell in cells if cell] == [*map(str, range(_filled(cells)))]:
        return _filled(cells) <= 2  # pandas numbers the columns that have no names.
    numbers = [cell for cell in cells if cell and len(cell) < 40 and not _is_word(cell)]
    has_label = any(cell.lower() in ("0", "1", "0.0", "1.0", "true", "false") for cell in cells)
    return has_label or 2 * len(numbers) > _filled(cells)


def _is_word(cell: str) -> bool:
    return cell[0].isalpha() or not possible_values(cell)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _find_start(rows: list[_Row], hints: Hints) -> tuple[int, bool]:
    """The index of the first row below any title, and whether that row is a header."""
    rows = rows[:50]
    width = _usual_width(rows)[0]
    known = set(map(names.loose, hints.names))
    matches = [len(known.intersection(map(names.loose, row.cells))) for row in rows]
    if 2 * max(matches) > min(len(known), width):
        return matches.index(max(matches)), True
    wide = [i for i, row in enumerate(rows) if 2 * len(row.cells) > width]
    first_data = next((i for i in wide if _is_data(rows[i].cells)), len(rows))
    headers = [i for i in wide if i < first_data and 2 * _filled(rows[i].cells) > width]
    if headers:
        return max(headers, key=lambda i: min(width, _filled(rows[i].cells))), True
    if first_data == len(rows):
        return wide[0], False
    # Without a header, a short row above the data may as well be a broken row as a title.
    return next(i for i, row in enumerate(rows) if i == first_data or _is_data(row.cells)), False


def _header(cells: list[str], body: list[list[str]]) -> list[str]:
    width = len(cells)
    while not cells[width - 1] and not any(len(row) >= width and row[width - 1] for row in body):
        width -= 1
    if body and all(len(row) == len(cells) + 1 and row[-1] for row in body[:20]):
        firsts = [row[0] for row in body[:20]]
        if firsts == [str(i + 1) for i in range(len(firsts))]:  # R leaves row names unnamed.
            cells, width = ["", *cells], width + 1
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
