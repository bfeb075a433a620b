"""CSV, TSV and Criteo's text: delimited fields, with or without a header."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from embedloom.data import names
from embedloom.data.chunks import Chunk, Texts
from embedloom.data.formats.base import Decode
from embedloom.data.formats.csv_kernels import OPEN_QUOTE, STRAY_QUOTE, find_rows, split_fields
from embedloom.data.formats.dialect import sniff
from embedloom.data.formats.streams import Starts, TextReader
from embedloom.data.limits import chunk_rows
from embedloom.errors import InputError
from embedloom.keys.loads import as_bytes

_SCANNED_ROWS = 65_536


class CsvReader(TextReader):
    """Reads delimited text, in the dialect that its first lines show."""

    def _inspect(self) -> list[str]:
        head = self._head()
        self._text(head, 1)
        dialect = sniff(head, self.hints)
        if dialect is None:
            return []
        self._dialect, self.kinds = dialect, dialect.kinds
        if dialect.has_row_names:
            self.warnings.append("rows have a field more than the header, read as their names")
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
        marks = dialect.marks.codes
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

    def _next_block(self, stream: Any, rest: bytearray, line: int) -> tuple[bytearray, bool]:
        block, ended = super()._next_block(stream, rest, line)
        return self._dialect.marks.prepared(block), ended

    def _starts(self) -> Iterator[Starts]:
        dialect = self._dialect
        marks, spare = dialect.marks.codes, np.empty((2, 1, 1), np.int64)
        rest, offset, line, ended = bytearray(), 0, self._first_line, False
        starts, lines = np.empty((2, _SCANNED_ROWS), np.int64)
        with self._open() as stream:
            while not ended:
                block, ended = self._next_block(stream, rest, line)
                data, at, rows = np.frombuffer(block, np.uint8), 0, len(lines)
                last = ended and self._has_end
                while rows == len(lines):
                    rows, at, line = find_rows(data, at, line, *marks, last, starts, lines, *spare)
                    used = slice(np.searchsorted(lines[:rows], dialect.first_line), rows)
                    yield Starts(offset + np.append(starts[used], at), lines[used], line)
                rest, offset = block[at:], offset + at

    def _decode_run(self, data: np.ndarray, run: np.ndarray) -> Chunk:
        dialect, counts = self._dialect, run["rows"]
        if data.max() > 127:
            for piece, line in zip(np.split(data, run["size"].cumsum()), run["line"], strict=False):
                self._text(piece.tobytes(), line)
        spans = np.empty((2, counts.sum(), len(dialect.names)), np.int64)
        lines, fields = np.empty((2, counts.sum()), np.int64)
        marks = dialect.marks.codes
        if len(dialect.marks.separator) > 1:
            data = np.frombuffer(dialect.marks.prepared(bytearray(data)), np.uint8)
        arguments: tuple[Any, ...] = (data, 0, 1, *marks, True, *spans, lines, fields)
        self._check_size(split_fields(*arguments)[0], len(lines))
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
        start, end = texts.starts[-1, -1], texts.ends[-1, -1]
        if end == len(texts.data) and 0 < end - start < self._dialect.last_width:
            chunk.faults[chunk.rows - 1] = (
                f"the file seems cut off: it has no line end, and {names.quoted(columns[-1])} is "
                f"only {names.quoted(texts.text(-1, -1))}"
            )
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
