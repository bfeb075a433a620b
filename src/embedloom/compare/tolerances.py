"""The scales that the default `atol` follows in a recording."""

from collections import defaultdict

import torch
from torch import Tensor

from embedloom.compare.arrays import largest
from embedloom.compare.recording.format import KEY
from embedloom.compare.recording.merge import Address, MergedStep, Parts


class Scales:
    """Of the golden run, which is shown to it step by step.

    Dense weights share a scale, since one whose true gradient is zero holds nothing but rounding.
    Updated weights are judged by how far a step moves them, or a wrong rate would hide behind
    their size. The furthest so far counts, since errors stay when the rate falls.
    """

    def __init__(self) -> None:
        self._dense: dict[str, dict[str, float]] = {}
        self._weights: dict[str, Tensor] = {}
        self._moves: dict[str | None, float] = defaultdict(float)
        """By table, and under None for the dense weights."""

    def advance(self, step: MergedStep) -> None:
        self._dense = defaultdict(lambda: defaultdict(float))
        for (stage, kind, name), joined in step.items.items():
            if (stage, kind) == ("start", "dense"):
                self._weights[name] = joined[None]["weight"]
        for (stage, kind, name), joined in step.items.items():
            parts = joined[None]
            if kind == "dense":
                self._add_dense(stage, name, parts)
            elif stage == "update" and (before := step.items.get(("lookup", kind, name))):
                self._moves[name] = max(self._moves[name], _move(before[None], parts))

    def of(self, address: Address) -> dict[str, float]:
        stage, kind, name = address
        scales = dict(self._dense[stage]) if kind == "dense" else {}
        if stage == "update" and (move := self._moves[name if kind == "table" else None]):
            scales["weight"] = move
        return scales

    def _add_dense(self, stage: str, name: str, parts: Parts) -> None:
        for part, values in parts.items():
            if values.is_floating_point():
                self._dense[stage][part] = max(self._dense[stage][part], largest(values))
        if stage == "update" and (after := parts["weight"]).is_floating_point():
            before, self._weights[name] = self._weights.get(name, after), after
            if before.shape == after.shape:
                self._moves[None] = max(self._moves[None], largest(after.float() - before.float()))


def _move(before: Parts, after: Parts) -> float:
    """Both are in order of key."""
    rows = torch.searchsorted(before[KEY], after[KEY]).clamp_(max=len(before[KEY]) - 1)
    moves = after["weight"].float() - before["weight"][rows].float()
    return largest(moves[before[KEY][rows] == after[KEY]])
