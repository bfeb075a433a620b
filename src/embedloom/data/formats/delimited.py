"""CSV, TSV and Criteo's text."""

import functools
from collections.abc import Collection, Iterator

import numpy as np

from embedloom.data.cells import Chunk, Texts
from embedloom.data.formats.dialect import sniff
from embedloom.data.formats.fields import OPEN_QUOTE, STRAY_QUOTE, split_fields
from embedloom.data.formats.reader import Decode
from embedloom.data.formats.streams import NOT_UTF8, TextReader
from embedloom.data.limits import chunk_rows
from embedloom.data.names import quoted
from embedloom.errors import InputError
from embedloom.keys.loads import as_bytes


class DelimitedReader(TextReader):
    def _inspect(self) -> list[str]:
        dialect = sniff(self._head(), self.hints)
        if dialect is None:
            return []
        self._dialect = dialect
        if dialect.title_lines:
            self.notices.append(f"passed over a title of {dialect.title_lines} line(s)")
        if dialect.fewest_fields < len(dialect.names) and not self.hints.config.pad_short_rows:
            self.notices.append("rows end early, and their last fields are read as missing")
        if dialect.doubtful_number:
            self.notices.append(
                f"{dialect.doubtful_number} is read as a fraction; if its point groups thousands,"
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
                self._check_encoding(block, line, ended)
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

    def _check_encoding(self, block: bytearray, line: int, ended: bool) -> None:
        """The same name in two encodings would silently be two ids."""
        if block.isascii():
            return
        try:
            block.decode()
        except UnicodeDecodeError as error:
            if ended or error.end < len(block):
                line += block.count(self._dialect.newline.encode(), 0, error.start)
                raise InputError(f"{self.file.name}, line {line}: {NOT_UTF8}") from None

    def _chunk(self, texts: Texts, lines: np.ndarray, counts: np.ndarray) -> Chunk:
        names = self._dialect.names
        chunk = Chunk(len(lines), lambda row: f"line {lines[row]}")
        chunk.grids = {name: (texts, index) for index, name in enumerate(names)}
        bad = (counts < self._dialect.fewest_fields) | (counts > len(names))
        for row in np.flatnonzero(bad).tolist():
            if counts[row] == OPEN_QUOTE:  # Skipping it would take the rest of the file along.
                raise InputError(f"{self.file.name}, line {lines[row]}: a quote is never closed")
            chunk.faults[row] = self._fault(int(counts[row]))
        return chunk

    def _fault(self, count: int) -> str:
        names = self._dialect.names
        if count == STRAY_QUOTE:
            return 'text follows a closing quote; within quotes, write a quote as ""'
        fault = f"{count} field{'s' * (count != 1)} where there should be {len(names)}"
        if count > len(names):
            return fault
        return (
            f"{fault}, so the row ends before column {quoted(names[count])}"
            " (if empty last fields are left out, set data.pad_short_rows=true)"
        )
