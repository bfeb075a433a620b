"""Collective operations over the ranks of a job. On one rank they make no call to torch.

Every rank of a group must call the same collectives in the same order.
"""

import atexit
import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from embedloom.errors import InputError
from embedloom.kernels import memory

T = TypeVar("T")


class Group:
    """Ranks that communicate. Get one from `world` or `new_group`; `Group()` is this process alone.

    Args:
        rank: This process's number in the group.
        size: The number of ranks.
        host: The process group for host data, or None for torch's default one.
        device: The process group for tensors on a GPU, or None for torch's default one.
    """

    def __init__(self, rank: int = 0, size: int = 1, host: Any = None, device: Any = None) -> None:
        self.rank, self.size = rank, size
        self._host, self._device = host, device
        self._tags = itertools.count()
        if size > 1:
            _let_gloo_finish_at_exit()

    def _backend_for(self, values: Tensor) -> Any:
        return self._host if values.is_cpu else self._device

    @property
    def _host_group(self) -> dist.ProcessGroup:
        """Its own methods skip the checks of `dist.isend`, which take as long as a small send."""
        return cast(dist.ProcessGroup, self._host or dist.group.WORLD)

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        if self.size > 1:
            dist.barrier(self._host)

    def broadcast(self, value: T, source: int = 0) -> T:
        """Return the `value` that rank `source` passed, which may be any picklable object."""
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source, self._host)
        return box[0]

    def broadcast_each(self, value: T) -> Iterator[T]:
        """Yield every rank's `value`, holding one at a time. All ranks must read to the end."""
        return (self.broadcast(value, source) for source in range(self.size))

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._host)
        return values

    def all_gather_floats(self, values: Sequence[float]) -> list[list[float]]:
        """Return a list for each of the `values`, which holds every rank's in order of rank."""
        if self.size == 1:
            return [[value] for value in values]
        # An all-to-all takes one hop, where gloo's all-gather goes round a ring.
        copies = np.tile(np.array(values, np.float64), (self.size, 1))
        return self.all_to_all_rows(copies).T.tolist()

    def all_reduce_floats(self, values: Sequence[float]) -> list[float]:
        """Return the sum of each of the `values` over the ranks, added in order of rank."""
        return [sum(column) for column in self.all_gather_floats(values)]

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the sum of the ranks' tensors, and leave `values` as it is."""
        if self.size > 1:
            values = values.clone()
            dist.all_reduce(values, group=self._backend_for(values))
        return values

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with those of rank 0."""
        for tensor in tensors if self.size > 1 else ():
            values = tensor.detach().contiguous()
            dist.broadcast(values, 0, self._backend_for(values))
            tensor.detach().copy_(values)

    def start_gathering(self, own: Tensor, result: Tensor) -> dist.Work:
        """Begin to write the ranks' equally long tensors into `result`. Returns what to wait on."""
        copies, group = own.repeat(self.size), self._backend_for(own)
        return dist.all_to_all_single(result, copies, group=group, async_op=True)

    def new_tag(self) -> int:
        """Return a tag that nothing else sends with. All ranks ask in the same order."""
        return next(self._tags)

    def send(self, values: Tensor, target: int, tag: int) -> dist.Work:
        """Begin to send a tensor on the CPU to one rank. Returns what to wait on."""
        return self._host_group.send([values], target, tag)

    def receive(self, values: Tensor, source: int, tag: int) -> dist.Work:
        """Begin to receive what one rank sends next with this tag, into a tensor on the CPU."""
        # torch's profiler crashes if a receive that it has recorded ends after the profile.
        if is_profiled := torch.autograd._profiler_enabled():
            torch.autograd._enable_record_function(False)
        try:
            return self._host_group.recv([values], source, tag)
        finally:
            if is_profiled:
                torch.autograd._enable_record_function(True)

    def all_to_all(self, values: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send the next `sent[r]` rows of `values` to each rank `r`, and take `received[r]`.

        Returns:
            The received rows, in order of their senders.
        """
        if self.size == 1:
            return values
        shape = (sum(received), *values.shape[1:])
        result = memory.empty(*shape, dtype=values.dtype, device=values.device)
        group = self._backend_for(values)
        dist.all_to_all_single(result, values, list(received), list(sent), group=group)
        return result

    def all_to_all_rows(self, matrix: np.ndarray) -> np.ndarray:
        """Send row `r` to rank `r`. Row `r` of the result came from rank `r`."""
        ones = [1] * self.size
        return self.all_to_all(torch.from_numpy(matrix), ones, ones).numpy()

    def run_and_gather(self, step: Callable[[], T]) -> list[T]:
        """Run `step` on every rank, so that it succeeds on all of them or raises on all of them.

        Returns:
            Every rank's result, in order of rank.

        Raises:
            Exception: What `step` raised here. If it failed only elsewhere, an `InputError` or
                `OSError` arrives as such and any other as a `RuntimeError`, naming the rank.
        """
        try:
            result = step()
        except Exception as error:
            self.all_gather_object(_for_other_ranks(error, self.rank))
            raise
        results = self.all_gather_object(result)
        for outcome in results:
            if isinstance(outcome, Exception):
                raise outcome
        return results

    def run(self, step: Callable[[], T]) -> T:
        """As `run_and_gather`, but each rank keeps its own result, which need not be picklable."""
        results: list[T] = []
        self.run_and_gather(lambda: results.append(step()))
        return results[0]

    def run_on_first(self, step: Callable[[], T]) -> T:
        """Run `step` on rank 0 alone. All ranks get its result, or fail as in `run_and_gather`."""
        results: list[Any] = self.run_and_gather(step if self.rank == 0 else lambda: None)
        return results[0]


def _for_other_ranks(error: Exception, rank: int) -> Exception:
    """A picklable copy of the error that says where it happened."""
    where = f"(on rank {rank})"
    if isinstance(error, InputError):
        return InputError(f"{error} {where}")
    if isinstance(error, OSError):
        return OSError(error.errno, f"{error.strerror or error} {where}", error.filename)
    return RuntimeError(f"{error!r} {where}")


def world() -> Group:
    """Return all ranks of the job, over torch's default process group."""
    return Group(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Group()


def new_group() -> Group:
    """Return all ranks, over new process groups, so that DDP's collectives never come between.

    Tensors on a GPU travel by the job's backend, and host data by gloo. This call is collective.
    """
    job = world()
    if job.size == 1:
        return job
    host = dist.new_group(backend="gloo")
    device = dist.new_group() if "nccl" in dist.get_backend_config() else host
    _keep_gloo_from_spinning()
    return Group(job.rank, job.size, host, device)


def training_group() -> Group:
    """As `new_group`, but made once for the job: a stream may be trained in countless rounds."""
    return _group_beside(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _group_beside(_default: dist.ProcessGroup | None) -> Group:
    return new_group()


@functools.cache
def _let_gloo_finish_at_exit() -> None:
    """Give up the GIL for a moment before Python shuts down.

    A gloo thread may still have to free the last collective's tensors, for which it takes the GIL.
    If it asks during the shutdown, the process aborts.
    """
    atexit.register(time.sleep, 0.1)


def _keep_gloo_from_spinning() -> None:
    """Let gloo's network threads wait for their turn on a core, and not take it when they wake.

    Such a thread spins on a lock that a sender holds. If it has taken that sender's core, it does
    so for a whole time slice, which makes a small message take milliseconds where all cores work.
    """
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # The thread has ended, or a sandbox forbids this.
            if (thread / "comm").read_bytes().startswith(b"gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
