"""`user item item ...` lines, read as rows of a user and a history."""

import functools
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data.chunks import Chunk
from embedloom.data.formats.base import Decode, TextReader

USER, HISTORY = "user_id", "history"
_WRAPPING = r'(^|\s)"([^"]*)"|\x1a'
"""The quotes that a CSV writer puts around words, and DOS's mark for the end of a file."""


class LinesReader(TextReader):
    """Reads each line's first word as `user_id`, and the others as the list `history`."""

    def first_lines(self) -> list[str]:
        """Returns up to 200 of the first lines that are not blank."""
        lines = self._text(self._head(), 1).splitlines()
        return [line.strip() for line in lines[:200] if line.strip()]

    def _inspect(self) -> list[str]:
        return [USER, HISTORY]

    def _decoders(self, wanted: Collection[str] | None) -> Iterator[Decode]:
        rest, number, ended = bytearray(), 1, False
        with self._open() as stream:
            while not ended:
                block, ended = self._next_block(stream, rest, number)
                if not block.isascii():
                    self._text(block, number, ended)
                lines = bytes(block).splitlines(keepends=True)
                rest = bytearray(b"" if ended else lines.pop())
                yield functools.partial(self._decode, lines, number)
                number += len(lines)

    def _decode(self, lines: list[bytes], first: int) -> Chunk:
        texts = pa.array(lines, pa.string())
        texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, _WRAPPING, r"\1\2"))
        filled = pc.indices_nonzero(pc.binary_length(texts))
        numbers, words = first + filled.to_numpy(), pc.utf8_split_whitespace(texts.take(filled))
        arrays = {USER: pc.list_element(words, 0), HISTORY: pc.list_slice(words, 1)}
        return Chunk(len(numbers), lambda row: f"line {numbers[row]}", arrays=arrays)
