"""Retrieves each user's top items from an exported model."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from embedloom.data import Batch, to_batch
from embedloom.errors import InputError
from embedloom.kernels import checked_device
from embedloom.keys import to_keys
from embedloom.retrieval.catalogue import KeyIndex
from embedloom.retrieval.export import load_for_search
from embedloom.retrieval.interactions import Histories
from embedloom.retrieval.tdm.beam_search import TopK, search
from embedloom.training.devices import explained_memory

_MIN_DEFAULT_BEAM = 400


class Result(NamedTuple):
    """One user's items, best first, under their own ids."""

    ids: list[Any]
    scores: list[float]


class Retriever:
    """Finds each user's top items. It only reads, so threads may share one.

    Args:
        path: A tree's run, or its export.
        device: Where to search.

    Raises:
        InputError: If `path` has no export, or one of its files is damaged.
    """

    def __init__(self, path: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> None:
        self.device = checked_device(device)
        self.export, self._model = load_for_search(Path(path), self.device)
        with explained_memory("It must hold the vector of every node: search on the CPU"):
            self._vectors = torch.from_numpy(self.export.vectors).to(self.device)
        self._ids = self.export.catalogue.ids.to_numpy(zero_copy_only=False)
        self.known_items = KeyIndex(self.export.item_keys)

    def retrieve(
        self,
        history: Iterable[Any],
        features: dict[str, Any] | None = None,
        *,
        top: int = 200,
        beam: int | None = None,
        exclude_seen: bool = False,
    ) -> Result:
        """Find one user's top items.

        Args:
            history: The user's item ids, oldest first. Unknown items are skipped. With an empty
                history, it returns the items that users most often pick first.
            features: The user's features by name, if the model was trained with any.
            top: How many items to return.
            beam: How many nodes to keep on each level: by default twice `top`, and at least 400.
                With a beam as wide as the catalogue, the search is exact.
            exclude_seen: Whether to leave out the items of the history.

        Raises:
            InputError: If `beam` is below `top`, or the features are not the model's.
        """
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
        """Find several users' top items, with the options of `retrieve`.

        Args:
            histories: A history for each user.
            features: A dict of columns, a DataFrame or an Arrow table, with a row per user.

        Returns:
            A result for each user, in order.
        """
        keys = [_history_keys(history) for history in histories]
        bounds = np.cumsum([0, *map(len, keys)])
        lists = pa.LargeListArray.from_arrays(bounds, np.concatenate([bounds[:0], *keys]))
        found = self.search(lists, features, top, beam_width(top, beam), exclude_seen)
        rows = zip(self._ids[found.leaves], found.scores, (found.leaves >= 0).sum(1), strict=True)
        return [
            Result(ids[:count].tolist(), scores[:count].tolist()) for ids, scores, count in rows
        ]

    @torch.no_grad()
    def search(
        self, keys: pa.LargeListArray, features: Any, top: int, beam: int, exclude_seen: bool
    ) -> TopK:
        """As `retrieve_batch`, but from lists of keys to places in the catalogue."""
        bounds = keys.offsets.to_numpy()
        leaves = self.known_items.find(keys.flatten().to_numpy())
        histories = Histories.of(leaves, bounds - bounds[0], None)
        return search(
            self._model.scorer,
            self.export.catalogue.tree,
            self._vectors,
            histories,
            self._model.user_features(self._feature_batch(features, len(keys)), self.device),
            excluded=histories if exclude_seen else None,
            top=top,
            beam=beam,
        )

    def _feature_batch(self, features: Any, rows: int) -> Batch | None:
        schema = self.export.users
        if not schema.columns:
            if features is not None and len(features):
                raise InputError("the model was trained without user features")
            return None
        if features is None:
            raise InputError(
                f"the model needs the user features {[c.name for c in schema.columns]}"
            )
        batch = to_batch(features, schema)
        if len(batch) != rows:
            raise InputError(f"there are {rows} histories, but features for {len(batch)} users")
        return batch


def beam_width(top: int, beam: int | None) -> int:
    """Check `top` and `beam`, and return the beam or its default."""
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}")
    if beam is not None and beam < top:
        raise InputError(f"a beam of {beam} cannot hold the top {top}: widen it, or lower top")
    return beam or max(2 * top, _MIN_DEFAULT_BEAM)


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
