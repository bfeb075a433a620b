"""The first rows of a few files, column by column, for inferring a schema."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from embedloom.data.arrow import cells_of
from embedloom.data.cells import Cells, Chunk, Lists, Numbers
from embedloom.data.checks import holds
from embedloom.data.files import File
from embedloom.data.formats import Hints, open_reader
from embedloom.data.names import canonical, match
from embedloom.data.values import Values
from embedloom.errors import InputError
from embedloom.keys import MISSING_KEY
from embedloom.keys.text import MISSING_WORDS

_FILES = 8
_ROWS = 65_536
_CELLS = 4 << 20
_TEXTS = 1000


@dataclass
class Sample:
    """The sampled values of one column. Missing values and undecodable rows are left out."""

    spelling: str
    typed: bool
    chunks: list[tuple[Chunk, str, int]] = field(default_factory=list)
    """Each with the column's name in it, and how many of its rows belong to the sample."""

    @functools.cached_property
    def _cells(self) -> list[Cells | None]:
        return [(cells_of(chunk, name) or (None,))[0] for chunk, name, _ in self.chunks]

    @property
    def usable(self) -> bool:
        return all(cells is not None for cells in self._cells)

    @property
    def is_list(self) -> bool:
        """TFRecords store single values as lists, too."""
        return any(
            isinstance(cells, Lists) and (name in chunk.arrays or (cells.lengths > 1).any())
            for cells, (chunk, name, _) in zip(self._cells, self.chunks, strict=True)
        )

    @property
    def lists_fractions(self) -> bool:
        items = (cells.items for cells in self._cells if isinstance(cells, Lists))
        return any(isinstance(i, Numbers) and (i.values % 1 > 0).any() for i in items)

    @functools.cached_property
    def texts(self) -> list[str]:
        """Some of the values, as text."""
        keys = self._keys
        rows = np.flatnonzero(keys != MISSING_KEY)
        # At random: a stride would see only one phase of data that repeats.
        rows = np.sort(np.random.RandomState(0).permutation(rows)[:_TEXTS])
        texts, first = [], 0
        for chunk, name, count in self.chunks:
            values = Values(chunk, {name: name})
            texts += values.texts(name, rows[(first <= rows) & (rows < first + count)] - first)
            first += count
        return [text for text in texts if text and text not in MISSING_WORDS]

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        parts = []
        for chunk, name, count in self.chunks:
            values = Values(chunk, {name: name})
            keys = values.single_keys(name)
            inexact = [row for row in values.faults if row not in chunk.faults]
            keys[inexact] = np.iinfo(np.int64).max  # Present, though no key can be made of them.
            keys[list(chunk.faults)] = MISSING_KEY
            parts.append(keys[:count])
        return np.concatenate(parts)

    @property
    def keys(self) -> np.ndarray:
        return self._keys[self._keys != MISSING_KEY]

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        parts = []
        for chunk, name, count in self.chunks:
            numbers = Values(chunk, {name: name}).numbers([name])[:, 0]
            numbers[list(chunk.faults)] = np.nan
            parts.append(numbers[:count])
        joined = np.concatenate(parts).astype(np.float64)
        return joined[~np.isnan(joined)]

    def holds(self, as_ids: bool) -> str | None:
        chunk, name, _ = self.chunks[0]
        return holds(chunk, name, self.typed, as_ids)


def take_samples(files: Sequence[File], hints: Hints) -> dict[str, Sample]:
    """By canonical name, in the order of the first file that has rows."""
    spread = np.unique(np.linspace(0, len(files) - 1, _FILES).round().astype(int)).tolist()
    samples: dict[str, Sample] = {}
    for index in spread:
        _add(samples, files[index], hints, len(spread))
    for file in files:  # Spark leaves many files without rows.
        if not samples:
            _add(samples, file, hints, 1)
    if not samples:
        raise InputError(f"{files[0].name}: there are no rows")
    return samples


def _add(samples: dict[str, Sample], file: File, hints: Hints, shares: int) -> None:
    reader = open_reader(file, hints._replace(names=tuple(samples)))
    left = max(1, min(_ROWS, _CELLS // max(len(reader.names), 1)) // shares)
    may_add = reader.sparse or not samples
    with contextlib.closing(reader.decoders()) as decoders:
        for decode in decoders:
            chunk = decode()
            if not chunk.rows:
                continue
            if len(chunk.faults) == chunk.rows and not hints.config.skip_bad_rows:
                raise InputError(f"{file.name}, {chunk.place(0)}: {chunk.faults[0]}")
            known = {spelling: name for name, spelling in match(samples, chunk.names).items()}
            for spelling in chunk.names:
                name = known.get(spelling, canonical(spelling))
                if name in samples or may_add:
                    sample = samples.setdefault(name, Sample(spelling, reader.typed))
                    sample.chunks.append((chunk, spelling, min(left, chunk.rows)))
            left -= chunk.rows
            if left <= 0:
                break
