"""Dividing a pass over files among ranks, in parts that do not depend on the number of ranks."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from embedloom.data.prefetch import Workers, default_threads
from embedloom.distributed.collectives import Group

Item = TypeVar("Item")

_MOST_PARTS = 1024
"""Of one file. Stored fingerprints and the order of an epoch depend on it."""


class Part(NamedTuple):
    """Consecutive bytes of a file."""

    file: int
    start: int
    stop: int | None
    """None for the file's last part."""
    size: int


def divide(sizes: Sequence[int], least: int) -> list[Part]:
    """Cuts files of these sizes into parts of at least `least` bytes. A smaller file is one."""
    parts = []
    for file, size in enumerate(sizes):
        count = min(max(size // least, 1), _MOST_PARTS)
        for i in range(count):
            start, stop = size * i // count, size * (i + 1) // count
            parts.append(Part(file, start, stop if stop < size else None, stop - start))
    return parts


def map_parts(work: Callable[[Part], Item], parts: Sequence[Part], group: Group) -> list[Item]:
    """Returns each part's result on all ranks, which each work on some. This is collective."""

    def work_on_own() -> list[Item]:
        own = own_part(np.array([part.size for part in parts]), group)
        with Workers(min(default_threads(), len(own))) as workers:
            return list(workers.map(functools.partial(work, parts[i]) for i in own))

    if len(parts) == 1:  # The others would only wait, and then have to open the file themselves.
        return [group.run(lambda: work(parts[0]))]
    return [result for results in group.run_and_gather(work_on_own) for result in results]


def own_part(sizes: np.ndarray, group: Group) -> np.ndarray:
    """Returns which of some things are this rank's, when each takes a run of about equal size."""
    middles = (sizes.cumsum() - sizes / 2) / max(sizes.sum(), 1)
    return np.flatnonzero(np.minimum(middles * group.size // 1, group.size - 1) == group.rank)
