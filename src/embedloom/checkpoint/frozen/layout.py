"""Where everything lies in the file of tables. It follows from the manifest alone.

A table's keys are sorted by their hash. The hash's top bits pick a slot, and a directory gives the
first row of each slot. Fewer of those bits pick a block: the slots that share one checksum.
"""

import itertools
import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import xxhash

RowType = Literal["fp32", "fp16", "int8"]

SCALE_BYTES = 4
"""An int8 row ends in the float32 that its values are multiplied by."""

_KEYS_PER_SLOT = 4
_BLOCK_BYTES = 64 << 10
_ALIGNMENT = 64
_ITEM_BYTES = {"I64": 8, "U64": 8, "F32": 4, "F16": 2, "I8": 1}
_ROW_CODES = {"fp32": "F32", "fp16": "F16", "int8": "I8"}


def row_bytes(dim: int, dtype: RowType) -> int:
    return _ITEM_BYTES[_ROW_CODES[dtype]] * _row_items(dim, dtype)


def _row_items(dim: int, dtype: RowType) -> int:
    return dim + SCALE_BYTES if dtype == "int8" else dim


@dataclass(frozen=True)
class Shape:
    """One table, as the manifest lists it."""

    num_keys: int
    dim: int
    slot_bits: int
    block_bits: int

    def __post_init__(self) -> None:
        if not (
            all(type(value) is int for value in vars(self).values())
            and self.num_keys >= 0
            and 0 < self.dim < 2**31
            and 0 < self.block_bits <= self.slot_bits < 63
        ):
            raise ValueError(f"impossible table: {self}")

    @classmethod
    def fitting(cls, num_keys: int, dim: int, dtype: RowType) -> Self:
        slot_bits = _bits_for(num_keys // _KEYS_PER_SLOT)
        block_bits = _bits_for(num_keys * (8 + row_bytes(dim, dtype)) // _BLOCK_BYTES)
        return cls(num_keys, dim, slot_bits, min(block_bits, slot_bits))

    @property
    def slots_per_block(self) -> int:
        return 1 << (self.slot_bits - self.block_bits)


def _bits_for(count: int) -> int:
    return max(1, count.bit_length())


class Offsets(NamedTuple):
    """Of a table's four tensors, from the start of the file."""

    keys: int
    rows: int
    directory: int
    checksums: int


class Layout:
    """A safetensors file that holds every table. `id` ties its contents to one manifest."""

    def __init__(self, id: str, dtype: RowType, shapes: Mapping[str, Shape]) -> None:
        self.id, self.dtype, self.shapes = id, dtype, dict(shapes)
        self._seed = xxhash.xxh3_64_intdigest(id.encode())
        tensors = {
            f"{name}/{part}": (code, sizes, _ITEM_BYTES[code] * math.prod(sizes))
            for name, shape in shapes.items()
            for part, (code, sizes) in self._tensors(shape).items()
        }
        # The format allows no gaps, so it is the order that aligns each tensor.
        order = sorted(tensors, key=lambda name: -math.gcd(tensors[name][2], _ALIGNMENT))
        bounds = [0, *itertools.accumulate(tensors[name][2] for name in order)]
        spans = dict(zip(order, itertools.pairwise(bounds), strict=True))
        entries = {
            name: {"dtype": code, "shape": sizes, "data_offsets": spans[name]}
            for name, (code, sizes, _) in tensors.items()
        }
        text = json.dumps({"__metadata__": {"id": id}} | entries, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        self.header = struct.pack("<Q", len(text)) + text
        self.size = len(self.header) + bounds[-1]
        self.offsets = {
            name: Offsets(*(len(self.header) + spans[f"{name}/{p}"][0] for p in Offsets._fields))
            for name in shapes
        }

    def checksum(self, directory: Any, keys: Any, rows: Any) -> int:
        """Of one block. `directory` includes the entry after its last slot."""
        digest = xxhash.xxh3_64(directory, seed=self._seed)
        digest.update(keys)
        digest.update(rows)
        return digest.intdigest()

    def _tensors(self, shape: Shape) -> dict[str, tuple[str, list[int]]]:
        return {
            "keys": ("I64", [shape.num_keys]),
            "rows": (_ROW_CODES[self.dtype], [shape.num_keys, _row_items(shape.dim, self.dtype)]),
            "directory": ("I64", [(1 << shape.slot_bits) + 1]),
            "checksums": ("U64", [1 << shape.block_bits]),
        }
