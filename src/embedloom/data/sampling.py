"""The sample of rows that inference looks at."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from embedloom.data import lists, names
from embedloom.data.chunks import Cells, Chunk, Lists, Numbers, Texts
from embedloom.data.columns import Columns, holds_times, value_type
from embedloom.data.formats import ChunkReader
from embedloom.data.sources import DataSource, Split
from embedloom.errors import InputError
from embedloom.keys.text import MISSING_KEY, MISSING_WORDS

_FILES = 8
_ROWS = 65_536
_CELLS = 4 << 20
_TEXTS = 1000
_PLACES = 64

# The sample is drawn from as much of the data as these allow, so that a log which is sorted by
# label or by time shows more than its start.
_READ_ROWS = 1 << 20
_READ_BYTES = 64 << 20
_READ_COLUMN_CHUNKS = 2048


@dataclass
class ColumnSample:
    """The sampled values of one column. Row i is the same row in all columns of a sample."""

    spelling: str
    typed: bool
    stated_kind: str | None = None
    """The kind that the file's header gives the column, if any."""
    chunks: list[tuple[Chunk, str | None]] = field(default_factory=list)
    """Each with the column's name in it, unless it lacks the column."""
    positions: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The number of each row in its file."""

    def columns(self) -> Iterator[Columns]:
        """Yields a reader of each chunk, in which the column has the name `spelling`."""
        for chunk, name in self.chunks:
            yield Columns(chunk, {} if name is None else {self.spelling: name})

    def read(self, values_of: Callable[[Columns, str], np.ndarray]) -> np.ndarray:
        """Joins what a function makes of each chunk's reader and the column's name."""
        return np.concatenate([values_of(columns, self.spelling) for columns in self.columns()])

    @functools.cached_property
    def grids(self) -> list[tuple[Cells | None, int]]:
        """The column's grid and index in each chunk that has it. None if its type is unusable."""
        return [chunk.cells(name) or (None, 0) for chunk, name in self.chunks if name is not None]

    @functools.cached_property
    def arrow_types(self) -> set[pa.DataType]:
        """Its types, in the chunks that came as Arrow arrays."""
        return {chunk.arrays[name].type for chunk, name in self.chunks if name in chunk.arrays}

    @property
    def is_map(self) -> bool:
        """Whether it holds native maps, as from ids to weights."""
        maps = (kind for kind in self.arrow_types if pa.types.is_map(kind))
        values = (kind.item_type for kind in maps)
        return any(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in values)

    @property
    def usable(self) -> bool:
        """Whether its type can hold ids or numbers."""
        return self.is_map or all(cells is not None for cells, _ in self.grids)

    @functools.cached_property
    def is_list(self) -> bool:
        """Whether it holds native lists or maps. TFRecords store single values as lists too."""
        found = ((chunk.cells(name), name in chunk.arrays) for chunk, name in self.chunks if name)
        return self.is_map or any(
            grid and isinstance(grid[0], Lists) and (in_arrow or (grid[0].lengths > 1).any())
            for grid, in_arrow in found
        )

    @property
    def is_timestamp(self) -> bool:
        """Whether its type is a timestamp or a date."""
        return any(holds_times(kind) and not pa.types.is_time(kind) for kind in self.arrow_types)

    @property
    def is_text(self) -> bool:
        """Whether all of it is stored as text."""
        stored = (cells.items if isinstance(cells, Lists) else cells for cells, _ in self.grids)
        return not self.is_map and all(isinstance(cells, Texts) for cells in stored)

    @property
    def is_binary(self) -> bool:
        """Whether it holds bytes that are not text, such as packed UUIDs."""
        texts = (cells.arrow(index) for cells, index in self.grids if isinstance(cells, Texts))
        return any(pa.types.is_large_binary(array.type) for array in texts)

    @functools.cached_property
    def texts(self) -> list[str]:
        """Some of the values that are not missing, as text."""
        rows = np.flatnonzero(self.row_keys != MISSING_KEY)
        # At random: a stride would see only one phase of data that repeats.
        texts = self.texts_of(np.sort(np.random.RandomState(0).permutation(rows)[:_TEXTS]))
        return [text for text in texts if text and text not in MISSING_WORDS]

    def texts_of(self, rows: np.ndarray) -> list[str]:
        """Returns the values in some rows, which are in rising order, as text."""
        texts, first = [], 0
        for columns in self.columns():
            own = rows[(first <= rows) & (rows < first + columns.chunk.rows)] - first
            texts += columns.texts(self.spelling, own)
            first += columns.chunk.rows
        return texts

    @functools.cached_property
    def row_keys(self) -> np.ndarray:
        """The key in each row."""

        def keys_of(columns: Columns, name: str) -> np.ndarray:
            keys = columns.single_keys(name)
            keys[list(columns.faults)] = np.iinfo(np.int64).max  # present, though without a key
            return keys

        return self.read(keys_of)

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """The keys that are not missing."""
        return self.row_keys[self.row_keys != MISSING_KEY]

    @functools.cached_property
    def row_numbers(self) -> np.ndarray:
        """The number in each row, or NaN."""
        return self.read(lambda columns, name: columns.numbers([name])[:, 0]).astype(np.float64)

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """The values that are numbers."""
        return self.row_numbers[~np.isnan(self.row_numbers)]

    def seconds(self, time_format: str | None) -> np.ndarray:
        """Returns the time in each row, in seconds since 1970. Missing is NaN, and bad is inf."""
        return self.read(lambda columns, name: columns.times(name, time_format).seconds())

    def split(self, syntax: lists.ListSyntax) -> list[Lists]:
        """Returns each chunk's values as lists."""
        return [columns.items(self.spelling, syntax) for columns in self.columns()]

    def follows(self, ids: "ColumnSample") -> bool:
        """Whether the column is a property of some ids: the same in all the rows of each."""
        order = np.argsort(ids.row_keys, kind="stable")
        owners, values = ids.row_keys[order], self.row_keys[order]
        repeats = (owners[1:] == owners[:-1]) & (owners[1:] != MISSING_KEY)
        enough = repeats.sum() >= max(20, len(order) / 4) and len(np.unique(values)) > 1
        return bool(enough and (values[1:] == values[:-1])[repeats].all())

    def holds(self, as_ids: bool) -> str | None:
        """Returns the value for `Column.holds`."""
        chunk, name = next((chunk, name) for chunk, name in self.chunks if name is not None)
        return value_type(chunk, name, self.typed, as_ids)


