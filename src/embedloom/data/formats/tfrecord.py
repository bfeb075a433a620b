"""TFRecord files of `Example` or `SequenceExample`, with one row in a record or many packed."""

import contextlib
import functools
from collections.abc import Collection, Generator, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from embedloom.data import names
from embedloom.data.chunks import Cells, Chunk, Lists, Numbers, Texts, all_missing
from embedloom.data.formats import tfrecord_kernels as kernels
from embedloom.data.formats.base import Decode, numbered
from embedloom.data.formats.streams import HEAD_BYTES, Starts, StreamReader
from embedloom.data.limits import BLOCK_BYTES, MAX_COLUMNS, MAX_RECORD_BYTES, chunk_rows
from embedloom.errors import InputError
from embedloom.keys.loads import as_bytes

_CRITEO = {b"dense_feature": names.CRITEO_COUNTS, b"sparse_feature": names.CRITEO_IDS}
_LABELS = ("label", "labels", "target", "targets", "y")
_ENTRY_FIELDS = 8
_SURELY_PACKED = 16
"""Fewer rows in a record than this may as well be one row with as many labels."""
_FAULTS = {
    kernels.MALFORMED: "not a valid tf.train.Example",
    kernels.WRONG_KIND: "a feature has another type than earlier in the file",
}


class _Records(NamedTuple):
    data: np.ndarray
    bounds: np.ndarray
    intact: np.ndarray
    numbers: np.ndarray
    offset: int = 0
    """Where `data` begins in the stream."""


