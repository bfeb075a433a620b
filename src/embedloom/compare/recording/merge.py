"""Merges the ranks' snapshots of a step, so that runs on any numbers of ranks can be compared."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from embedloom.compare.recording.format import KEY, Snapshot, count_by_key, first_of_each

Parts = dict[str, Tensor]
Address = tuple[str, str, str]
"""A stage, a kind and a name."""
Merged = dict[int | None, Parts]
"""The merged arrays under None, and those of each rank that disagrees under its number."""


class MergedStep:
    """One step of a recording, over the ranks that `wanted` accepts."""

    def __init__(self, snapshots: Mapping[int, Snapshot], wanted: Callable[[int], bool]) -> None:
        self.ranks = sorted(snapshots)
        first = snapshots[self.ranks[0]]
        self.settings: dict[str, Any] = first.settings
        self.tables = first.tables
        shares: dict[Address, dict[int, Parts]] = defaultdict(dict)
        for rank in filter(wanted, self.ranks):
            for item in snapshots[rank].items:
                shares[item.stage, item.kind, item.name][rank] = item.parts
        divisor = min(first.loss_divisor, max(1, sum(map(wanted, self.ranks))))
        self.items: dict[Address, Merged] = {}
        for address in sorted(shares, key=_causal_order):
            joined = _join(address, shares[address], divisor)
            keys = joined[None].get(KEY)
            if keys is None or len(keys) or address[0] == "start":
                self.items[address] = joined

    @property
    def has_start(self) -> bool:
        return any(stage == "start" for stage, _, _ in self.items)

    def start_from(self, previous: "MergedStep | None", like: "MergedStep") -> None:
        """Take the previous step's weights as the start, since the other run `like` has one."""
        for (stage, kind, name), joined in previous.items.items() if previous else ():
            if (stage, kind) == ("update", "dense"):
                weights = {rank: {"weight": parts["weight"]} for rank, parts in joined.items()}
                self.items["start", kind, name] = weights
        like.items = {a: item for a, item in like.items.items() if a[:2] != ("start", "table")}

    def name_tables_like(self, other: "MergedStep") -> None:
        """Give each of torch's tables the name of the other run's table at the same path."""
        names: dict[str, list[str]] = defaultdict(list)
        for name, options in other.tables.items():
            if name not in self.tables:
                names[options["module"]].append(name)
        new = {
            name: names[name][0]
            for name, options in self.tables.items()
            if options["kind"] == "torch" and name not in other.tables and len(names[name]) == 1
        }
        self.tables = {new.get(name, name): options for name, options in self.tables.items()}
        self.items = {
            (stage, kind, new.get(name, name) if kind == "table" else name): item
            for (stage, kind, name), item in self.items.items()
        }


def _causal_order(address: Address) -> bool:
    """The sort key within a stage. Gradients reach the tables last."""
    stage, kind, _ = address
    return (kind == "table") == (stage in ("start", "gradient"))


def _join(address: Address, shares: dict[int, Parts], loss_divisor: int) -> Merged:
    stage, kind, _ = address
    pieces = [piece for parts in shares.values() for piece in parts.values()]
    if kind == "argument":
        return {None: {str(number): piece for number, piece in enumerate(pieces)}}
    if kind == "loss":
        total = sum(piece.item() for piece in pieces) / loss_divisor
        return {None: {"loss": torch.tensor(total, dtype=pieces[0].dtype)}}
    if kind == "dense":
        first, *_ = shares.values()
        return {None: first, **{r: p for r, p in shares.items() if not _same_bits(p, first)}}
    columns = _concatenated(list(shares.values()))
    if stage == "input":
        return {None: count_by_key(columns[KEY], columns["count"])}
    return _join_rows(columns, shares)


def _join_rows(columns: Parts, shares: dict[int, Parts]) -> Merged:
    """Merge rows by key. Ranks share a key if each looked it up, or holds a replica of it."""
    first = first_of_each(columns[KEY])
    union = {name: column[first] for name, column in columns.items()}
    joined: Merged = {None: union}
    for rank, parts in list(shares.items())[1:]:
        rows = torch.searchsorted(union[KEY], parts[KEY])
        if not _same_bits({n: c[rows] for n, c in union.items()}, {n: parts[n] for n in union}):
            joined[rank] = {n: column.index_put((rows,), parts[n]) for n, column in union.items()}
    return joined


def _concatenated(shares: list[Parts]) -> Parts:
    names = [name for name in shares[0] if all(name in parts for parts in shares)]
    return {name: torch.cat([parts[name] for parts in shares]) for name in names}


def _same_bits(first: Parts, second: Parts) -> bool:
    def raw(tensor: Tensor) -> Tensor:
        return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)

    return first.keys() == second.keys() and all(
        torch.equal(raw(first[name]), raw(second[name])) for name in first
    )
