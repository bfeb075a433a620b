"""The simulated device's memory and the host's pinned memory: what a kernel may touch."""

import bisect
import collections
import threading

import numpy as np
import torch

DEVICE_TYPE = "sim"

# NaN in every floating type, and a huge number in every integer type.
POISON = 0x7FF7

_ALIGNMENT = 512  # that of CUDA's caching allocator; also the gap between two blocks
_QUARANTINE_BYTES = 64 << 20

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class _Heap:
    def __init__(self):
        self.lock = threading.Lock()
        self.starts, self.ends, self.pinned = [], [], set()
        # The garbage collector frees at any moment, also under the lock, so frees are queued.
        self.freed = collections.deque()
        # Freed memory is held for a while, or a stale address would soon be valid again.
        self.quarantine, self.quarantined = collections.deque(), 0
        self.live_bytes = self.peak_bytes = 0

    def add(self, block):
        with self.lock:
            self.collect()
            at = bisect.bisect(self.starts, block.start)
            self.starts.insert(at, block.start)
            self.ends.insert(at, block.start + block.size)
            if block.pinned:
                self.pinned.add(block.start)
            self.live_bytes += 0 if block.pinned else block.size
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def collect(self):
        while self.freed:
            start, device_bytes, raw = self.freed.popleft()
            at = bisect.bisect_left(self.starts, start)
            del self.starts[at], self.ends[at]
            self.pinned.discard(start)
            self.live_bytes -= device_bytes
            self.quarantine.append(raw)
            self.quarantined += raw.nbytes
        while self.quarantined > _QUARANTINE_BYTES:
            self.quarantined -= self.quarantine.popleft().nbytes

    def blocks_at(self, addresses, width, access):
        """The starts of the live blocks that hold `width` bytes at each of the addresses."""
        found = []
        with self.lock:
            self.collect()
            while addresses.size:
                lowest = int(addresses.min())
                at = bisect.bisect(self.starts, lowest) - 1
                if at < 0 or lowest + width > self.ends[at]:
                    raise RuntimeError(f"illegal {access} of {width} bytes at {lowest:#x}")
                found.append(self.starts[at])
                addresses = addresses[addresses > self.ends[at] - width]
        return found


heap = _Heap()


class _Block:
    """One allocation. It lives as long as the storage that it hangs on."""

    def __init__(self, size, pinned):
        self.raw = np.full(size // 2 + _ALIGNMENT, POISON, np.uint16)
        address = self.raw.ctypes.data
        self.start, self.size, self.pinned = address + -address % _ALIGNMENT, size, pinned
        self.host = self.storage("cpu")
        self.filled = None
        """The moment of the last copy into it, which other streams must wait for."""
        self.freed = heap.freed
        heap.add(self)

    def storage(self, device):
        return torch._C._construct_storage_from_data_pointer(
            self.start, torch.device(device), self.size
        )

    def __del__(self):
        self.raw.fill(POISON)
        self.freed.append((self.start, 0 if self.pinned else self.size, self.raw))


def on_cpu_kernel(operator, *args, **kwargs):
    """For operators that only touch sizes and strides, whose CPU kernel serves every device."""
    return operator.redispatch(_CPU_KERNEL, *args, **kwargs)


def allocate(size, stride, dtype, *, pinned=False):
    span = 0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    block = _Block(span * dtype.itemsize, pinned)
    storage = block.storage("cpu" if pinned else f"{DEVICE_TYPE}:0")
    storage.block = block
    tensor = (
        torch.empty(0, dtype=dtype, device="cpu")
        if pinned
        else torch._C._acc.create_empty_tensor((0,), dtype)
    )
    return point(tensor, storage, 0, size, stride)


def allocate_like(tensor, *, pinned=False):
    return allocate(tensor.shape, tensor.stride(), tensor.dtype, pinned=pinned)


def point(tensor, storage, offset, size, stride):
    on_cpu_kernel(
        torch.ops.aten.set_.source_Storage_storage_offset, tensor, storage, offset, size, stride
    )
    return tensor


def block_of(tensor):
    return getattr(tensor.untyped_storage(), "block", None)


def is_pinned(tensor):
    return tensor.is_cpu and block_of(tensor) is not None


def host_view(tensor):
    """A CPU tensor over a device tensor's memory. It does not keep that memory alive."""
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(block_of(tensor).host, tensor.storage_offset(), tensor.shape, tensor.stride())


def poison(tensor):
    filler = np.full(4, POISON, np.uint16).view(np.uint8)[: tensor.element_size()]
    tensor.copy_(torch.from_numpy(filler).view(tensor.dtype)[0])