def take_samples(source: DataSource, everywhere: bool = False) -> dict[str, ColumnSample]:
    """Samples each column, by canonical name and in the order of the first file with rows.

    Args:
        source: The data.
        everywhere: Whether to draw from all over each file, which takes a pass over text files.

    Raises:
        InputError: There are no rows, or they cannot be read.
    """
    spread = np.unique(np.linspace(0, len(source.splits) - 1, _FILES).round().astype(int))
    samples: dict[str, ColumnSample] = {}
    parts = []
    for index in spread:
        parts += _sample_file(samples, source, source.splits[index], len(spread), everywhere)
    for split in source.splits:  # Spark leaves many files without rows.
        if not parts:
            parts = _sample_file(samples, source, split, 1, everywhere)
    if not parts:
        raise InputError(f"{source.name}: there are no rows")
    spellings = [names.match(samples, chunk.names) for chunk, _ in parts]
    positions = np.concatenate([own for _, own in parts])
    for name, sample in samples.items():
        sample.positions = positions
        sample.chunks = [(c, own.get(name)) for (c, _), own in zip(parts, spellings, strict=True)]
    return samples


def _sample_file(
    samples: dict[str, ColumnSample], source: DataSource, split: Split, files: int, everywhere: bool
) -> list[tuple[Chunk, np.ndarray]]:
    """Returns chunks of random rows with those rows' numbers. Adds new columns to `samples`."""
    reader = source.with_hints(source.hints._replace(names=tuple(samples))).open(split)
    width = max(len(reader.names), 1)
    wanted = max(1, min(_ROWS, _CELLS // width) // files)
    may_add, random = reader.sparse or not samples, np.random.RandomState(0)
    parts, rows, size = [], 0, 0
    with contextlib.closing(_chunks(reader, wanted if everywhere else None)) as chunks:
        for chunk, first in chunks:
            if len(chunk.faults) == chunk.rows and not source.hints.config.skip_bad_rows:
                raise InputError(f"{reader.name}, {chunk.place(0)}: {chunk.faults[0]}")
            known = set(names.match(samples, chunk.names).values())
            for name in (name for name in chunk.names if may_add and name not in known):
                stated = reader.kinds.get(name)
                samples[names.canonical(name)] = ColumnSample(name, reader.typed, stated)
            # Each row draws a number, and the sample is the rows that drew the lowest.
            draws = random.random_sample(chunk.rows)
            draws[list(chunk.faults)] = np.inf
            kept = np.flatnonzero(draws < wanted / (rows + chunk.rows))
            parts.append((_take(chunk, kept), first + kept, draws[kept]))
            rows, size = rows + chunk.rows, size + chunk.nbytes
            effort = max(rows / _READ_ROWS, len(parts) * width / _READ_COLUMN_CHUNKS)
            enough = files * size >= _READ_BYTES or (rows >= wanted and files * effort >= 1)
            if enough and not everywhere:
                break
    chosen = [np.flatnonzero(draws < wanted / rows) for _, _, draws in parts]
    return [(_take(p[0], kept), p[1][kept]) for p, kept in zip(parts, chosen, strict=True)]


def _chunks(reader: ChunkReader, spread: int | None) -> Generator[tuple[Chunk, int], None, None]:
    """Yields chunks and their first rows' numbers: all, or about `spread` rows from all over."""
    if spread is None:
        decoders, firsts = reader.decoders(), None
    else:
        pieces = reader.scan(-(-spread // _PLACES), _READ_BYTES // _PLACES // _FILES)
        pieces = pieces[:: -(-len(pieces) // _PLACES) or 1]
        decoders, firsts = reader.run_decoders(pieces[:, None], None), pieces["row"]
    rows = 0
    with contextlib.closing(decoders):
        for index, decode in enumerate(decoders):
            if (chunk := decode()).rows:
                yield chunk, rows if firsts is None else int(firsts[index])
                rows += chunk.rows


def _take(chunk: Chunk, rows: np.ndarray) -> Chunk:
    if len(rows) == chunk.rows:
        return chunk
    taken = Chunk(len(rows), str, arrays={k: v.take(rows) for k, v in chunk.arrays.items()})
    grids: dict[int, Cells] = {}
    for name, (cells, index) in chunk.grids.items():
        if id(cells) not in grids:
            grids[id(cells)] = _take_cells(cells, rows)
        taken.grids[name] = grids[id(cells)], index
    return taken


def _take_cells(cells: Cells, rows: np.ndarray) -> Cells:
    if isinstance(cells, Texts | Numbers):
        return lists.take(cells, rows)
    chosen = np.zeros(len(cells), bool)
    chosen[rows] = True
    items = lists.take(cells.items, np.flatnonzero(np.repeat(chosen, cells.lengths)))
    return Lists(items, cells.lengths[rows])
