"""Converts between a catalogue and the arrays of TorchEasyRec's tree files."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from embedloom.errors import InputError
from embedloom.interop import torcheasyrec
from embedloom.interop.torcheasyrec import FEATURES as FEATURES
from embedloom.retrieval.catalogue import Catalogue, node_attributes
from embedloom.retrieval.inputs import keys_of, original_ids, refuse_duplicates
from embedloom.retrieval.tdm.tree import MAX_SLOTS, Tree, levels_for


def read_tree(path: Path) -> tuple[Tree, np.ndarray, pa.Array]:
    """The tree in a folder or a `serving_tree`, and its leaves' keys and ids."""
    files = torcheasyrec.read_tree(path)
    keys = keys_of(files.items)
    refuse_duplicates(keys, files.items, f"{files.source}: item")
    ids = original_ids(pa.chunked_array([files.items]), keys, files.string_ids)
    return Tree(files.children, files.depth, files.slots), keys, ids


def write_tree(catalogue: Catalogue, out: Path, delimiter: str = ",") -> None:
    """Write a new folder of tree files, with `delimiter` between a node's attributes."""
    tree = _with_own_slots(catalogue.tree)
    catalogue = catalogue.arranged(tree, np.arange(tree.num_leaves))
    attributes, id_field = node_attributes(catalogue), pa.field("item_id", pa.int64())
    torcheasyrec.write_tree(
        out, tree.children, tree.codes, catalogue.ids, attributes, id_field, delimiter
    )


def _with_own_slots(tree: Tree) -> Tree:
    """Deepen the tree until each added item, which shares a slot, has a code of its own."""
    ranks = np.arange(tree.num_leaves) - tree.slots.searchsorted(tree.slots)
    extra = levels_for(ranks.max() + 1, tree.children) if ranks.any() else 0
    if tree.children ** (tree.depth + extra) > MAX_SLOTS:
        raise InputError("the tree is too deep for 64-bit codes: run embedloom tree cluster")
    return Tree(tree.children, tree.depth + extra, tree.slots * tree.children**extra + ranks)
