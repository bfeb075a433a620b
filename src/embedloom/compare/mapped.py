"""Reads a stored table without copying it, since copies would take longer than comparing."""

import dataclasses
import json
import mmap
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from embedloom.checkpoint.files import File, require_whole
from embedloom.checkpoint.manifest import Part
from embedloom.checkpoint.parts import TableReader, overlap
from embedloom.checkpoint.tensors import Entry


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
                self._tensors |= _map(self._reader.root, file)
        wanted, first = overlap(part.buckets, buckets), part.buckets.start
        offsets = self._tensors["bucket_offsets"].numpy()
        rows = slice(offsets[wanted.start - first], offsets[wanted.stop - first])
        return {name: self._tensors[name][rows] for name in self._reader.columns}


def _map(root: Path, file: File) -> dict[str, Tensor]:
    require_whole(root, [file], contents=False)
    with (root / file.path).open("rb") as stream:
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
    digest = xxhash.xxh3_64()
    digest.update(memory)  # Unlike the one-call form, this lets other threads run.
    if digest.hexdigest() != file.xxh3:
        require_whole(root, [file])  # It words the message.
    start = 8 + int.from_bytes(memory[:8], "little")
    data = torch.frombuffer(memory, dtype=torch.uint8)[start:]
    tensors = {}
    for name, stored in json.loads(memory[8:start]).items():
        entry = Entry.from_json(stored)
        tensors[name] = data[slice(*stored["data_offsets"])].view(entry.dtype).view(entry.shape)
    return tensors
