"""This process's part in a job of several ranks: joining it, and failing together.

Collectives cannot carry bad news, since the others may be waiting in any of them. So a failing rank
leaves its message in the store where the ranks met, and a thread on each rank watches that store.
"""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import NoReturn

import torch
import torch.distributed as dist

from embedloom.distributed.launch import STORE_VARIABLE, is_rank
from embedloom.errors import InputError
from embedloom.signals import Stopped

_BEAT_SECONDS = 1.0
_SILENT_BEATS = 20


@contextlib.contextmanager
def joined_job() -> Iterator[None]:
    """Join the other ranks, if there are any. An error in the body ends every rank's process."""
    if not is_rank() or int(os.environ["WORLD_SIZE"]) == 1 or dist.is_initialized():
        yield
        return
    if path := os.environ.get(STORE_VARIABLE):
        threading.Thread(target=_leave_with_launcher, daemon=True).start()
    store, rank, count = next(
        dist.rendezvous(f"file://{path}", int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        if path
        else dist.rendezvous("env://")
    )
    # torchrun keeps its store when it restarts the ranks.
    store = dist.PrefixStore(f"embedloom/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    # NCCL connects at the first collective of GPU tensors, so a run on the CPU never uses it.
    has_gpus = dist.is_nccl_available() and torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if has_gpus else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    watch = _Watch(store, rank, count)
    try:
        try:
            yield
        except Stopped:
            watch.finish()
            raise
        watch.finish()
    except Stopped:
        raise
    except KeyboardInterrupt:
        watch.fail(f"rank {rank} was interrupted", 130)
    except InputError as error:
        watch.fail(f"rank {rank}: {error}", 2)
    except Exception as error:
        if isinstance(error, RuntimeError) and "gloo" in str(error):
            watch.lose_contact(f"rank {rank} lost its connection to another rank: {error}")
        watch.fail(f"rank {rank} crashed:\n{traceback.format_exc().rstrip()}", 1)


def _leave_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


class _Watch:
    """Ends this process once any rank has failed, or the next rank has fallen silent."""

    def __init__(self, store: dist.Store, rank: int, count: int) -> None:
        self._store, self._rank, self._next = store, rank, (rank + 1) % count
        self._silent_beats = 0
        self._finished = threading.Event()
        self._failing = threading.Lock()
        # Two threads, because a call to a store on a vanished host does not return.
        self._threads = [
            threading.Thread(target=work, daemon=True) for work in (self._beat, self._count_silence)
        ]
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        dist.barrier()
        self._finished.set()
        for thread in self._threads:
            thread.join()
        dist.barrier()  # rank 0 may hold the store
        dist.destroy_process_group()

    def lose_contact(self, message: str) -> NoReturn:
        self._finished.wait(_BEAT_SECONDS)  # the launcher or the lost rank may know more
        self.fail(message, 1)

    def fail(self, message: str, status: int) -> NoReturn:
        """The job's first failure is printed once on each host."""
        self._failing.acquire()
        first_on_host = True
        with contextlib.suppress(RuntimeError):  # the store has gone with its host
            first = self._store.compare_set("failure", "", f"{status} {message}").decode()
            code, _, message = first.partition(" ")
            status = int(code)
            first_on_host = self._store.add(f"printed/{os.environ.get('GROUP_RANK')}", 1) == 1
        _leave(message if first_on_host else None, status)

    def _beat(self) -> None:
        heard = 0
        while not self._finished.wait(_BEAT_SECONDS):
            try:
                if self._store.check(["failure"]):
                    self.fail("another rank failed", 1)
                self._store.add(f"beats/{self._rank}", 1)
                beats = self._store.add(f"beats/{self._next}", 0)
            except RuntimeError as error:
                self.fail(f"rank {self._rank} lost its connection to the job: {error}", 1)
            if beats > heard:
                heard, self._silent_beats = beats, 0

    def _count_silence(self) -> None:
        # Beats are counted, not seconds, so a job that is suspended as a whole lives on.
        while not self._finished.wait(_BEAT_SECONDS):
            self._silent_beats += 1
            if self._silent_beats > _SILENT_BEATS:
                _leave(f"rank {self._rank} has had no sign of life from rank {self._next}", 1)


def _leave(message: str | None, status: int) -> NoReturn:
    if message:
        print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(status)  # an orderly exit would wait for collectives that never end
