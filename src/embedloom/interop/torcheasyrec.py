"""TorchEasyRec's tree files, as plain arrays. docs/retrieval.md says what they hold.

A node's code is its number in the complete tree: the root is 0, and with k children the children
of c are kc + 1 to kc + k.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedloom.errors import InputError
from embedloom.storage import atomic_folder, explained, write_file

NODES, EDGES, PREDICT_EDGES = "node_table.txt", "edge_table.txt", "predict_edge_table.txt"
SERVING_TREE, FEATURES = "serving_tree", "node_feature"
_MAX_SLOTS = 2**62
_TEXT = pa.large_string()
_LEAVES_AT_ONCE = 65_536

Codes = dict[int, str]
"""Each node's id, by its code."""


@dataclass(frozen=True)
class TreeFiles:
    """The tree that a set of files describes, with all leaves at one depth."""

    source: Path
    """The file that the tree was read from."""
    children: int
    depth: int
    slots: np.ndarray
    """Each leaf's position in the last level of the complete tree, in rising order."""
    items: pa.Array
    """Each leaf's id, as text."""
    string_ids: bool
    """Whether the headers declare the ids to be strings."""


def read_tree(path: Path) -> TreeFiles:
    """Read a folder of tree files, or a `serving_tree` and the files beside it.

    A leaf above the deepest level is moved down to it, below nodes that have one child.

    Raises:
        InputError: There is no tree, a file is damaged, or the files disagree.
    """
    if str(path).startswith("odps:"):
        raise InputError("MaxCompute (odps://) is not supported: download the tree's files")
    source = path if path.is_file() else path / SERVING_TREE
    edges, nodes = source.with_name(PREDICT_EDGES), source.with_name(NODES)
    if source.exists():
        children, codes, levels = _read_serving_tree(source)
        if edges.exists():
            _check_edges(edges, codes, children, source)
    elif edges.exists():
        source, levels, (children, codes) = edges, None, _read_edges(edges)
    else:
        raise InputError(f"{path} has neither {SERVING_TREE} nor {PREDICT_EDGES}")

    depth, leaves = _leaves(source, codes, children)
    if levels not in (None, 1, depth + 1):
        raise _damaged(source, f"it should have {levels} levels, but has {depth + 1}")
    listed = {row[0] for _, row in list(_rows(nodes, "\t", 3))[2:]} if nodes.exists() else None
    if listed is not None and (strays := listed ^ set(codes.values())):
        raise _damaged(source, f"it and {NODES} differ in node {min(strays)!r}")
    header = next((next(_rows(file, "\t", 3))[1] for file in (nodes, edges) if file.exists()), [""])
    slots = sorted(leaves)
    items = pa.array([leaves[slot] for slot in slots], _TEXT)
    return TreeFiles(source, children, depth, np.array(slots), items, header[0].endswith(":string"))


def read_feature_schema(folder: Path) -> pa.Schema | None:
    """The columns of the tree's `node_feature`, id first, or None if it has no Parquet file."""
    if (path := min((folder / FEATURES).glob("*.parquet"), default=None)) is None:
        return None
    try:
        return pq.read_schema(path)
    except (OSError, pa.ArrowException) as error:
        raise _damaged(path, str(error)) from None


def _read_serving_tree(path: Path) -> tuple[int, Codes, int]:
    rows = _rows(path, " ", 2)
    number, first = next(rows)
    levels, children = (_count(path, number, text) for text in first)
    if children < 2:
        raise _damaged(path, f"line {number} gives a node {children} children")
    codes: Codes = {}
    for number, (text, name) in rows:
        if (code := _count(path, number, text)) in codes:
            raise _damaged(path, f"line {number} repeats the code {code}")
        codes[code] = name
    return children, codes, levels


