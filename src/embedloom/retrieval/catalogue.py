"""The catalogue: a tree with its items and their attributes, and the file that holds it."""

import base64
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from embedloom.data import Schema
from embedloom.errors import InputError
from embedloom.retrieval.tdm.tree import MAX_SLOTS, Tree
from embedloom.storage import explained, refuse_newer, write_bytes

TREE_FILE = "tree.parquet"
VERSION = 2
_METADATA, _CHECKSUM = b"embedloom.tree", b"embedloom.xxh3"
_BLANK_CHECKSUM = b"?" * 16
_ATTRIBUTE = "attribute."
_REMOVED_SLOT = -1


class KeyIndex:
    """Finds keys in a non-empty array of distinct keys."""

    def __init__(self, keys: np.ndarray) -> None:
        self._order = np.argsort(keys)
        self._sorted = keys[self._order]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's position, or -1."""
        places = self._sorted[:-1].searchsorted(keys)
        return np.where(self._sorted[places] == keys, self._order[places], -1)


class Items(NamedTuple):
    """Some items, with the columns of a `Catalogue`."""

    keys: np.ndarray
    ids: pa.Array
    attributes: dict[str, pa.Array]

    def take(self, rows: np.ndarray) -> "Items":
        taken = {name: column.take(rows) for name, column in self.attributes.items()}
        return Items(self.keys[rows], self.ids.take(rows), taken)

    def then(self, more: "Items | None") -> "Items":
        """These items, and `more` after them."""
        if more is None or not len(more.keys):
            return self
        joined = {k: pa.concat_arrays([v, more.attributes[k]]) for k, v in self.attributes.items()}
        return Items(np.append(self.keys, more.keys), concat_ids([self.ids, more.ids]), joined)


