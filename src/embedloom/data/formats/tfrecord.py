"""TFRecord files of `tf.train.Example`, with one row in a record or many packed together."""

import contextlib
import functools
from collections.abc import Collection, Generator, Iterator
from typing import NamedTuple

import numpy as np

from embedloom.data import names
from embedloom.data.cells import Cells, Chunk, Lists, Numbers, Texts, all_missing
from embedloom.data.formats import example, framing
from embedloom.data.formats.features import Examples
from embedloom.data.formats.reader import Decode
from embedloom.data.formats.streams import HEAD_BYTES, StreamReader
from embedloom.data.limits import BLOCK_BYTES, MAX_RECORD_BYTES, chunk_rows
from embedloom.errors import InputError
from embedloom.keys.loads import as_bytes

_CRITEO = {b"dense_feature": names.CRITEO_COUNTS, b"sparse_feature": names.CRITEO_IDS}
_FAULTS = {
    example.MALFORMED: "not a valid tf.train.Example",
    example.WRONG_KIND: "a feature has another type than earlier in the file",
}


class _Records(NamedTuple):
    data: np.ndarray
    bounds: np.ndarray
    intact: np.ndarray
    first: int


class TFRecordReader(StreamReader):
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
            raise InputError(f"{self.file.name}, record 1: not a tf.train.Example with features")
        lengths = {name: feature.lengths[sound] for name, feature in features.items()}
        self._columns: dict[bytes, list[str]] = {}
        """The features that have a fixed number of values per row, each a column."""
        self._lay_out(lengths)
        return [
            column
            for name in sorted(features, key=lambda name: names.natural_order(_text(name)))
            for column in self._columns.get(name, [_text(name)])
        ]

    def _lay_out(self, lengths: dict[bytes, np.ndarray]) -> None:
        """Find how many rows a record packs, and how many columns each feature stands for."""
        trained = set(self.hints.names)
        first = {name: int(counts[0]) for name, counts in lengths.items()}
        rows = self._rows_in_record(first, trained)
        last = {name: int(counts[-1]) for name, counts in lengths.items()}
        self._packed = rows > 1 or self._rows_in_record(last, trained) > 1
        for name, count in first.items():
            width, text = count // rows, _text(name)
            vector = self._kinds[name] == example.FLOATS and (lengths[name] == count).all()
            if width == len(_CRITEO.get(name, ())) > 0:
                self._columns[name] = _CRITEO[name]
            elif width > 1 and (self._packed or vector or names.canonical(text) + "_1" in trained):
                self._columns[name] = [f"{text}_{i + 1}" for i in range(width)]
            elif self._packed and width:
                self._columns[name] = [text]
        self._anchor = min(self._columns, key=lambda n: len(self._columns[n]), default=b"")

    def _rows_in_record(self, lengths: dict[bytes, int], trained: set[str]) -> int:
        """As many as its features' lengths allow, given the widths that are known."""
        shares = []
        for name, length in lengths.items():
            text, width = names.canonical(_text(name)), 0
            while f"{text}_{width + 1}" in trained and text not in trained:
                width += 1
            if not width and name in _CRITEO and _CRITEO.keys() == lengths.keys():
                width = len(_CRITEO[name])
            shares.append(length // width if width and length % width == 0 else length)
        return int(np.gcd.reduce(shares)) or 1

    def _decoders(self, wanted: Collection[str] | None) -> Iterator[Decode]:
        for records in self._records(2 * BLOCK_BYTES, chunk_rows(2 * len(self._kinds))):
            yield functools.partial(self._decode, records)

    def _records(self, size: int, most: int) -> Generator[_Records, None, None]:
        rest, first, ended, needed = np.empty(0, np.uint8), 1, False, 0
        with self._open() as stream:
            while not ended:
                block = np.empty(max(len(rest) + size, needed), np.uint8)
                block[: len(rest)] = rest
                with self.file.blamed(f"record {first} or later"):
                    filled = self._fill(stream, block, len(rest))
                data, ended = as_bytes(block[:filled]), filled < len(block)
                at, count = 0, most
                while count == most:
                    bounds, intact = np.empty((most, 2), np.int64), np.empty(most, bool)
                    count, at, needed = framing.find_records(data, at, bounds, intact)
                    if count:
                        yield _Records(data, bounds[:count], intact[:count], first)
                    first += count
                rest = data[at:]
                if needed == framing.BAD_HEADER:
                    raise self._broken(first, "damaged: the checksum of its length is wrong")
                if needed == framing.TOO_LONG:
                    raise self._broken(first, f"over the limit of {MAX_RECORD_BYTES >> 20} MiB")
        if len(rest):
            raise self._broken(first, "the file is cut off")

    def _broken(self, record: int, cause: str) -> InputError:
        return InputError(f"{self.file.name}, record {record}: {cause}")

    def _examples(self, records: _Records, features: int) -> Examples:
        if damaged := framing.damaged_records(*records[:3]):
            raise self._broken(records.first + damaged[0], "damaged: its checksum is wrong")
        return Examples(records.data, records.bounds, features)

    def _decode(self, records: _Records) -> Chunk:
        examples = self._examples(records, len(self._kinds))
        features, others = examples.read(self._kinds)
        if others or (examples.faults == example.WRONG_KIND).any():
            # The start of the file lacked some features, or had them only without values.
            known = {name: kind for name, kind in self._kinds.items() if kind}
            examples.faults[examples.faults == example.WRONG_KIND] = 0
            features, _ = examples.read(self._kinds | examples.kinds() | known)
        faults = {int(i): _FAULTS[examples.faults[i]] for i in np.flatnonzero(examples.faults)}
        rows = np.ones(len(records.bounds), np.int64)
        if self._packed:
            rows = np.maximum(features[self._anchor].lengths // len(self._columns[self._anchor]), 1)
        ends = np.cumsum(rows)

        def place(row: int) -> str:
            index = int(np.searchsorted(ends, row, side="right"))
            within = f", row {row - ends[index] + rows[index] + 1}" if self._packed else ""
            return f"record {records.first + index}{within}"

        chunk = Chunk(int(ends[-1]), place)
        for name, feature in features.items():
            if columns := self._columns.get(name):
                misfits = feature.lengths != rows * len(columns)
                for i in np.flatnonzero(misfits).tolist():
                    fault = f"{feature.lengths[i]} values, not {rows[i] * len(columns)}"
                    faults.setdefault(i, f"the feature {names.quoted(_text(name))} has {fault}")
                grid = _as_grid(feature, rows, len(columns), misfits)
                chunk.grids |= {column: (grid, i) for i, column in enumerate(columns)}
            elif self._packed:
                fault = f"the feature {names.quoted(_text(name))} has values, but none in record 1"
                faults = dict.fromkeys(np.flatnonzero(feature.lengths).tolist(), fault) | faults
                chunk.grids[_text(name)] = all_missing(chunk.rows), 0
            else:
                chunk.grids[_text(name)] = feature, 0
        for index, fault in faults.items():
            chunk.faults |= dict.fromkeys(range(ends[index] - rows[index], ends[index]), fault)
        return chunk


def _text(name: bytes) -> str:
    return name.decode(errors="replace")


def _as_grid(feature: Lists, rows: np.ndarray, width: int, misfits: np.ndarray) -> Cells:
    """The rows of records with the wrong number of values get arbitrary ones."""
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
