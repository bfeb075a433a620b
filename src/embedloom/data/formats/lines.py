"""`user item item ...` lines, read as rows of a user and a history."""

import numpy as np
import pyarrow.compute as pc

from embedloom.data.chunks import Chunk
from embedloom.data.formats.streams import LineReader

USER, HISTORY = "user_id", "history"
_WRAPPING = r'(^|\s)"([^"]*)"|\x1a'
"""The quotes that a CSV writer puts around words, and DOS's mark for the end of a file."""


class LinesReader(LineReader):
    """Reads each line's first word as `user_id`, and the others as the list `history`."""

    def first_lines(self) -> list[str]:
        """Returns up to 200 of the first lines that are not blank."""
        lines = self._text(self._head(), 1).splitlines()
        return [line.strip() for line in lines[:200] if line.strip()]

    def _inspect(self) -> list[str]:
        return [USER, HISTORY]

    def _rows(self, lines: list[bytes], first: int) -> tuple[list[bytes], np.ndarray]:
        skipped = int(first == 1 and bool(self.hints.config.header))
        return super()._rows(lines[skipped:], first + skipped)

    def _decode(self, lines: list[bytes], numbers: np.ndarray) -> Chunk:
        texts = self._strings(lines, numbers)
        texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, _WRAPPING, r"\1\2"))
        filled = pc.indices_nonzero(pc.binary_length(texts))
        numbers, words = numbers[filled.to_numpy()], pc.utf8_split_whitespace(texts.take(filled))
        arrays = {USER: pc.list_element(words, 0), HISTORY: pc.list_slice(words, 1)}
        return Chunk(len(numbers), lambda row: f"line {numbers[row]}", arrays=arrays)