@dataclass(frozen=True, eq=False)
class Catalogue:
    """The items at the leaves of a tree. Each array has an entry per leaf."""

    tree: Tree
    keys: np.ndarray
    ids: pa.Array
    """The items as the user knows them."""
    schema: Schema
    attributes: dict[str, pa.Array]
    source: pa.Schema | None = None
    """The items file's id column and then its attributes, with the file's names and types."""
    run_config: dict[str, Any] | None = None
    """In a run, the config that the tree was made under, so that both change in one write."""
    removed: Items | None = None
    """The items that were taken out, so that they stay out until they are added again."""
    lists_removed: bool = True
    """False for a file of version 1, which has lost the items that were removed."""

    @property
    def items(self) -> Items:
        return Items(self.keys, self.ids, self.attributes)

    @property
    def removed_keys(self) -> np.ndarray:
        return self.keys[:0] if self.removed is None else self.removed.keys

    @functools.cached_property
    def index(self) -> KeyIndex:
        """From a key to its leaf."""
        return KeyIndex(self.keys)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the tree's shape and of which item is at each leaf."""
        digest = xxhash.xxh3_64(f"{self.tree.children} {self.tree.depth}".encode())
        digest.update(self.tree.slots.tobytes())
        digest.update(self.keys.tobytes())
        return digest.hexdigest()

    def describe(self) -> dict[str, int]:
        """The tree's size, as the commands report it."""
        tree = self.tree
        return {"items": tree.num_leaves, "children": tree.children, "levels": tree.depth + 1}

    def arranged(self, tree: Tree, order: np.ndarray) -> "Catalogue":
        """A copy with item `order[i]` at leaf i of another tree."""
        return replace(self, tree=tree, **self.items.take(order)._asdict())

    def inserted(self, new: Items, beside: np.ndarray) -> "Catalogue":
        """A copy with new items, each in the slot of the leaf that `beside` gives, and after it.

        An item that was removed gets back the attributes that `new` lacks.
        """
        removed = self.removed
        if removed is not None:
            rows = pc.index_in(new.keys, pa.array(removed.keys))
            before = {name: column.take(rows) for name, column in removed.attributes.items()}
            filled = {name: pc.coalesce(new.attributes[name], before[name]) for name in before}
            new = new._replace(attributes=filled)
            removed = removed.take(np.flatnonzero(~np.isin(removed.keys, new.keys)))
        places = np.append(np.arange(len(self.keys)), beside)
        order = np.argsort(places, kind="stable")
        longer = replace(self, removed=removed, **self.items.then(new)._asdict())
        return longer.arranged(replace(self.tree, slots=self.tree.slots[places[order]]), order)

    def without(self, gone: np.ndarray) -> "Catalogue":
        """A copy in which the leaves of the mask `gone` are removed. The rest keep their slots."""
        removed = self.items.take(np.flatnonzero(gone)).then(self.removed)
        tree = replace(self.tree, slots=self.tree.slots[~gone])
        return replace(self, removed=removed).arranged(tree, np.flatnonzero(~gone))

    def with_edits_of(self, other: "Catalogue") -> "Catalogue":
        """This tree with `other`'s items, and without those that were removed there.

        An added item stays beside its neighbour in `other`.
        """
        leaves = self.index.find(other.keys)
        known, new = leaves >= 0, np.flatnonzero(leaves < 0)
        if not known.any():
            return replace(other, run_config=self.run_config)
        both = self
        if len(new):
            both = self.inserted(other.items.take(new), leaves[forward_fill(known)[new]])
        gone = np.isin(both.keys, other.removed_keys)
        if not other.lists_removed and not self.lists_removed:
            gone = other.index.find(both.keys) < 0
        return both.without(gone) if gone.any() else both

    def to_bytes(self) -> bytes:
        """The Parquet file. Its metadata ends with a checksum of the whole file."""
        about = {
            "version": VERSION,
            "children": self.tree.children,
            "depth": self.tree.depth,
            "digest": self.digest,
            "schema": self.schema.to_json(),
            "source": self.source and base64.b64encode(self.source.serialize()).decode(),
            "run_config": self.run_config,
        }
        keys, ids, attributes = self.items.then(self.removed)
        slots = np.append(self.tree.slots, np.full(len(self.removed_keys), _REMOVED_SLOT))
        columns = {"item": ids, "key": keys, "slot": slots}
        columns |= {_ATTRIBUTE + name: column for name, column in attributes.items()}
        table = pa.table(columns, metadata={_METADATA: json.dumps(about)})
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, table.schema) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({_CHECKSUM: _BLANK_CHECKSUM})
        blank = sink.getvalue().to_pybytes()
        return _replace_last(blank, _BLANK_CHECKSUM, xxhash.xxh3_64_hexdigest(blank).encode())

    def save(self, folder: Path) -> None:
        """Replace the folder's tree in one step."""
        write_bytes(folder / TREE_FILE, self.to_bytes())

    @classmethod
    def load(cls, folder: Path) -> "Catalogue":
        """Read the folder's tree.

        Raises:
            InputError: If the file is missing, damaged, or of a newer version.
        """
        path = folder / TREE_FILE
        if not path.exists():
            raise InputError(f"{path} is missing")
        with explained("read the tree"):
            data = path.read_bytes()
        try:
            file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            about = json.loads(file.metadata.metadata[_METADATA])
            refuse_newer(path, about["version"], VERSION)
            if about["version"] != 1 or "source" in about:
                _verify(data, file.metadata.metadata[_CHECKSUM])
            elif json.loads(file.schema_arrow.metadata[_METADATA]) != about:
                # Version 1 has checksums only on its pages, but Arrow stores the metadata twice.
                raise ValueError("the two copies of its metadata differ")
            return cls._from_table(file.read(), about)
        except (OSError, pa.ArrowException, ValueError, LookupError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            if isinstance(error, InputError) and cause.startswith(str(path)):
                raise
            raise InputError(f"{path}: the tree is damaged ({cause})") from None

    @classmethod
    def _from_table(cls, table: pa.Table, about: dict[str, Any]) -> "Catalogue":
        slots, keys = (table[name].to_numpy().astype(np.int64) for name in ("slot", "key"))
        is_leaf = slots != _REMOVED_SLOT
        tree = Tree(about["children"], about["depth"], slots := slots[is_leaf])
        schema = Schema.from_json(about["schema"])
        attributes = {c.name: table[_ATTRIBUTE + c.name].combine_chunks() for c in schema.columns}
        if source := about.get("source"):
            source = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(source)))
        items = Items(keys, table["item"].combine_chunks(), attributes)
        catalogue = cls(
            tree,
            **items.take(np.flatnonzero(is_leaf))._asdict(),
            schema=schema,
            source=source,
            run_config=about.get("run_config"),
            removed=items.take(np.flatnonzero(~is_leaf)),
            lists_removed=about["version"] > 1,
        )
        if catalogue.digest != about["digest"]:
            raise ValueError("its items do not match its checksum")
        fits = tree.children > 1 and 0 < tree.depth < 63 and tree.children**tree.depth <= MAX_SLOTS
        if (
            not fits
            or (np.diff(slots, prepend=0) < 0).any()
            or slots[-1] >= tree.children**tree.depth
        ):
            raise ValueError("its slots do not fit its shape")
        return catalogue


