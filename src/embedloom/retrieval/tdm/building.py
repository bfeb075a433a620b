"""Builds the tree that training starts from."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.errors import InputError
from embedloom.retrieval.catalogue import Catalogue, concat_ids, forward_fill
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.datasets import split
from embedloom.retrieval.defaults import plan_validation
from embedloom.retrieval.inputs import NO_COLUMNS, FeatureTable, Interactions
from embedloom.retrieval.tdm import torcheasyrec
from embedloom.retrieval.tdm.clustering import cluster, cooccurrence_vectors
from embedloom.retrieval.tdm.tree import Tree

log = logging.getLogger(__name__)


def first_tree(
    config: RetrievalConfig,
    events: Interactions | None,
    described: FeatureTable | None,
    given: Path | None,
) -> Catalogue:
    """Take the given tree, or cluster the items that occur together, or else sort by category.

    Args:
        config: The run's config.
        events: The log, if there is one.
        described: Items and their attributes.
        given: A folder of TorchEasyRec's tree files.

    Raises:
        InputError: If none of the three is given, or one cannot be read.
    """
    if given is not None:
        tree, keys, ids = torcheasyrec.read_tree(given)
        described = described or torcheasyrec.read_node_features(given, config.data)
        if described is None:
            log.info("Attributes in node_table.txt have no names. To use them, add --items")
        return _catalogue(tree, keys, ids, described)

    sources = [] if events is None else [(events.item_keys, events.item_ids)]
    sources += [] if described is None else [(described.keys, described.ids)]
    if not sources:
        raise InputError("a tree is made from --data, --items or --tree: give at least one")
    keys, firsts = np.unique(np.concatenate([keys for keys, _ in sources]), return_index=True)
    if not len(keys):
        raise InputError("the log has no items")
    ids = concat_ids([ids for _, ids in sources]).take(firsts)
    even = Tree.even(len(keys), config.tree.children)
    catalogue = _catalogue(even, keys, ids, described)
    catalogue = catalogue.arranged(even, _order_by_category(ids, catalogue.attributes))
    if events is None:
        return catalogue

    users = split(events.events, catalogue.keys, config.data.holdout)[0]
    if validation := plan_validation(config, users):
        users = users.without(validation.targets)
    vectors = cooccurrence_vectors(users, users.counts, config.tables.dim, config.seed)
    if catalogue.attributes:
        # An item without events goes with the one before it, which has its categories if any has.
        vectors = vectors[forward_fill(np.count_nonzero(vectors, axis=1) > 0)]
    return catalogue.arranged(*cluster(vectors, config.tree.children, config.seed))


def _catalogue(
    tree: Tree, keys: np.ndarray, ids: pa.Array, items: FeatureTable | None
) -> Catalogue:
    if items is None:
        return Catalogue(tree, keys, ids, NO_COLUMNS, {})
    if lacking := pc.index_in(keys, pa.array(items.keys)).null_count:
        log.warning("%s items have no row of attributes, which read as missing", f"{lacking:,}")
    return Catalogue(tree, keys, ids, items.schema, items.rows_for(keys), items.source)


def _order_by_category(ids: pa.Array, values: Mapping[str, pa.Array]) -> np.ndarray:
    """Sort by each category in turn, and then by id."""
    columns = [*(c for c in values.values() if not pa.types.is_floating(c.type)), ids]
    table = pa.table({str(number): column for number, column in enumerate(columns)})
    order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
    return order.to_numpy().astype(np.int64)
