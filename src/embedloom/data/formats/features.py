"""The features of a run of `tf.train.Example` records."""

from collections.abc import Mapping

import numpy as np

from embedloom.data.cells import Lists, Numbers, Texts
from embedloom.data.formats import example
from embedloom.data.limits import MAX_COLUMNS
from embedloom.keys.loads import as_bytes

_ENTRY_FIELDS = 7


class Examples:
    """Parses the records' outlines at once, and the values of a feature when it is asked for."""

    def __init__(self, data: np.ndarray, bounds: np.ndarray, features: int) -> None:
        """`bounds` has the start and end of each record; `features` is a guess at their number."""
        self._data = data
        self._records = len(bounds)
        self.faults = np.zeros(len(bounds), np.int64)
        entries = np.empty((len(bounds) * features, _ENTRY_FIELDS), np.int64)
        count = example.find_entries(data, bounds, entries, self.faults)
        if count > len(entries):
            if count > len(bounds) * MAX_COLUMNS:
                raise OSError(f"a record has more than {MAX_COLUMNS:,} features")
            entries = np.empty((count, _ENTRY_FIELDS), np.int64)
            example.find_entries(data, bounds, entries, self.faults)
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

    def read(self, kinds: Mapping[bytes, int]) -> tuple[dict[bytes, Lists], bool]:
        """Each record's values of the given features, and whether there are other features."""
        names = list(kinds)
        chosen = np.full((len(names), self._records), -1, np.int64)
        joined, table = as_bytes(b"".join(names)), example.name_table(names)
        unknown = example.match_entries(self._data, self._entries, joined, table, chosen)
        sizes = np.append(self._entries[:, 4] - self._entries[:, 3], 0)[chosen].sum(axis=1)
        features = {
            name: self._feature(chosen[i], kinds[name], sizes[i]) for i, name in enumerate(names)
        }
        return features, unknown >= 0

    def _feature(self, chosen: np.ndarray, kind: int, size: int) -> Lists:
        floats = kind == example.FLOATS
        wide = np.empty(0 if floats else size, np.int64)
        narrow = np.empty(size // 4 if floats else 0, np.uint32)
        lengths = np.empty(self._records, np.int64)
        count = example.read_feature(
            self._data, self._entries, chosen, kind, wide, narrow, lengths, self.faults
        )
        if kind == example.BYTES:
            starts, ends = wide[:count], wide[size // 2 :][:count]
            return Lists(Texts(self._data, starts.reshape(-1, 1), ends.reshape(-1, 1)), lengths)
        values = narrow.view(np.float32) if floats else wide
        return Lists(Numbers(values[:count, None]), lengths)
