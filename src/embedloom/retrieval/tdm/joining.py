"""Gives the new items of a log their places in a tree, and keeps the tree balanced."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.retrieval.catalogue import Catalogue, Items, KeyIndex, concat_ids
from embedloom.retrieval.inputs import FeatureTable, original_ids
from embedloom.retrieval.sequences import Sequences
from embedloom.retrieval.tdm.similarity import alike


def with_new_items(
    catalogue: Catalogue,
    events: Sequences,
    logged: tuple[np.ndarray, pa.Array],
    described: FeatureTable | None,
    holdout: int,
    removed: np.ndarray,
) -> Catalogue:
    """Add the items that the tree lacks. With none, it returns `catalogue` itself.

    A new item goes beside the known item that it follows or precedes most often, or else beside
    one with like attributes.

    Args:
        catalogue: The present tree.
        events: The events of `Interactions`.
        logged: The keys and the ids of the items that may join.
        described: Items and their attributes. They join too, with or without events.
        holdout: How many of each user's last events must have no say.
        removed: The keys of items that were removed, and so stay out.
    """
    keys, ids = logged
    if described is not None:
        keys, ids = np.append(keys, described.keys), concat_ids([ids, described.ids])
    keys, firsts = np.unique(keys, return_index=True)
    is_new = (catalogue.index.find(keys) < 0) & ~np.isin(keys, removed)
    if not is_new.any():
        return catalogue
    keys, ids = keys[is_new], ids.take(firsts[is_new])
    if pa.types.is_integer(catalogue.ids.type):  # Else numbers in text would make all ids text.
        ids = original_ids(pa.chunked_array([ids]), keys, pa.types.is_integer(ids.type))
    values = {name: pa.nulls(len(keys), own.type) for name, own in catalogue.attributes.items()}
    values = described.rows_for(keys) if described else values
    beside = _companions(catalogue, events, KeyIndex(keys), len(keys), holdout)
    if described and values and len(rows := np.flatnonzero(beside < 0)):
        own = {name: column.take(rows) for name, column in values.items()}
        found = alike(catalogue.schema, catalogue.attributes, own)
        beside[rows] = [leaves[0] if len(leaves) else -1 for leaves in found]
    rows = np.flatnonzero(beside < 0)
    beside[rows] = np.arange(len(rows)) * len(catalogue.keys) // max(1, len(rows))
    longer = catalogue.inserted(Items(keys, ids, values), beside)
    return replace(longer, tree=longer.tree.balanced())


def with_attributes(catalogue: Catalogue, described: FeatureTable) -> Catalogue:
    """Give the listed items their attributes. With no change, it returns `catalogue` itself."""
    is_listed = np.isin(catalogue.keys, described.keys)
    newer = described.rows_for(catalogue.keys)
    merged = {k: pc.if_else(is_listed, newer[k], old) for k, old in catalogue.attributes.items()}
    return catalogue if merged == catalogue.attributes else replace(catalogue, attributes=merged)


def _companions(
    catalogue: Catalogue, events: Sequences, new: KeyIndex, count: int, holdout: int
) -> np.ndarray:
    """For each new item, the leaf that is most often next to it, for that leaf's popularity."""
    size = len(catalogue.keys)
    pairs, times, popularity = np.empty(0, np.int64), np.empty(0), np.zeros(size)
    for _, block, bounds in events.blocks():
        owners = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        counted = np.arange(len(block)) < bounds[owners + 1] - holdout
        leaves, rows = catalogue.index.find(block["key"]), new.find(block["key"])
        known, fresh = (np.flatnonzero(counted & (own >= 0)) for own in (leaves, rows))
        if not len(known):
            continue
        np.add.at(popularity, leaves[known], 1)
        after = known.searchsorted(fresh)
        near, fresh = known.take(np.append(after - 1, after), mode="clip"), np.tile(fresh, 2)
        found = (rows[fresh] * size + leaves[near])[owners[near] == owners[fresh]]
        pairs, places = np.unique(np.append(pairs, found), return_inverse=True)
        times = np.bincount(places, np.append(times, np.ones(len(found)))).astype(float)
    rows, leaves = np.divmod(pairs, size)
    order = np.argsort(times / np.sqrt(popularity[leaves]), kind="stable")
    beside = np.full(count, -1)
    beside[rows[order]] = leaves[order]  # The last write stands.
    return beside
