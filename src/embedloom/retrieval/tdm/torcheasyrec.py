"""Converts between a catalogue and the arrays of TorchEasyRec's tree files."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedloom.data import ColumnConfig, names
from embedloom.errors import InputError
from embedloom.interop import torcheasyrec
from embedloom.retrieval.catalogue import Catalogue, node_attributes
from embedloom.retrieval.inputs import (
    FeatureTable,
    InteractionsConfig,
    keys_of,
    original_ids,
    read_feature_table,
    refuse_duplicates,
)
from embedloom.retrieval.tdm.tree import MAX_SLOTS, Tree, levels_for

log = logging.getLogger(__name__)


def read_tree(path: Path) -> tuple[Tree, np.ndarray, pa.Array]:
    """The tree in a folder or a `serving_tree`, and its leaves' keys and ids."""
    files = torcheasyrec.read_tree(path)
    keys = keys_of(files.items)
    refuse_duplicates(keys, files.items, f"{files.source}: item")
    ids = original_ids(pa.chunked_array([files.items]), keys, files.string_ids)
    return Tree(files.children, files.depth, files.slots), keys, ids


def read_node_features(folder: Path, config: InteractionsConfig) -> FeatureTable | None:
    """The attributes in a tree's `node_feature`, if it has one.

    TorchEasyRec reads attributes by position, so no column is dropped and their order is kept. The
    first column is the id. Unless the config says otherwise, floats are numbers, and integers are
    categories.
    """
    path = folder / torcheasyrec.FEATURES
    if (source := torcheasyrec.read_feature_schema(folder)) is None:
        return read_feature_table(path, "item", config) if path.is_dir() else None
    id_field, *fields = source
    spellings = names.match(config.items, source.names)
    settings = {spellings.get(name, name): column for name, column in config.items.items()}

    def read(kinds: dict[str, str]) -> FeatureTable:
        for name, kind in kinds.items():
            if (column := settings.get(name, ColumnConfig())).kind is None:
                settings[name] = column.model_copy(update={"kind": kind})
        changed = config.model_copy(update={"item": id_field.name, "items": settings})
        return read_feature_table(path, "item", changed)

    kinds = {f.name: "id" for f in fields if pa.types.is_integer(f.type)}
    table = read(kinds | {f.name: "number" for f in fields if pa.types.is_floating(f.type)})
    settled = {*table.source.names, *(name for name, column in settings.items() if column.kind)}
    if dropped := [f.name for f in fields if f.name not in settled]:
        table = read(dict.fromkeys(dropped, "id"))  # Text that inference would leave out.
    return dataclasses.replace(table, source=source.remove_metadata())


def categories_first(items: FeatureTable) -> FeatureTable:
    """Put an items file's columns in TorchEasyRec's order: the id, categories, and numbers."""
    id_field, *fields = items.source
    numbers = names.match([c.name for c in items.schema.of_kind("number")], items.source.names)
    fields.sort(key=lambda field: field.name in numbers.values())
    return dataclasses.replace(items, source=pa.schema([id_field, *fields]))


def write_tree(catalogue: Catalogue, out: Path, delimiter: str = ",") -> None:
    """Write a new folder of tree files, with `delimiter` between a node's attributes.

    The columns get back the names, order and types that they had in the items' file.
    """
    tree = _with_own_slots(catalogue.tree)
    catalogue = catalogue.arranged(tree, np.arange(tree.num_leaves))
    id_field, attributes = pa.field("item_id", pa.int64()), catalogue.attributes
    if catalogue.source is not None:
        id_field, *fields = catalogue.source
        ours = {
            theirs: name for name, theirs in names.match(attributes, catalogue.source.names).items()
        }
        nothing = pa.nulls(tree.num_leaves, pa.large_string())
        if ignored := [field.name for field in fields if field.name not in ours]:
            log.warning("The run ignores %s, which is written empty", names.listing(ignored))
        attributes = {
            f.name: attributes[ours[f.name]] if f.name in ours else nothing for f in fields
        }
    nodes = node_attributes(dataclasses.replace(catalogue, attributes=attributes))
    if catalogue.source is not None:
        nodes = {name: _as_type(v, catalogue.source.field(name).type) for name, v in nodes.items()}
    torcheasyrec.write_tree(
        out, tree.children, tree.codes, catalogue.ids, nodes, id_field, delimiter
    )


def _as_type(values: pa.Array, wanted: pa.DataType) -> pa.Array:
    """Values that do not fit the type, such as the means of integers, stay as they are."""
    if pa.types.is_floating(values.type) and not pa.types.is_floating(wanted):
        return values
    try:
        # Through text, so that float32's 0.1 becomes 0.1 and not 0.10000000149.
        return values.cast(pa.large_string()).cast(wanted)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return values


def _with_own_slots(tree: Tree) -> Tree:
    """Deepen the tree until each added item, which shares a slot, has a code of its own."""
    ranks = np.arange(tree.num_leaves) - tree.slots.searchsorted(tree.slots)
    extra = levels_for(ranks.max() + 1, tree.children) if ranks.any() else 0
    if tree.children ** (tree.depth + extra) > MAX_SLOTS:
        raise InputError("the tree is too deep for 64-bit codes: run embedloom tree cluster")
    return Tree(tree.children, tree.depth + extra, tree.slots * tree.children**extra + ranks)