def _verify(data: bytes, checksum: bytes) -> None:
    blank = _replace_last(data, checksum, _BLANK_CHECKSUM)
    if xxhash.xxh3_64_hexdigest(blank).encode() != checksum:
        raise ValueError("its bytes do not match its checksum")


def _replace_last(data: bytes, old: bytes, new: bytes) -> bytes:
    return new.join(data.rsplit(old, 1))


def concat_ids(parts: Sequence[pa.Array]) -> pa.Array:
    """Join arrays of ids. Where numbers meet text, all become text."""
    types = {part.type for part in parts}
    if len(types) > 1:
        signed = all(pa.types.is_integer(kind) and kind != pa.uint64() for kind in types)
        types = {pa.int64() if signed else pa.large_string()}
    return pa.concat_arrays([part.cast(*types) for part in parts])


def forward_fill(known: np.ndarray) -> np.ndarray:
    """For each position, the last known one up to it, or else the first known one.

    >>> forward_fill(np.array([False, True, False, True])).tolist()
    [1, 1, 1, 3]
    """
    return np.maximum.accumulate(np.where(known, np.arange(len(known)), known.argmax()))


def lasting_nodes(old: Catalogue, new: Catalogue) -> np.ndarray:
    """For each inner node of `new`, whether it has mostly the same old items as it had in `old`."""
    before, after = old.tree, new.tree
    places = old.index.find(new.keys)
    if before.children != after.children or (np.diff(places[places >= 0]) < 0).any():
        return np.zeros(after.first_leaf, bool)
    old_before = np.append(0, (new.index.find(old.keys) >= 0).cumsum())
    new_before = np.append(0, (places >= 0).cumsum())
    codes = after.codes[: after.first_leaf]
    nodes = before.codes[: before.first_leaf - 1].searchsorted(codes)
    starts = old_before[before.leaf_starts[nodes]], new_before[after.leaf_starts[: len(codes)]]
    stops = old_before[before.leaf_stops[nodes]], new_before[after.leaf_stops[: len(codes)]]
    common, either = (
        np.minimum(*stops) - np.maximum(*starts),
        np.maximum(*stops) - np.minimum(*starts),
    )
    return (before.codes[nodes] == codes) & (2 * common > either)


def node_attributes(catalogue: Catalogue) -> dict[str, pa.Array]:
    """For every node, the mode of its leaves' categories and the mean of their numbers."""
    tree = catalogue.tree
    return {
        name: _means(tree, column) if pa.types.is_floating(column.type) else _modes(tree, column)
        for name, column in catalogue.attributes.items()
    }


def _means(tree: Tree, column: pa.Array) -> pa.Array:
    values = column.to_numpy(zero_copy_only=False).astype(np.float64)
    counts = tree.sums((~np.isnan(values)).astype(np.int64))
    means = tree.sums(np.nan_to_num(values)) / counts.clip(min=1)
    return pa.array(means.astype(np.float32), mask=counts == 0)


def _modes(tree: Tree, column: pa.Array) -> pa.Array:
    """Of equally common values, it takes the smallest."""
    distinct = column.drop_null().unique().sort()
    leaves = column.is_valid().to_numpy(zero_copy_only=False).nonzero()[0]
    values = pc.index_in(column.drop_null(), distinct).to_numpy()
    modes = np.full(tree.num_nodes, -1)
    for level in range(tree.depth + 1):
        pairs = tree.ancestors(leaves, level) * len(distinct) + values
        pairs, counts = np.unique(pairs, return_counts=True)
        nodes, candidates = np.divmod(pairs[np.argsort(-counts, kind="stable")], len(distinct))
        nodes, firsts = np.unique(nodes, return_index=True)
        modes[nodes] = candidates[firsts]
    return distinct.take(pa.array(modes, mask=modes < 0))
