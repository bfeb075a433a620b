"""Memory for tables and for each step's results.

At these sizes page faults cost more than the kernels. So large blocks ask for huge pages, and a
step's buffers are used again once the tensors on them are gone.
"""

import collections
import contextlib
import ctypes
import math
import mmap
import weakref
from typing import Any

import numpy as np
import torch

_HUGE_PAGE = 2 << 20
_SMALLEST_RECYCLED = 128 << 10
_MOST_IDLE_BYTES = 512 << 20
_CPU = torch.device("cpu")

FLOAT32, INT64, INT32 = map(np.dtype, ("f4", "i8", "i4"))
_NUMPY_TYPES = {torch.float32: FLOAT32, torch.int64: INT64, torch.int32: INT32}

_idle: dict[int, collections.deque[Any]] = collections.defaultdict(collections.deque)
_lent: dict[int, tuple[weakref.ref[np.ndarray], collections.deque[Any], Any]] = {}
"""By the id of a weak reference to an array: the reference, the idle blocks to join, the block."""


def zeroed(size: int) -> torch.Tensor:
    """`size` zero bytes. A large block takes memory only where it is written."""
    if size < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        alignment, block = 64, np.zeros(size + 64, np.uint8)
    else:
        whole_pages = (math.ceil(size / _HUGE_PAGE) + 1) * _HUGE_PAGE
        mapping = mmap.mmap(-1, whole_pages, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):  # The system may have no huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        alignment, block = _HUGE_PAGE, np.frombuffer(mapping, np.uint8)
    start = -block.ctypes.data % alignment
    return torch.from_numpy(block[start : start + size])


def touch(block: torch.Tensor) -> None:
    """Write to each huge page of zeroed bytes.

    A page that is read first maps the shared zero page, and a later write may split it.
    """
    block.numpy()[::_HUGE_PAGE] = 0


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Like `torch.empty`, on memory that is likely mapped already."""
    if math.prod(shape) * dtype.itemsize < _SMALLEST_RECYCLED or dtype not in _NUMPY_TYPES:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    return torch.from_numpy(empty_array(*shape, dtype=_NUMPY_TYPES[dtype]))


def empty_array(*shape: int, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_RECYCLED:
        return np.empty(shape, dtype)
    capacity = 1 << (size - 1).bit_length()
    idle = _idle[capacity]
    try:
        block = idle.pop()
    except IndexError:
        _trim()
        block = (ctypes.c_char * capacity).from_buffer(zeroed(capacity).numpy().data)
    # Over a block that is no array, `array` is the base of all its views, and tensors hold it too.
    array = np.ndarray(shape, dtype, block)
    reference = weakref.ref(array, _take_back)
    _lent[id(reference)] = reference, idle, block
    return array


def _take_back(reference: weakref.ref[np.ndarray]) -> None:
    _, idle, block = _lent.pop(id(reference))
    idle.append(block)


def _trim() -> None:
    """When the sizes in demand change, let go of blocks that nobody has asked for."""
    queues = list(_idle.items())
    if sum(capacity * len(blocks) for capacity, blocks in queues) > _MOST_IDLE_BYTES:
        for _, blocks in queues:
            blocks.clear()
