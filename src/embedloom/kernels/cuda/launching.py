"""Declaring and launching kernels, and passing them the records of `layout.py`.

Inside a kernel, a record is an array of int64 words.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embedloom.errors import InputError
from embedloom.kernels import layout
from embedloom.kernels.transfers import send

LANES = tl.constexpr(128)
"""Keys per program in a kernel that has no vectors: one for each thread of its four warps."""

OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "enable_reflect_ftz": False}
"""Each operation is rounded on its own and keeps subnormals, as on the CPU."""

_TILES = {1: 1024, 4: 2048}
"""Elements per program, by alignment. Moved one by one, more would leave few registers."""
_NO_STORE = bytes(layout.STORE.itemsize)


def kernel(function: Callable[..., None]) -> Any:
    """Declare a kernel that is compiled once for all values of its `tl.int64` arguments."""
    numbers = [name for name, kind in function.__annotations__.items() if kind is tl.int64]
    return triton.jit(function, do_not_specialize=numbers)


def launch(
    function: Any, device: torch.device, grid: tuple[int, ...], *args: Any, **shape: Any
) -> None:
    if not all(grid):
        return
    try:
        with torch.get_device_module(device).device(device):
            function[grid](*args, **shape, **OPTIONS)
    except RuntimeError as error:
        if "C compiler" not in str(error):
            raise
        raise InputError(
            f"cannot use {device}: Triton needs a C compiler and Python's headers. "
            "Install gcc or clang, or name a compiler in the environment variable CC"
        ) from error


def grid_for(sizes: np.ndarray | int, block: int = LANES.value) -> tuple[int, int]:
    """Enough programs for the longest segment, for each segment."""
    if isinstance(sizes, int):
        return -(-sizes // block), 1
    return -(-int(sizes.max(initial=0)) // block), len(sizes)


def tile_for(dims: np.ndarray | int, align: int = 1) -> dict[str, int]:
    """How many vectors a program takes, and a width that holds the longest."""
    width = max(1 << (int(np.max(dims, initial=1)) - 1).bit_length(), 4)
    return {"height": max(_TILES[align] // width, 1), "width": width}


def alignment_of(dims: np.ndarray, *addresses: np.ndarray) -> int:
    """4 if vectors can be moved four elements at a time, else 1."""
    return 1 if (functools.reduce(np.bitwise_or, addresses, 4 * dims) & 15).any() else 4


def constant(array: np.ndarray, device: torch.device) -> Tensor:
    """Integers or records on the device, as int64 words that no kernel changes.

    The kernels of a step share most of theirs, and each upload costs about as much as a launch.
    """
    words = array if array.dtype.names else array.astype(np.int64, copy=False)
    return _uploaded(
        words.tobytes(), device, torch.get_device_module(device).current_stream(device)
    )


@functools.lru_cache(maxsize=256)
def _uploaded(data: bytes, device: torch.device, _stream: Any) -> Tensor:
    return send(np.frombuffer(data, np.int64).copy(), device)


def headers_at(stores: np.ndarray | list[int]) -> np.ndarray:
    """The `STORE` records at host addresses. That of 0 is all zeros."""
    size = layout.STORE.itemsize
    records = [ctypes.string_at(int(at), size) if at else _NO_STORE for at in stores]
    return np.frombuffer(b"".join(records), layout.STORE)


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
