"""Reading TorchEasyRec's tree files. Each file that is there must agree with the others."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedloom.errors import InputError
from embedloom.retrieval.inputs.described import refuse_duplicates
from embedloom.retrieval.inputs.files import keys_of, own_ids
from embedloom.retrieval.tdm.tree import MAX_SLOTS, Tree, first_code
from embedloom.retrieval.torcheasyrec.writing import NODES, PREDICT_EDGES, SERVING_TREE
from embedloom.storage import explained

Codes = dict[int, str]
"""Each node's id, by its code."""


def read_tree(path: Path) -> tuple[Tree, np.ndarray, pa.Array]:
    """From a folder or a `serving_tree`: the tree, and its leaves' keys and ids.

    A leaf above the deepest level is moved down to it, below nodes that have one child.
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

    tree, names = _leaves(source, codes, children)
    if levels not in (None, 1, tree.depth + 1):
        raise _damaged(source, f"it should have {levels} levels, but has {tree.depth + 1}")
    texts = pa.array(names, pa.large_string())
    keys = keys_of(texts)
    refuse_duplicates(keys, texts, f"{source}: item")
    listed = {row[0] for _, row in list(_rows(nodes, "\t", 3))[2:]} if nodes.exists() else None
    if listed is not None and (strays := listed ^ set(codes.values())):
        raise _damaged(source, f"it and {NODES} differ in node {min(strays)!r}")
    header = next((next(_rows(file, "\t", 3))[1] for file in (nodes, edges) if file.exists()), [""])
    return tree, keys, own_ids(pa.chunked_array([texts]), keys, header[0].endswith(":string"))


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
        if code > MAX_SLOTS:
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


def _leaves(path: Path, codes: Codes, children: int) -> tuple[Tree, list[str]]:
    parents = {(code - 1) // children for code in codes if code}
    if lost := (parents | {0}) - codes.keys():
        raise _damaged(path, f"the node with code {min(lost)} is missing")
    depth, deepest = 1, max(codes)
    while first_code(depth + 1, children) <= deepest:
        depth += 1
    if children**depth > MAX_SLOTS:
        raise _damaged(path, "it is too deep for 64-bit codes")
    first, leaves = first_code(depth, children), {}
    for code in codes.keys() - parents:
        lowered = code
        while lowered < first:
            lowered = children * lowered + 1
        leaves[lowered - first] = codes[code]
    slots = sorted(leaves)
    return Tree(children, depth, np.array(slots)), [leaves[slot] for slot in slots]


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
