"""Each user's top items, from Python."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from embedloom.errors import InputError
from embedloom.kernels import checked_device
from embedloom.keys import to_keys
from embedloom.retrieval.exports import TreeExport
from embedloom.retrieval.searcher import Searcher, checked_beam


class Result(NamedTuple):
    """One user's items, best first, under their own ids."""

    ids: list[Any]
    scores: list[float]


class Retriever:
    """Opens a run or its export, to search on `device`. It only reads, so threads may share one."""

    def __init__(self, path: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> None:
        self._searcher = Searcher(TreeExport.open(Path(path)), checked_device(device))
        self._ids = self._searcher.export.catalogue.ids.to_numpy(zero_copy_only=False)

    def retrieve(
        self,
        history: Iterable[Any],
        features: dict[str, Any] | None = None,
        *,
        top: int = 200,
        beam: int | None = None,
        exclude_seen: bool = False,
    ) -> Result:
        """For one user, whose `history` is oldest first. Unknown items in it are passed over."""
        columns = None if features is None else {k: [v] for k, v in features.items()}
        return self.retrieve_batch(
            [history], columns, top=top, beam=beam, exclude_seen=exclude_seen
        )[0]

    def retrieve_batch(
        self,
        histories: Iterable[Iterable[Any]],
        features: Any = None,
        *,
        top: int = 200,
        beam: int | None = None,
        exclude_seen: bool = False,
    ) -> list[Result]:
        """`features` is a dict of columns, a DataFrame or an Arrow table, with a row per user."""
        keys = [_history_keys(history) for history in histories]
        bounds = np.cumsum([0, *map(len, keys)])
        lists = pa.LargeListArray.from_arrays(bounds, np.concatenate([bounds[:0], *keys]))
        found = self._searcher.search(lists, features, top, checked_beam(top, beam), exclude_seen)
        rows = zip(self._ids[found.leaves], found.scores, (found.leaves >= 0).sum(1), strict=True)
        return [
            Result(ids[:count].tolist(), scores[:count].tolist()) for ids, scores, count in rows
        ]


def _history_keys(history: Any) -> np.ndarray:
    if isinstance(history, str | bytes) or not isinstance(history, Iterable):
        raise InputError(f"a history is a list of item ids, not {history!r}")
    sized = history if hasattr(history, "__getitem__") else list(history)
    if isinstance(sized, list) and set(map(type, sized)) <= {int}:
        with contextlib.suppress(OverflowError):
            return np.array(sized, np.int64)
    keys = to_keys(sized).numpy()
    if keys.ndim != 1:
        raise InputError("a history is a flat list of item ids. For several, use retrieve_batch")
    return keys
