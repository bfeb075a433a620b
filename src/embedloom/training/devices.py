"""Where a rank computes: its device, its replica of the model, and its share of each batch."""

import contextlib
import errno
import itertools
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from embedloom.distributed.collectives import training_group, world
from embedloom.errors import InputError
from embedloom.kernels import checked_device
from embedloom.kernels.transfers import send
from embedloom.nn import dense_state_dict
from embedloom.nn.anchors import dense_weights
from embedloom.nn.parallel import shard_tables
from embedloom.training.config import RunConfig
from embedloom.training.task import Rows

T = TypeVar("T")

_MEMORY_REMEDY = (
    "Lower train.batch_size, or set tables.gpu_budget on a GPU and tables.memory_budget on the CPU"
)
_CGROUP_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)

ON_THE_CPU = "device=cpu"
"""The first override when a trained model is used: where it was trained does not matter then."""


def take_device(name: str) -> torch.device:
    """Return this rank's device for the config key `device`. A GPU becomes the current one.

    Raises:
        InputError: If there is no such device, or there are fewer GPUs than ranks.
    """
    try:
        device = checked_device(name)
    except InputError as error:
        raise InputError(f"{error}. To use the CPU, add --set {ON_THE_CPU}") from None
    if device.type == "cpu":
        return device
    module = torch.get_device_module(device)
    if world().size > 1:
        if ":" in name:
            raise InputError(
                f"each rank takes a GPU of its own, so device is {device.type}, not {name}. "
                "Choose the GPUs with CUDA_VISIBLE_DEVICES"
            )
        index, gpus = int(os.environ.get("LOCAL_RANK", device.index)), module.device_count()
        if (here := max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 0)))) > gpus:
            raise InputError(
                f"there are {here} ranks on this machine, each of which needs a GPU of its own, "
                f"and it has {gpus}"
            )
        device = torch.device(device.type, index)
    module.set_device(device)
    return device


def memory_limit() -> int:
    """Return the bytes that this process may use, by its machine, `ulimit` and container."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(path.read_text()))
    return min(limit for limit in limits if limit > 0)


@contextlib.contextmanager
def explained_memory(remedy: str) -> Iterator[None]:
    """Turn running out of memory, on the host or a GPU, into an `InputError` with `remedy`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(f"the GPU is out of memory. {remedy}") from error
    except (MemoryError, OSError, RuntimeError) as error:
        # Neither mmap nor torch's CPU allocator has an error type of its own for this.
        if not isinstance(error, MemoryError) and os.strerror(errno.ENOMEM) not in str(error):
            raise
        raise InputError(f"the process is out of memory. {remedy}") from error


@contextlib.contextmanager
def reproducibly(device: torch.device) -> Iterator[None]:
    """Make torch add up in a fixed order: on one thread, and on a GPU without atomics."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        yield


def equal_share(total: int) -> tuple[int, int]:
    """Return the range of `total` things that is this rank's when all ranks take equal parts."""
    job = world()
    return total * job.rank // job.size, total * (job.rank + 1) // job.size


