"""`user item item ...` lines, read as rows of a user and a history."""

import functools
import re
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data.cells import Chunk
from embedloom.data.formats import Decode
from embedloom.data.formats.streams import NOT_UTF8, TextReader
from embedloom.errors import InputError

USER, HISTORY = "user_id", "history"
_WRAPPING = r'(^|\s)"([^"]*)"|\x1a'
"""The quotes that a CSV writer puts around words, and DOS's mark for the end of a file."""


class LinesReader(TextReader):
    def first_lines(self) -> list[str]:
        lines = self._head().decode(errors="replace").splitlines()
        return [line.strip() for line in lines[:200] if line.strip()]

    def _inspect(self) -> list[str]:
        return [USER, HISTORY]

    def _decoders(self, wanted: Collection[str] | None) -> Iterator[Decode]:
        rest, number, ended = bytearray(), 1, False
        with self._open() as stream:
            while not ended:
                block, ended = self._next_block(stream, rest, number)
                lines = bytes(block).splitlines(keepends=True)
                rest = bytearray(b"" if ended else lines.pop())
                yield functools.partial(self._decode, lines, number)
                number += len(lines)

    def _decode(self, lines: list[bytes], first: int) -> Chunk:
        try:
            texts = pa.array(lines, pa.string())
        except pa.ArrowInvalid:
            raise InputError(f"{self.file.name}: {NOT_UTF8}") from None
        texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, _WRAPPING, r"\1\2"))
        filled = pc.indices_nonzero(pc.binary_length(texts))
        numbers, words = first + filled.to_numpy(), pc.utf8_split_whitespace(texts.take(filled))
        arrays = {USER: pc.list_element(words, 0), HISTORY: pc.list_slice(words, 1)}
        return Chunk(len(numbers), lambda row: f"line {numbers[row]}", arrays=arrays)


def look_like_sequences(lines: list[str]) -> bool:
    """Words between blanks, unless tabs make columns of them."""
    if any(re.search("[,;|\x01]", line) for line in lines):
        return False
    tabs = {line.count("\t") for line in lines}
    return len(tabs) != 1 or tabs.pop() < 2
