"""Sorting more records than fit in memory into groups that do."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

# The size that a group aims for. Working on one takes a few times as much memory.
GROUP_BYTES = 24 << 20


def group_rows(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each group that occurs, with the positions where it does."""
    order = np.argsort(groups, kind="stable")
    present, starts = np.unique(groups[order], return_index=True)
    return zip(present.tolist(), np.split(order, starts)[1:], strict=True)


class Spill:
    """Records in scratch files, one file for each group. They keep their order within a group."""

    def __init__(self, scratch: Path, dtype: np.dtype) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._dtype = dtype

    def add(self, groups: np.ndarray, records: np.ndarray) -> None:
        for group, rows in group_rows(groups):
            with (self._folder / str(group)).open("ab") as stream:
                stream.write(records.take(rows).data)

    def pop(self, group: int) -> np.ndarray:
        path = self._folder / str(group)
        if not path.exists():
            return np.empty(0, self._dtype)
        records = np.fromfile(path, self._dtype)
        path.unlink()
        return records