class Examples:
    """A run of records. Their structure is parsed at once, and their values on request."""

    def __init__(self, data: np.ndarray, bounds: np.ndarray, features: int) -> None:
        """`bounds` has the start and end of each record; `features` is a guess at their number."""
        self._data = data
        self._records = len(bounds)
        self.faults = np.zeros(len(bounds), np.int64)
        entries = np.empty((len(bounds) * features, _ENTRY_FIELDS), np.int64)
        count = kernels.find_entries(data, bounds, entries, self.faults)
        if count > len(entries):
            if count > len(bounds) * MAX_COLUMNS:
                raise OSError(f"a record has more than {MAX_COLUMNS:,} features")
            entries = np.empty((count, _ENTRY_FIELDS), np.int64)
            kernels.find_entries(data, bounds, entries, self.faults)
        self._entries = entries[:count]

    def kinds(self) -> dict[bytes, int]:
        """Each feature's name, with the kind that it first has."""
        kinds: dict[bytes, int] = {}
        for start, end, kind in self._entries[:, [1, 2, 5]].tolist():
            name = self._data[start:end].tobytes()
            kinds[name] = kinds.get(name) or kind
            if len(kinds) > MAX_COLUMNS:
                raise OSError(f"it has more than {MAX_COLUMNS:,} features")
        return kinds

    def names(self, sequences: bool) -> set[bytes]:
        """The names of the feature lists, or of the other features."""
        spans = self._entries[self._entries[:, 7] == sequences, 1:3].tolist()
        return {self._data[start:end].tobytes() for start, end in spans}

    def read(self, kinds: Mapping[bytes, int]) -> tuple[dict[bytes, Lists], bool]:
        """Each record's values of the given features, and whether there are other features."""
        names = list(kinds)
        chosen = np.full((len(names), self._records), -1, np.int64)
        joined, table = as_bytes(b"".join(names)), kernels.name_table(names)
        unknown = kernels.match_entries(self._data, self._entries, joined, table, chosen)
        sizes = np.append(self._entries[:, 4] - self._entries[:, 3], 0)[chosen].sum(axis=1)
        features = {
            name: self._feature(chosen[i], kinds[name], sizes[i]) for i, name in enumerate(names)
        }
        return features, unknown >= 0

    def _feature(self, chosen: np.ndarray, kind: int, size: int) -> Lists:
        floats = kind == kernels.FLOATS
        wide = np.empty(0 if floats else size, np.int64)
        narrow = np.empty(size // 4 if floats else 0, np.uint32)
        lengths = np.empty(self._records, np.int64)
        count = kernels.read_feature(
            self._data, self._entries, chosen, kind, wide, narrow, lengths, self.faults
        )
        if kind == kernels.BYTES:
            starts, ends = wide[:count], wide[size // 2 :][:count]
            return Lists(Texts(self._data, starts.reshape(-1, 1), ends.reshape(-1, 1)), lengths)
        values = narrow.view(np.float32) if floats else wide
        return Lists(Numbers(values[:count, None]), lengths)


class TFRecordReader(StreamReader):
    """Reads TFRecords. The first records decide whether each packs several rows."""

    sparse = True
    typed = True

    def _inspect(self) -> list[str]:
        with contextlib.closing(self._records(HEAD_BYTES, 256)) as runs:
            records = next(runs)
        examples = self._examples(records, 64)
        self._kinds = examples.kinds()
        features, _ = examples.read(self._kinds)
        sound = examples.faults == 0
        if not features or not sound.any():
            raise InputError(f"{self.name}, record 1: not a tf.train.Example with features")
        lengths = {name: feature.lengths[sound] for name, feature in features.items()}
        self._columns: dict[bytes, list[str]] = {}
        """The features that have a fixed number of values per row, each a column."""
        sequences = examples.names(sequences=True)
        if twice := sequences & examples.names(sequences=False):
            name = names.quoted(min(twice).decode())
            raise InputError(f"{self.name}: {name} is both in the context and a feature list")
        if sequences and self.hints.config.packed:
            raise InputError(f"{self.name}: a SequenceExample is one row, so unset data.packed")
        self.kinds = {n.decode(): "list" for n in sequences if self._kinds[n] != kernels.FLOATS}
        self._lay_out({n: own for n, own in lengths.items() if n not in sequences}, bool(sequences))
        return [
            column
            for name in sorted(features, key=lambda name: names.natural_order(name.decode()))
            for column in self._columns.get(name, [name.decode()])
        ]

    def _lay_out(self, lengths: dict[bytes, np.ndarray], sequences: bool) -> None:
        """Find how many rows a record packs, and how many columns each feature stands for."""
        trained = set(self.hints.names)
        first = {name: int(counts[0]) for name, counts in lengths.items()}
        packed = False if sequences else self.hints.config.packed
        rows = 1 if packed is False else self._rows_in_record(first, trained)
        last = {name: int(counts[-1]) for name, counts in lengths.items()}
        if packed is None:
            packed = rows > 1 or self._rows_in_record(last, trained) > 1
            alike = all((lengths[name] == count).all() for name, count in first.items())
            if (
                1 < rows < _SURELY_PACKED
                and alike
                and not trained
                and _CRITEO.keys() != first.keys()
            ):
                raise InputError(
                    f"{self.name}: every feature has a multiple of {rows} values, so a record may "
                    f"be {rows} rows, or one row with {rows} labels. Set data.packed=true for the "
                    "first, or data.packed=false for the second"
                )
        self._packed = packed
        for name, count in first.items():
            width, text = count // rows, name.decode()
            separate = self._kinds[name] == kernels.FLOATS or text.lower() in _LABELS
            vector = separate and (lengths[name] == count).all()
            if width == len(_CRITEO.get(name, ())) > 0:
                self._columns[name] = _CRITEO[name]
            elif width > 1 and (self._packed or vector or names.canonical(text) + "_1" in trained):
                self._columns[name] = [f"{text}_{i + 1}" for i in range(width)]
            elif self._packed and width:
                self._columns[name] = [text]
        self._anchor = min(self._columns, key=lambda n: len(self._columns[n]), default=b"")

    def _rows_in_record(self, lengths: dict[bytes, int], trained: set[str]) -> int:
        """Returns the most rows that divide every feature's length, given the known widths."""
        shares = []
        for name, length in lengths.items():
            text, width = names.canonical(name.decode()), 0
            while f"{text}_{width + 1}" in trained and text not in trained:
                width += 1
            if not width and name in _CRITEO and _CRITEO.keys() == lengths.keys():
                width = len(_CRITEO[name])
            shares.append(length // width if width and length % width == 0 else length)
        return int(np.gcd.reduce(shares)) or 1

    def _decoders(self, wanted: Collection[str] | None) -> Iterator[Decode]:
        for records in self._records(2 * BLOCK_BYTES, chunk_rows(2 * len(self._kinds))):
            yield functools.partial(self._decode, records)

    def _starts(self) -> Iterator[Starts]:
        for records in self._records(BLOCK_BYTES, 65_536, verify=False):
            bounds, rows = records.bounds, None
            if self._packed:
                examples = Examples(records.data, bounds, len(self._kinds))
                rows = self._rows(examples.read({self._anchor: self._kinds[self._anchor]})[0])
            end = bounds[-1, 1] + kernels.FOOTER_BYTES
            offsets = np.append(bounds[:, 0] - kernels.HEADER_BYTES, end)
            yield Starts(records.offset + offsets, records.numbers, records.numbers[-1] + 1, rows)

    def _row_start(self, data: bytes) -> int:
        return kernels.find_header(as_bytes(data))

    def _decode_run(self, data: np.ndarray, run: np.ndarray) -> Chunk:
        data, most = as_bytes(data), run["rows"].sum()
        bounds, intact = np.empty((most, 2), np.int64), np.empty(most, bool)
        count, at, _ = kernels.find_records(data, 0, bounds, intact, True)
        self._check_size(at, len(data))
        counts = np.diff(bounds[:count, 0].searchsorted(run["size"].cumsum()), prepend=0)
        chunk = self._decode(
            _Records(data, bounds[:count], intact[:count], numbered(run["line"], counts))
        )
        self._check_size(chunk.rows, most)
        return chunk

    def _rows(self, features: Mapping[bytes, Lists]) -> np.ndarray:
        """Returns how many rows each record packs."""
        return np.maximum(features[self._anchor].lengths // len(self._columns[self._anchor]), 1)

    def _records(
        self, size: int, most: int, verify: bool = True
    ) -> Generator[_Records, None, None]:
        rest, first = np.empty(0, np.uint8), self._first_line
        offset, ended, needed = 0, False, 0
        with self._open() as stream:
            while not ended:
                block = np.empty(max(len(rest) + size, needed), np.uint8)
                block[: len(rest)] = rest
                with self.file.explained(f"record {first} or later"):
                    filled = self._fill(stream, block, len(rest))
                data, ended = as_bytes(block[:filled]), filled < len(block)
                at, count = 0, most
                while count == most:
                    bounds, intact = np.empty((most, 2), np.int64), np.empty(most, bool)
                    count, at, needed = kernels.find_records(data, at, bounds, intact, verify)
                    if count:
                        numbers = np.arange(first, first + count)
                        yield _Records(data, bounds[:count], intact[:count], numbers, offset)
                    first += count
                rest, offset = data[at:], offset + at
                if needed == kernels.BAD_HEADER:
                    raise self._broken(first, "damaged: the checksum of its length is wrong")
                if needed == kernels.TOO_LONG:
                    raise self._broken(first, f"over the limit of {MAX_RECORD_BYTES >> 20} MiB")
        if len(rest):
            raise self._broken(first, "the file is cut off")

    def _broken(self, record: int, cause: str) -> InputError:
        return InputError(f"{self.name}, record {record}: {cause}")

    def _examples(self, records: _Records, features: int) -> Examples:
        if damaged := kernels.damaged_records(*records[:3]):
            raise self._broken(records.numbers[damaged[0]], "damaged: its checksum is wrong")
        return Examples(records.data, records.bounds, features)

    def _decode(self, records: _Records) -> Chunk:
        examples = self._examples(records, len(self._kinds))
        features, others = examples.read(self._kinds)
        if others or (examples.faults == kernels.WRONG_KIND).any():
            # The start of the file lacked some features, or had them only without values.
            known = {name: kind for name, kind in self._kinds.items() if kind}
            examples.faults[examples.faults == kernels.WRONG_KIND] = 0
            features, _ = examples.read(self._kinds | examples.kinds() | known)
        faults = {int(i): _FAULTS[examples.faults[i]] for i in np.flatnonzero(examples.faults)}
        rows = self._rows(features) if self._packed else np.ones(len(records.bounds), np.int64)
        ends = np.cumsum(rows)

        def place(row: int) -> str:
            index = int(np.searchsorted(ends, row, side="right"))
            within = f", row {row - ends[index] + rows[index] + 1}" if self._packed else ""
            return f"record {records.numbers[index]}{within}"

        chunk = Chunk(int(ends[-1]), place)
        for name, feature in features.items():
            if columns := self._columns.get(name):
                misfits = feature.lengths != rows * len(columns)
                for i in np.flatnonzero(misfits).tolist():
                    fault = f"{feature.lengths[i]} values, not {rows[i] * len(columns)}"
                    faults.setdefault(i, f"the feature {names.quoted(name.decode())} has {fault}")
                grid = _as_grid(feature, rows, len(columns), misfits)
                chunk.grids |= {column: (grid, i) for i, column in enumerate(columns)}
            elif self._packed:
                fault = (
                    f"the feature {names.quoted(name.decode())} has values, but none in record 1"
                )
                faults = dict.fromkeys(np.flatnonzero(feature.lengths).tolist(), fault) | faults
                chunk.grids[name.decode()] = all_missing(chunk.rows), 0
            else:
                chunk.grids[name.decode()] = feature, 0
        for index, fault in faults.items():
            chunk.faults |= dict.fromkeys(range(ends[index] - rows[index], ends[index]), fault)
        return chunk


def _as_grid(feature: Lists, rows: np.ndarray, width: int, misfits: np.ndarray) -> Cells:
    """Reshapes a feature into columns. Records of the wrong length get arbitrary values."""
    items = feature.items
    chosen: slice | np.ndarray = slice(None)
    if misfits.any():
        sizes = rows * width
        shifts = np.repeat(feature.offsets - (np.cumsum(sizes) - sizes), sizes)
        chosen = np.minimum(shifts + np.arange(sizes.sum()), len(items) - 1)
        if not len(items):
            return Numbers(np.zeros((rows.sum(), width), np.int64))
    if isinstance(items, Numbers):
        return Numbers(items.values[chosen].reshape(-1, width))
    starts, ends = items.starts[chosen], items.ends[chosen]
    return Texts(items.data, starts.reshape(-1, width), ends.reshape(-1, width))