class Replica:
    """This rank's copy of a model, with its tables sharded over the ranks.

    A global batch is cut into slices, and each rank takes a run of them. There is one slice per
    rank, or under `deterministic` a fixed number, whatever the number of ranks.

    Attributes:
        device: Where the model is.
        model: The model.
        backend: The tables' backend, on several ranks or under `deterministic`. Otherwise None.
        num_slices: How many slices a batch has.
        own_slices: The indices of this rank's slices.
    """

    def __init__(self, model: nn.Module, config: RunConfig) -> None:
        self.device, self._deterministic = take_device(config.device), config.deterministic
        self.model, self.backend = model.to(self.device), None
        self._bf16 = config.train.precision == "bf16"
        self.num_slices = config.train.num_slices if config.deterministic else world().size
        self.own_slices = range(*equal_share(self.num_slices))
        self._buffers: list[str] = []
        if config.deterministic:
            _refuse_running_statistics(model)
            self.backend = shard_tables(model, training_group(), ordered=True)
        elif world().size > 1:
            self.backend = shard_tables(model, training_group())
            state, buffers = dense_state_dict(model), dict(model.named_buffers())
            self.backend.ranks.copy_from_first([*dense_weights(model), *buffers.values()])
            self._buffers = [name for name in buffers if name in state]

    def share_buffers(self) -> None:
        """Take rank 0's running statistics and the like, as DDP does before a forward pass."""
        if self.backend is not None and self._buffers:
            self.backend.ranks.copy_from_first(list(map(self.model.get_buffer, self._buffers)))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[Self]:
        """Put the model in eval mode for the block, and then in training mode."""
        self.model.eval()
        try:
            yield self
        finally:
            self.model.train()

    def share(self, global_rows: int) -> tuple[int, int]:
        """Return the range of a global batch's rows that this rank computes."""
        bounds = self._bounds(global_rows)
        return bounds[0], bounds[-1]

    def slices(self, batch: Rows) -> Iterator[tuple[int, Rows]]:
        """Yield this rank's slices with their indices. `deterministic` leaves out empty ones."""
        if not self._deterministic:
            yield self.own_slices.start, batch
            return
        bounds = self._bounds(batch.global_rows)
        for index, (low, high) in zip(self.own_slices, itertools.pairwise(bounds), strict=True):
            if low < high:
                # Copied, since vector kernels round differently at different alignments.
                yield index, batch[low - bounds[0] : high - bounds[0]].clone()

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context that sets `train.precision`."""
        if self._bf16:
            return torch.autocast(self.device.type, torch.bfloat16)
        return contextlib.nullcontext()

    def infer(self, compute: Callable[[nn.Module, Any], T], batch: Rows) -> list[T]:
        """Call `compute(model, rows)` on the device, without gradients. This is collective.

        Args:
            compute: Is called once, or under `deterministic` once for each slice.
            batch: This rank's share, on the host.

        Returns:
            What the calls returned, in order of their rows.
        """
        results = []
        self.share_buffers()
        for _, rows in self.slices(batch):
            rows = rows.map(lambda tensor: send(tensor, self.device))
            with torch.no_grad(), self.autocast():
                results.append(compute(self.model, rows))
        if self.backend is not None:
            self.backend.synchronize()
        return results

    def _bounds(self, global_rows: int) -> list[int]:
        edges = range(self.own_slices.start, self.own_slices.stop + 1)
        return [global_rows * edge // self.num_slices for edge in edges]


def _refuse_running_statistics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            raise InputError(
                f"deterministic = true cannot train {name} ({type(module).__name__}): its "
                "running statistics depend on which rank sees which rows. Use LayerNorm"
            )


@contextlib.contextmanager
def open_replica(model: nn.Module, config: RunConfig) -> Iterator[Replica]:
    """Yield the model's `Replica`, with torch set up as the config asks. This is collective."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(explained_memory(_MEMORY_REMEDY))
        if config.deterministic:
            stack.enter_context(reproducibly(take_device(config.device)))
        yield Replica(model, config)


class PrefetchedBatch(NamedTuple):
    """A batch on its way to the device."""

    on_host: Rows
    on_device: Callable[[], Rows]
    """Returns the copy, and makes the GPU work that is queued afterwards wait for it."""


class DevicePrefetcher:
    """Copies the next batch to the GPU on a separate stream, while the current step runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream = None if device.type == "cpu" else self._module.Stream(device)

    def __call__(self, batch: Rows) -> PrefetchedBatch:
        if self._stream is None:
            return PrefetchedBatch(batch, lambda: batch)
        working = self._module.current_stream(self._device)

        def copy(tensor: Tensor) -> Tensor:
            moved = send(tensor, self._device)
            moved.record_stream(working)  # or a later batch could take its memory too soon
            return moved

        with self._module.stream(self._stream):
            moved = batch.map(copy)
        done = self._stream.record_event()

        def on_device() -> Rows:
            working.wait_event(done)
            return moved

        return PrefetchedBatch(batch, on_device)
