"""Retrieves each user's top items from an exported model."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from embedloom.checkpoint.export import Export
from embedloom.data import Batch, to_batch
from embedloom.errors import InputError
from embedloom.kernels import checked_device
from embedloom.kernels.transfers import send
from embedloom.keys import to_keys
from embedloom.retrieval.catalogue import KeyIndex
from embedloom.retrieval.export import load_for_search
from embedloom.retrieval.filters import Filters, Where
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.inputs import seconds_of
from embedloom.retrieval.scorers.dot_product import DotProductScorer
from embedloom.retrieval.search import cells_of, encode, search
from embedloom.retrieval.tdm.beam_search import TopK
from embedloom.retrieval.tdm.tree import LeafSubset
from embedloom.training.devices import explained_memory

Ids = Iterable[Any]
Times = Iterable[Any]

_MOST_EXCLUDED_PER_USER = 1000
"""A longer `exclude` is cheaper as a filter that all users share."""


class Query(NamedTuple):
    """The options of a search, checked, with items as leaves."""

    top: int
    beam: int | None
    exclude_seen: bool
    allowed: LeafSubset | None
    excluded: np.ndarray


class Result(NamedTuple):
    """One user's items, best first, under their own ids."""

    ids: list[Any]
    scores: list[float]


class Retriever:
    """Finds each user's top items. It only reads, so threads may share one.

    Args:
        path: A tree's run, its export, or a store.
        device: Where to search.

    Raises:
        InputError: If `path` has no export, or one of its files is damaged.
    """

    def __init__(
        self, path: str | os.PathLike[str] | Export, *, device: str | torch.device = "cpu"
    ) -> None:
        self.device = checked_device(device)
        self.export, self._model = load_for_search(path, self.device)
        with explained_memory("It must hold the vector of every node: search on the CPU"):
            self._vectors = torch.from_numpy(self.export.vectors).to(self.device)
        self._ids = self.export.catalogue.ids.to_numpy(zero_copy_only=False)
        self._tree, self._filters = self.export.catalogue.tree, Filters(self.export.catalogue)
        self.known_items = KeyIndex(self.export.item_keys)

    def retrieve(
        self,
        history: Ids,
        features: dict[str, Any] | None = None,
        *,
        top: int = 200,
        beam: int | None = None,
        exclude_seen: bool = False,
        allow: Ids | None = None,
        exclude: Ids | None = None,
        where: Where | None = None,
        times: Times | None = None,
        now: Any = None,
    ) -> Result:
        """Find one user's top items among those that pass all the filters.

        Args:
            history: The user's item ids, oldest first. Unknown items are skipped. With an empty
                history, it returns the items that users most often pick first.
            features: The user's features by name, if the model was trained with any.
            top: How many items to return.
            beam: How many nodes to keep on each level. By default every item is scored where
                that is as fast. Otherwise it is twice `top` and at least 400, and wider with a
                filter.
            exclude_seen: Whether to leave out the items of the history.
            allow: The only items that may be returned.
            exclude: Items to leave out.
            where: Conditions on the items' attributes, such as `{"genres": "Horror"}`. A list
                stands for any of its values, and a dict has operators: `{"price": {"<": 20}}`.
            times: When each item of the history happened: datetimes, ISO 8601 text, or numbers
                since 1970. A model that was fitted on a log with times does better with them.
            now: The time of this request.

        Raises:
            InputError: If `beam` is below `top`, the features are not the model's, or a condition
                does not fit the attributes.
        """
        return self.retrieve_batch(
            [history],
            _one_row(features),
            top=top,
            beam=beam,
            exclude_seen=exclude_seen,
            allow=allow,
            exclude=exclude,
            where=where,
            times=None if times is None else [times],
            now=now,
        )[0]

    def retrieve_batch(
        self,
        histories: Iterable[Ids],
        features: Any = None,
        *,
        top: int = 200,
        beam: int | None = None,
        exclude_seen: bool = False,
        allow: Ids | None = None,
        exclude: Ids | None = None,
        where: Where | None = None,
        times: Iterable[Times] | None = None,
        now: Any = None,
    ) -> list[Result]:
        """Find several users' top items, with the options of `retrieve`. All share the filters.

        Args:
            histories: A history for each user.
            features: A dict of columns, a DataFrame or an Arrow table, with a row per user.
            times: A list of times for each user.
            now: One time, or one for each user.

        Returns:
            A result for each user, in order.
        """
        query = self.query(
            top,
            beam,
            exclude_seen,
            None if allow is None else _keys(allow, "allow"),
            None if exclude is None else _keys(exclude, "exclude"),
            where,
        )
        keys = _lists(histories)
        found = self.search(keys, features, query, *self._seconds(keys, times, now))
        rows = zip(self._ids[found.leaves], found.scores, (found.leaves >= 0).sum(1), strict=True)
        return [
            Result(ids[:count].tolist(), scores[:count].tolist()) for ids, scores, count in rows
        ]

    @torch.no_grad()
    def score(
        self,
        history: Ids,
        items: Ids,
        features: dict[str, Any] | None = None,
        *,
        times: Times | None = None,
        now: Any = None,
    ) -> np.ndarray:
        """Score the given items for one user, as `retrieve` would.

        Returns:
            A float32 score for each item, in order. It is NaN for an item that the model lacks.
        """
        leaves = self.known_items.find(_keys(items, "items"))
        distinct, places = np.unique(leaves.clip(min=0), return_inverse=True)
        [(_, recent, user)] = self._encode(
            [history], _one_row(features), None if times is None else [times], now
        )
        if not len(leaves):
            return np.empty(0, np.float32)
        vectors = self._vectors[send(distinct + self._tree.first_leaf, self.device)]
        visited = cells_of(recent, distinct, len(distinct), self.device)
        scores = self._model.scorer.score_items(user, vectors, visited)[0].cpu().numpy()
        return np.where(leaves >= 0, scores[places], np.nan)

    def item_vectors(self) -> tuple[list[Any], np.ndarray]:
        """Return the items' ids, and their vectors as float32 [items, dim]."""
        return self._ids.tolist(), np.array(self.export.item_vectors[: len(self._ids)])

    @torch.no_grad()
    def user_vectors(
        self,
        histories: Iterable[Ids],
        features: Any = None,
        *,
        times: Iterable[Times] | None = None,
        now: Any = None,
    ) -> np.ndarray:
        """Return float32 [users, dim], for the arguments of `retrieve_batch`.

        The dot product with an item's vector is that item's score, unless the history has the
        item. So a search by inner product gives the results of `exclude_seen=True`.

        Raises:
            InputError: If the scorer is `window`, whose score is not a dot product.
        """
        if not isinstance(self._model.scorer, DotProductScorer):
            raise InputError("the window scorer has no user vectors: use retrieve or score")
        parts = [users for _, _, users in self._encode(histories, features, times, now)]
        return torch.cat([self._vectors[:0], *parts]).cpu().numpy()

    def query(
        self,
        top: int,
        beam: int | None,
        exclude_seen: bool,
        allow: np.ndarray | None,
        exclude: np.ndarray | None,
        where: Where | None,
    ) -> Query:
        """Check the options of `retrieve`, whose items are keys here, and apply the filters."""
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}")
        if beam is not None and beam < top:
            raise InputError(f"a beam of {beam} cannot hold the top {top}: widen it, or lower top")
        allowed, excluded = self._filters.allowed(allow, where), np.empty(0, np.int64)
        if exclude is not None:
            excluded = self.export.catalogue.index.find(exclude)
            excluded = excluded[excluded >= 0]
        if len(excluded) > _MOST_EXCLUDED_PER_USER:
            leaves = np.arange(len(self._ids)) if allowed is None else allowed.leaves
            allowed = LeafSubset(self._tree, leaves[~np.isin(leaves, excluded)])
            excluded = excluded[:0]
        return Query(top, beam, exclude_seen, allowed, excluded)

    @torch.no_grad()
    def search(
        self,
        keys: pa.LargeListArray,
        features: Any,
        query: Query,
        times: np.ndarray | None = None,
        now: np.ndarray | float = np.nan,
    ) -> TopK:
        """As `retrieve_batch`, but from lists of keys and seconds to places in the catalogue."""
        histories = self._histories(keys, times, now)
        excluded = histories if query.exclude_seen else None
        if len(query.excluded):
            excluded = (excluded or histories.latest(0)).extended(query.excluded)
        return search(
            self._model.scorer,
            self._tree,
            self._vectors,
            histories,
            self._features(features, len(keys)),
            excluded=excluded,
            top=query.top,
            beam=query.beam,
            allowed=query.allowed,
        )

    def _encode(
        self, lists: Iterable[Ids], features: Any, times: Iterable[Times] | None, now: Any
    ) -> Iterator[tuple[slice, Histories, Tensor]]:
        scorer, keys = self._model.scorer, _lists(lists)
        histories = self._histories(keys, *self._seconds(keys, times, now))
        encoded = self._features(features, len(keys))
        return encode(
            scorer, self._tree, self._vectors, histories, encoded, scorer.users_per_search
        )

    def _seconds(
        self, keys: pa.LargeListArray, times: Iterable[Times] | None, now: Any
    ) -> tuple[np.ndarray | None, np.ndarray | float]:
        """The events' times, end to end, and the requests'."""
        if times is None:
            if now is not None:
                raise InputError("now needs the times of the history's items too")
            return None, np.nan
        given = list(times) if _is_list(times) else [times]
        if not all(map(_is_list, given)):
            raise InputError("times is a list with a time for each item of the history")
        lists = [list(own) for own in given]
        if list(map(len, lists)) != np.diff(keys.offsets).tolist():
            raise InputError("times needs one time for each item of the history")
        moments = list(now) if _is_list(now) else [now]
        if len(moments) not in (1, len(keys)):
            raise InputError(f"there are {len(keys)} histories, but now has {len(moments)} times")
        time_format = self.export.config.data.time_format
        events = [time for own in lists for time in own]
        return _parsed(events, time_format), _parsed(moments, time_format)

    def _histories(
        self, keys: pa.LargeListArray, times: np.ndarray | None, now: np.ndarray | float
    ) -> Histories:
        bounds = keys.offsets.to_numpy()
        leaves = self.known_items.find(keys.flatten().to_numpy())
        return Histories.of(leaves, bounds - bounds[0], None, times, now)

    def _features(self, features: Any, rows: int) -> Tensor | None:
        return self._model.user_features(self._feature_batch(features, rows), self.device)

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


