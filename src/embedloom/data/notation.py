"""How the training data wrote a column's values, so that other spellings get the same meaning.

pandas reads the id `007` as 7 and `True` as a boolean, and a request has no file around it to say
whether `9.500` has a decimal point.
"""

from typing import Literal

import numpy as np
import xxhash
from pydantic import BaseModel, ConfigDict

from embedloom.data.chunks import FIRST, Numbers, Texts
from embedloom.kernels.cpu.jit import kernel
from embedloom.keys import MISSING_KEY
from embedloom.keys.loads import as_bytes

BOOLEANS = {"True": 1, "true": 1, "TRUE": 1, "False": 0, "false": 0, "FALSE": 0}


class Notation(BaseModel):
    """What a schema remembers of how a column was written. The defaults change nothing."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    digits: int = 0
    """Ids are padded with zeros to this many digits, so 7 stands for `007`."""
    booleans: bool = False
    """The ids true and false, in any letter case, are the keys 1 and 0."""
    words: tuple[str, ...] = ()
    """Words such as `NA` that are ids here, and not missing values."""
    spaced: bool = False
    """Spaces around an id do not count."""
    text_only: str | None = None
    """A value, such as `1.10`, that shows why numbers cannot stand for this column's text."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of text that does not show its own."""

    @property
    def needs_own_pass(self) -> bool:
        """Whether the column cannot be converted in one call with its neighbours."""
        return bool(self.spaced or self.decimal or self.text_only)


PLAIN = Notation()


def without_spaces(texts: Texts, column: int) -> Texts:
    """Returns one column of a grid, without the spaces around its texts."""
    starts, ends = texts.starts[:, [column]], texts.ends[:, [column]]
    for edge, inner, step in (starts[:, 0], 0, 1), (ends[:, 0], -1, -1):
        rows = np.arange(len(texts))
        while len(rows := rows[starts[rows, 0] < ends[rows, 0]]):
            rows = rows[texts.data[edge[rows] + inner] == ord(" ")]
            edge[rows] += step
    return Texts(texts.data, starts, ends, texts.mark)


def respell(keys: np.ndarray, cells: Texts | Numbers, column: int, notation: Notation) -> None:
    """Changes a column's plain keys to those that its values had in training."""
    if notation.digits and _has_short(keys, 10 ** (notation.digits - 1)):
        short = np.flatnonzero((keys >= 0) & (keys < 10 ** (notation.digits - 1)))
        if isinstance(cells, Texts):  # The hash of a padded id may be small by chance.
            padded = cells.data[cells.starts[short, column]] == ord("0")
            short = short[~padded | (keys[short] == 0)]
        if len(short):
            keys[short] = _padded_keys(keys[short], notation.digits)
    if isinstance(cells, Texts):
        for word, key in BOOLEANS.items() if notation.booleans else ():
            keys[keys == _hash(word)] = key
        for word in notation.words:
            starts, letters = cells.starts[:, column], np.frombuffer(word.encode(), np.uint8)
            fitting = (keys == MISSING_KEY) & (cells.ends[:, column] - starts == len(letters))
            rows = np.flatnonzero(fitting)
            found = cells.data[starts[rows, None] + np.arange(len(letters))]
            keys[rows[(found == letters).all(axis=1)]] = _hash(word)


@kernel
def _has_short(keys: np.ndarray, limit: int) -> bool:
    found = False
    for row in range(len(keys)):
        found |= 0 <= keys[row] < limit
    return found


def _hash(text: str) -> int:
    return int.from_bytes(xxhash.xxh64_digest(text.encode()), signed=True)


def _padded_keys(numbers: np.ndarray, digits: int) -> np.ndarray:
    letters = numbers[:, None] // 10 ** np.arange(digits)[::-1] % 10 + ord("0")
    starts = np.arange(len(numbers)).reshape(-1, 1) * digits
    keys = np.empty_like(starts)
    Texts(as_bytes(letters.astype(np.uint8).tobytes()), starts, starts + digits).keys(
        FIRST, keys, FIRST
    )
    return keys[:, 0]
