"""Writing a tree as TorchEasyRec's files."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedloom.errors import InputError
from embedloom.retrieval.catalogue import Catalogue, node_attributes
from embedloom.retrieval.tdm.tree import MAX_SLOTS, Tree, levels_for
from embedloom.storage import atomic_folder, explained, write_file

NODES, EDGES, PREDICT_EDGES = "node_table.txt", "edge_table.txt", "predict_edge_table.txt"
SERVING_TREE, FEATURES = "serving_tree", "node_feature"
_TEXT = pa.large_string()
_LEAVES_AT_ONCE = 65_536


def write_tree(catalogue: Catalogue, out: Path, delimiter: str = ",") -> None:
    """`delimiter` stands between the attributes in `node_table.txt`."""
    if len(delimiter) != 1 or delimiter.isalnum() or delimiter in "\t\r\n.-#":
        raise InputError(f"{delimiter!r} cannot be the delimiter: take a sign such as , or ;")
    tree = _with_own_slots(catalogue.tree)
    catalogue = catalogue.arranged(tree, np.arange(tree.num_leaves))
    own_ids, attributes = _node_ids(catalogue), node_attributes(catalogue)
    ids, kind = own_ids.cast(_TEXT), "int64" if own_ids.type == pa.int64() else "string"
    fields = {"an item": ids} | {f"column {k!r}": v.cast(_TEXT) for k, v in attributes.items()}
    for what, texts in fields.items():
        if len(
            bad := texts.filter(pc.match_substring_regex(texts, f"[\t\r\n{re.escape(delimiter)}]"))
        ):
            raise InputError(
                f"{what} has {bad[0].as_py()!r}, but these files quote nothing: it cannot hold a "
                f"tab, a line break or {delimiter!r} (see --attr-delimiter)"
            )
    described = _joined(delimiter, *fields.values())
    levels = np.repeat(np.arange(tree.depth + 1), np.diff(tree.bounds))
    parents = np.repeat(np.arange(tree.first_leaf), np.diff(tree.child_starts))
    edge_header = f"src_id:{kind}\tdst_id:{kind}\tweight:float"
    files: dict[str, tuple[str, Iterable[pa.Array]]] = {
        NODES: (
            f"id:{kind}\tweight:float\tfeature:string",
            [
                _joined("\t", "-1", "1.0", _joined(delimiter, "-1", described[:1])),
                _joined("\t", ids, "1.0", _joined(delimiter, pa.array(levels), described)),
            ],
        ),
        EDGES: (edge_header, _paths(tree, ids)),
        PREDICT_EDGES: (
            edge_header,
            [_joined("\t", "-1", ids[:1], "1.0"), _joined("\t", ids.take(parents), ids[1:], "1.0")],
        ),
        SERVING_TREE: (
            f"{tree.depth + 1} {tree.children}",
            [_joined(" ", pa.array(tree.codes), ids)],
        ),
    }
    with explained(f"write the tree to {out}"), atomic_folder(out) as draft:
        for name, (header, parts) in files.items():
            write_file(draft, name, _encoded(header, parts))
        (draft / FEATURES).mkdir()
        pq.write_table(
            pa.table({"item_id": own_ids} | attributes), draft / FEATURES / "part-0.parquet"
        )


def _with_own_slots(tree: Tree) -> Tree:
    """Added items share a slot with another. Their files need further levels for that."""
    ranks = np.arange(tree.num_leaves) - tree.slots.searchsorted(tree.slots)
    extra = levels_for(ranks.max() + 1, tree.children) if ranks.any() else 0
    if tree.children ** (tree.depth + extra) > MAX_SLOTS:
        raise InputError("the tree is too deep for 64-bit codes: run embedloom tree cluster")
    return Tree(tree.children, tree.depth + extra, tree.slots * tree.children**extra + ranks)


def _node_ids(catalogue: Catalogue) -> pa.Array:
    items, codes = catalogue.ids, catalogue.tree.codes[: catalogue.tree.first_leaf]
    if pa.types.is_integer(items.type):
        first = pc.max(items).as_py() + 1
        fits = first + int(codes[-1]) < 2**63
        # -1 stands above the root.
        if fits and -1 not in (numbers := np.append(first + codes, catalogue.keys)):
            return pa.array(numbers)
    padded = pc.utf8_lpad(pa.array(codes).cast(_TEXT), len(str(codes[-1])), "0")
    inner, items = _joined("#", "nonleaf", padded), items.cast(_TEXT)
    if len(clashes := items.filter(pc.is_in(items, inner))):
        raise InputError(f"item {clashes[0].as_py()!r} has the name of an inner node")
    return pa.concat_arrays([inner, items])


def _paths(tree: Tree, ids: pa.Array) -> Iterator[pa.Array]:
    """Each leaf with each of its ancestors, from its parent up to below the root."""
    for start in range(0, tree.num_leaves if tree.depth > 1 else 0, _LEAVES_AT_ONCE):
        leaves = np.arange(start, min(start + _LEAVES_AT_ONCE, tree.num_leaves))
        above = np.stack(
            [tree.ancestors(leaves, level) for level in range(tree.depth - 1, 0, -1)], 1
        )
        sources = np.repeat(leaves + tree.first_leaf, tree.depth - 1)
        yield _joined("\t", ids.take(sources), ids.take(above.ravel()), "1.0")


def _joined(separator: str, *parts: Any) -> pa.Array:
    texts = [
        pa.scalar(p, _TEXT) if isinstance(p, str) else p.cast(_TEXT) for p in (*parts, separator)
    ]
    return pc.binary_join_element_wise(*texts, null_handling="replace")


def _encoded(header: str, parts: Iterable[pa.Array]) -> Iterator[bytes]:
    yield f"{header}\n".encode()
    for lines in parts:
        yield "\n".join([*lines.to_pylist(), ""]).encode()
