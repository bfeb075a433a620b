"""Reads the records of `layout.py` from inside a kernel, where they are arrays of int64 words."""

import numpy as np
import triton
import triton.language as tl

from embedloom.kernels import layout
from embedloom.kernels.cuda.launching import LANES


def field(record: np.dtype, name: str) -> tl.constexpr:
    """The field's place in the record, in units of its own size."""
    assert record.fields is not None
    kind, offset = record.fields[name][:2]
    return tl.constexpr(offset // kind.itemsize)


def words_in(record: np.dtype) -> tl.constexpr:
    return tl.constexpr(record.itemsize // 8)


NO_ROW = tl.constexpr(layout.NO_ROW)

STORE_WORDS = words_in(layout.STORE)
INDEX, INDEX_SLOTS = field(layout.STORE, "index"), field(layout.STORE, "index_slots")
ENTRIES, WEIGHTS = field(layout.STORE, "entries"), field(layout.STORE, "weights")
EXTRAS, NUM_EXTRAS = field(layout.STORE, "extras"), field(layout.STORE, "num_extras")
DIM, ENCODING = field(layout.STORE, "dim"), field(layout.STORE, "encoding")
NOW, SEED = field(layout.STORE, "now"), field(layout.STORE, "seed")

KEY, COUNT = field(layout.ENTRY, "key"), field(layout.ENTRY, "count")
LAST_SEEN = field(layout.ENTRY, "last_seen")

_DIRECTORY, _SHIFT = field(layout.PAGES, "directory"), field(layout.PAGES, "shift")
ROW_BYTES = field(layout.PAGES, "row_bytes")


@triton.jit
def int64s(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def float32s(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.float32))


@triton.jit
def row_address(pages: tl.tensor, rows: tl.tensor, active: tl.tensor) -> tl.tensor:
    """Where rows are in the `PAGES` at an address."""
    header = int64s(pages)
    shift, directory = tl.load(header + _SHIFT), int64s(tl.load(header + _DIRECTORY))
    numbers = rows >> shift
    starts = tl.load(directory + numbers, mask=active, other=0)
    return starts + (rows - (numbers << shift)) * tl.load(header + ROW_BYTES)


@triton.jit
def entries_of(store: tl.tensor, rows: tl.tensor, active: tl.tensor) -> tl.tensor:
    return int64s(row_address(tl.load(store + ENTRIES), rows, active))


@triton.jit
def block_of(size: tl.tensor, block: tl.constexpr = LANES) -> tuple[tl.tensor, tl.tensor]:
    """This program's numbers, and which of them are below `size`."""
    numbers = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    return numbers, numbers < size


@triton.jit
def has_work(size: tl.tensor, block: tl.constexpr = LANES) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * block < size


@triton.jit
def segment_of(bounds: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where this program's segment starts, and its size."""
    first = tl.load(bounds + tl.program_id(1))
    return first, tl.load(bounds + tl.program_id(1) + 1) - first


@triton.jit
def any_of(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32), axis=0) != 0