def _read_edges(path: Path) -> tuple[int, Codes]:
    """Children get their codes in the order of the file."""
    pairs = [row[:2] for _, row in _rows(path, "\t", 3)][1:]
    if not pairs or pairs[0][0] != "-1":
        raise _damaged(path, "its first edge must lead from -1 to the root")
    below: dict[str, list[str]] = {}
    placed = {pairs[0][1]}
    for parent, child in pairs[1:]:
        if child in placed:
            raise _damaged(path, f"node {child!r} is a duplicate")
        placed.add(child)
        below.setdefault(parent, []).append(child)
    children, codes, waiting = max([2, *map(len, below.values())]), {0: pairs[0][1]}, [0]
    for code in waiting:
        if code > _MAX_SLOTS:
            raise _damaged(path, "it is too deep for 64-bit codes")
        for place, child in enumerate(below.pop(codes[code], ()), children * code + 1):
            codes[place] = child
            waiting.append(place)
    if below:
        raise _damaged(path, f"no path leads from the root to node {next(iter(below))!r}")
    return children, codes


def _check_edges(path: Path, codes: Codes, children: int, source: Path) -> None:
    listed = {(row[0], row[1]) for _, row in list(_rows(path, "\t", 3))[2:]}
    implied = {(codes.get((code - 1) // children, "?"), codes[code]) for code in codes if code}
    if strays := listed ^ implied:
        raise _damaged(source, f"it and {path.name} differ in the edge {min(strays)}")


def _leaves(path: Path, codes: Codes, children: int) -> tuple[int, dict[int, str]]:
    """The depth, and each leaf's id by its slot."""
    parents = {(code - 1) // children for code in codes if code}
    if lost := (parents | {0}) - codes.keys():
        raise _damaged(path, f"the node with code {min(lost)} is missing")
    depth, first, deepest = 1, 1, max(codes)  # `first` is the first code at that depth.
    while children * first + 1 <= deepest:
        depth, first = depth + 1, children * first + 1
    if children**depth > _MAX_SLOTS:
        raise _damaged(path, "it is too deep for 64-bit codes")
    leaves = {}
    for code in codes.keys() - parents:
        lowered = code
        while lowered < first:
            lowered = children * lowered + 1
        leaves[lowered - first] = codes[code]
    return depth, leaves


def _rows(path: Path, separator: str, fields: int) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and fields. There is at least one."""
    try:
        with explained("read the tree"):
            text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise _damaged(path, "it is not UTF-8 text") from None
    if not text.strip():
        raise _damaged(path, "it is empty")
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            if len(row := line.split(separator, fields - 1)) < fields or not all(row[:2]):
                raise _damaged(path, f"line {number} should have {fields} fields")
            yield number, row


def _count(path: Path, number: int, text: str) -> int:
    if not (text.isascii() and text.strip().isdigit() and len(text) < 20):
        raise _damaged(path, f"line {number} has {text[:40]!r} where a whole number belongs")
    return int(text)


def _damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path}: the tree is damaged: {why}")


def write_tree(
    out: Path,
    children: int,
    codes: np.ndarray,
    items: pa.Array,
    attributes: Mapping[str, pa.Array],
    id_field: pa.Field,
    delimiter: str = ",",
) -> None:
    """Write a new folder of tree files.

    Args:
        out: The folder. It must not exist, or be empty.
        children: The most children that a node can have.
        codes: Every node's code, in rising order. All leaves are at one depth, so they come last.
        items: Each leaf's id.
        attributes: Each column's value for every node, in the order in which to write them.
        id_field: The name of the id column in `node_feature`, and its type if the ids fit that.
        delimiter: The character between the attributes in `node_table.txt`.

    Raises:
        InputError: `out` is taken, or a value holds a character that the files cannot.
    """
    if len(delimiter) != 1 or delimiter.isalnum() or delimiter in "\t\r\n.-#":
        raise InputError(f"{delimiter!r} cannot be the delimiter: take a sign such as , or ;")
    first_leaf = len(codes) - len(items)
    own_ids = _node_ids(codes[:first_leaf], items)
    ids, kind = own_ids.cast(_TEXT), "int64" if own_ids.type == pa.int64() else "string"
    if kind == "int64" and pa.types.is_integer(id_field.type):
        with contextlib.suppress(pa.ArrowInvalid):  # Inner nodes' ids may need all 64 bits.
            own_ids = own_ids.cast(id_field.type)
    fields = {"an item": ids} | {f"column {k!r}": v.cast(_TEXT) for k, v in attributes.items()}
    for what, texts in fields.items():
        bad = texts.filter(pc.match_substring_regex(texts, f"[\t\r\n{re.escape(delimiter)}]"))
        if len(bad):
            raise InputError(
                f"{what} has {bad[0].as_py()!r}, but these files quote nothing: it cannot hold a "
                f"tab, a line break or {delimiter!r} (see --attr-delimiter)"
            )
    described = _joined(delimiter, *fields.values())
    parents = codes.searchsorted((codes - 1) // children)
    level_starts = [0]
    while (start := children * level_starts[-1] + 1) <= codes[-1]:
        level_starts.append(start)
    levels, depth = np.searchsorted(level_starts, codes, "right") - 1, len(level_starts) - 1
    edge_header = f"src_id:{kind}\tdst_id:{kind}\tweight:float"
    files: dict[str, tuple[str, Iterable[pa.Array]]] = {
        NODES: (
            f"id:{kind}\tweight:float\tfeature:string",
            [
                _joined("\t", "-1", "1.0", _joined(delimiter, "-1", described[:1])),
                _joined("\t", ids, "1.0", _joined(delimiter, pa.array(levels), described)),
            ],
        ),
        EDGES: (edge_header, _ancestor_edges(ids, parents, first_leaf, depth)),
        PREDICT_EDGES: (
            edge_header,
            [
                _joined("\t", "-1", ids[:1], "1.0"),
                _joined("\t", ids.take(parents[1:]), ids[1:], "1.0"),
            ],
        ),
        SERVING_TREE: (f"{depth + 1} {children}", [_joined(" ", pa.array(codes), ids)]),
    }
    with explained(f"write the tree to {out}"), atomic_folder(out) as staged:
        for name, (header, parts) in files.items():
            write_file(staged, name, _encoded(header, parts))
        (staged / FEATURES).mkdir()
        features = pa.table([own_ids, *attributes.values()], [id_field.name, *attributes])
        pq.write_table(features, staged / FEATURES / "part-0.parquet")


def _node_ids(codes: np.ndarray, items: pa.Array) -> pa.Array:
    """The ids of the inner nodes, which have these codes, and then the items'."""
    if pa.types.is_integer(items.type):
        first = pc.max(items).as_py() + 1
        fits = first + int(codes[-1]) < 2**63
        # The files use -1 for the root's parent.
        if fits and -1 not in (numbers := np.append(first + codes, items.cast(pa.int64()))):
            return pa.array(numbers)
    padded = pc.utf8_lpad(pa.array(codes).cast(_TEXT), len(str(codes[-1])), "0")
    inner, items = _joined("#", "nonleaf", padded), items.cast(_TEXT)
    if len(clashes := items.filter(pc.is_in(items, inner))):
        raise InputError(f"item {clashes[0].as_py()!r} has the name of an inner node")
    return pa.concat_arrays([inner, items])


def _ancestor_edges(
    ids: pa.Array, parents: np.ndarray, first_leaf: int, depth: int
) -> Iterator[pa.Array]:
    """Each leaf with each of its ancestors but the root, parent first."""
    for start in range(first_leaf, len(ids), _LEAVES_AT_ONCE) if depth > 1 else ():
        path = [np.arange(start, min(start + _LEAVES_AT_ONCE, len(ids)))]
        for _ in range(depth - 1):
            path.append(parents[path[-1]])
        leaves, ancestors = np.repeat(path[0], depth - 1), np.stack(path[1:], 1).ravel()
        yield _joined("\t", ids.take(leaves), ids.take(ancestors), "1.0")


def _joined(separator: str, *parts: Any) -> pa.Array:
    texts = [
        pa.scalar(p, _TEXT) if isinstance(p, str) else p.cast(_TEXT) for p in (*parts, separator)
    ]
    return pc.binary_join_element_wise(*texts, null_handling="replace")


def _encoded(header: str, parts: Iterable[pa.Array]) -> Iterator[bytes]:
    yield f"{header}\n".encode()
    for lines in parts:
        yield "\n".join([*lines.to_pylist(), ""]).encode()
