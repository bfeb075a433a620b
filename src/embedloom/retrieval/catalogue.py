"""A tree with its items, and the one Parquet file that holds both."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from embedloom.data import Schema
from embedloom.errors import InputError
from embedloom.retrieval.tdm.tree import MAX_SLOTS, Tree
from embedloom.storage import explained, write_file

TREE_FILE = "tree.parquet"
VERSION = 1
_METADATA = b"embedloom.tree"
_ATTRIBUTE = "attribute."


class KeyIndex:
    def __init__(self, keys: np.ndarray) -> None:
        self._order = np.argsort(keys)
        self._sorted = keys[self._order]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's place, or -1."""
        places = self._sorted[:-1].searchsorted(keys)
        return np.where(self._sorted[places] == keys, self._order[places], -1)


def joined_ids(parts: Sequence[pa.Array]) -> pa.Array:
    """Of one type: where numbers meet text, text."""
    types = {part.type for part in parts}
    if len(types) > 1:
        signed = all(pa.types.is_integer(kind) and kind != pa.uint64() for kind in types)
        types = {pa.int64() if signed else pa.large_string()}
    return pa.concat_arrays([part.cast(*types) for part in parts])


@dataclass(frozen=True, eq=False)
class Catalogue:
    """Each array has an entry per leaf."""

    tree: Tree
    keys: np.ndarray
    ids: pa.Array
    """The items as the user knows them."""
    schema: Schema
    attributes: dict[str, pa.Array]

    @functools.cached_property
    def index(self) -> KeyIndex:
        return KeyIndex(self.keys)

    @functools.cached_property
    def digest(self) -> str:
        """Of which item is where."""
        digest = xxhash.xxh3_64(f"{self.tree.children} {self.tree.depth}".encode())
        digest.update(self.tree.slots.tobytes())
        digest.update(self.keys.tobytes())
        return digest.hexdigest()

    def arranged(self, tree: Tree, order: np.ndarray) -> "Catalogue":
        """With item `order[i]` at leaf i of another tree."""
        return replace(
            self,
            tree=tree,
            keys=self.keys[order],
            ids=self.ids.take(order),
            attributes={name: column.take(order) for name, column in self.attributes.items()},
        )

    def to_bytes(self) -> pa.Buffer:
        about = {
            "version": VERSION,
            "children": self.tree.children,
            "depth": self.tree.depth,
            "digest": self.digest,
            "schema": self.schema.to_json(),
        }
        columns = {"item": self.ids, "key": self.keys, "slot": self.tree.slots}
        columns |= {_ATTRIBUTE + name: column for name, column in self.attributes.items()}
        table, sink = (
            pa.table(columns, metadata={_METADATA: json.dumps(about)}),
            pa.BufferOutputStream(),
        )
        pq.write_table(table, sink, write_page_checksum=True)
        return sink.getvalue()

    def save(self, folder: Path) -> None:
        draft = folder / f".{TREE_FILE}.draft"
        with explained("write the tree"):
            draft.unlink(missing_ok=True)
            try:
                write_file(folder, draft.name, [self.to_bytes()])
                draft.replace(folder / TREE_FILE)
            finally:
                draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, folder: Path) -> "Catalogue":
        path = folder / TREE_FILE
        if not path.exists():
            raise InputError(f"{path} is missing")
        try:
            return cls._from_table(pq.ParquetFile(path, page_checksum_verification=True).read())
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except (OSError, pa.ArrowException, ValueError, LookupError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path}: the tree is damaged ({cause})") from None

    @classmethod
    def _from_table(cls, table: pa.Table) -> "Catalogue":
        about = json.loads(table.schema.metadata[_METADATA])
        if about["version"] != VERSION:
            raise InputError(f"the tree has version {about['version']}: upgrade Embedloom")
        slots, keys = (table[name].to_numpy().astype(np.int64) for name in ("slot", "key"))
        tree, schema = (
            Tree(about["children"], about["depth"], slots),
            Schema.from_json(about["schema"]),
        )
        attributes = {c.name: table[_ATTRIBUTE + c.name].combine_chunks() for c in schema.columns}
        catalogue = cls(tree, keys, table["item"].combine_chunks(), schema, attributes)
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
    """Of equally common values, the least."""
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
