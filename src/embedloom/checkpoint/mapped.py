"""Reads a stored table without copying it, for a comparison, which takes less time than a copy."""

import dataclasses

import torch
from torch import Tensor

from embedloom.checkpoint.manifest import Part
from embedloom.checkpoint.parts import OFFSETS, TableReader, overlap, rows_in
from embedloom.checkpoint.tensors import map_tensors


class Cursor:
    """Hands out rising ranges of buckets. One part at a time is mapped, and verified as it is."""

    def __init__(self, reader: TableReader) -> None:
        self._reader = reader
        self._part: Part | None = None
        self._tensors: dict[str, Tensor] = {}

    def read(self, buckets: range) -> dict[str, Tensor]:
        table, names = self._reader.table, self._reader.columns
        if table.delta:
            batches = list(dataclasses.replace(self._reader, buckets=buckets).batches())
        else:
            batches = [self._rows(p, buckets) for p in table.parts if overlap(p.buckets, buckets)]
        if len(batches) == 1:
            return batches[0]
        empty = {name: table.columns[name].empty(0) for name in names}
        return {name: torch.cat([batch[name] for batch in (empty, *batches)]) for name in names}

    def _rows(self, part: Part, buckets: range) -> dict[str, Tensor]:
        if part is not self._part:
            self._part, self._tensors = part, {}
            for file in filter(None, (part.rows, part.slots)):
                self._tensors |= map_tensors(self._reader.root, file)
        rows = rows_in(part, self._tensors[OFFSETS], buckets)
        return {name: self._tensors[name][rows.start : rows.stop] for name in self._reader.columns}