def _one_row(features: dict[str, Any] | None) -> dict[str, list[Any]] | None:
    return None if features is None else {name: [value] for name, value in features.items()}


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _parsed(times: list[Any], time_format: str | None) -> np.ndarray:
    # Arrow lacks some of NumPy's units, such as minutes.
    times = [own.astype("M8[s]") if isinstance(own, np.datetime64) else own for own in times]
    try:
        array = pa.array(times, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"times are all numbers, all datetimes or all text: {error}") from None
    return seconds_of(array, time_format if pa.types.is_string(array.type) else None)


def _lists(histories: Iterable[Ids]) -> pa.LargeListArray:
    keys = [_keys(history, "a history") for history in histories]
    bounds = np.cumsum([0, *map(len, keys)])
    return pa.LargeListArray.from_arrays(bounds, np.concatenate([bounds[:0], *keys]))


def _keys(ids: Any, what: str) -> np.ndarray:
    if not _is_list(ids):
        raise InputError(f"{what} is a list of item ids, not {ids!r}")
    sized = ids if hasattr(ids, "__getitem__") else list(ids)
    if isinstance(sized, list) and set(map(type, sized)) <= {int}:
        with contextlib.suppress(OverflowError):
            return np.array(sized, np.int64)
    keys = to_keys(sized).numpy()
    if keys.ndim != 1:
        advice = ". For several, use retrieve_batch" if what == "a history" else ""
        raise InputError(f"{what} is a flat list of item ids{advice}")
    return keys
