"""This process's part in a job of several ranks: joining it, and ending it when any rank fails.

Failures go through the rendezvous store, because the other ranks may be blocked in a collective.
A thread on each rank polls that store, and pings the next rank to learn whether it is alive.
"""

import collections
import contextlib
import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from embedloom.distributed.launch import STORE_VARIABLE, is_rank
from embedloom.errors import InputError
from embedloom.signals import Stopped

PING_SECONDS = 1.0
_MISSED_PINGS = 20
QUEUED_REPLIES = 1800

_JOIN_TIMEOUT = timedelta(minutes=30)
# The watchdog finds dead ranks, so the others may wait long for one that saves or exports.
_WATCHED_TIMEOUT = timedelta(days=1)


@contextlib.contextmanager
def joined_job() -> Iterator[None]:
    """Join the other ranks, if there are any, for the length of the block.

    An error in the block ends every rank's process with one message: with status 2 for bad input,
    130 for Ctrl-C and 1 for anything else. `Stopped`, which all ranks raise together, passes.
    """
    if not is_rank() or int(os.environ["WORLD_SIZE"]) == 1 or dist.is_initialized():
        yield
        return
    if STORE_VARIABLE in os.environ:
        threading.Thread(target=_exit_with_launcher, daemon=True).start()
    # NCCL connects at the first collective of GPU tensors, so a run on the CPU never uses it.
    has_gpus = dist.is_nccl_available() and torch.cuda.is_available()
    watchdog = _Watchdog(init_process_group(has_gpus, _WATCHED_TIMEOUT))
    rank = dist.get_rank()
    try:
        watchdog.start()  # Another rank may fail while this one is still starting.
        try:
            yield
        except Stopped:
            watchdog.finish()
            raise
        watchdog.finish()
    except Stopped:
        raise
    except KeyboardInterrupt:
        watchdog.fail(f"rank {rank} was interrupted", 130)
    except (InputError, OSError) as error:
        watchdog.fail(f"rank {rank}: {error}", 2)
    except Exception as error:
        if isinstance(error, RuntimeError) and "gloo" in str(error):
            watchdog.fail_disconnected(error)
        watchdog.fail(f"rank {rank} crashed:\n{traceback.format_exc().rstrip()}", 1)


def init_process_group(nccl: bool, timeout: timedelta | None = None) -> dist.Store:
    """Start torch's default process group, also after torchrun has restarted the ranks.

    Args:
        nccl: Whether tensors on a GPU travel by NCCL. All others travel by gloo.
        timeout: How long a collective waits. By default, as in torch.

    Returns:
        The rendezvous store, without the keys of earlier attempts.
    """
    path = os.environ.get(STORE_VARIABLE)
    url = f"file://{path}" if path else "env://"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store, _, _ = next(dist.rendezvous(url, rank, size))
    store.set_timeout(_JOIN_TIMEOUT)
    attempt = _agree_on_attempt(dist.PrefixStore("embedloom", store), rank, size)
    store = dist.PrefixStore(f"embedloom/{attempt}", store)
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    return store


def _agree_on_attempt(store: dist.Store, rank: int, size: int) -> str:
    """Return a name that the ranks of this attempt share, and that no earlier attempt had.

    torchrun keeps its store over restarts, and each host counts them on its own. So every rank
    asks rank 0 under a new random token, and rank 0 answers until each has confirmed.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"request/{rank}", token)
        attempt = store.get(f"answer/{token}").decode()
        store.set(f"confirmed/{attempt}/{rank}", "")
        return attempt
    deadline = time.monotonic() + _JOIN_TIMEOUT.total_seconds()
    missing = list(range(1, size))
    while missing := [r for r in missing if not store.check([f"confirmed/{token}/{r}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {missing[0]} did not join the job within {_JOIN_TIMEOUT}")
        for other in missing:  # Its request may still be that of an earlier attempt.
            store.set(f"answer/{store.get(f'request/{other}').decode()}", token)
        time.sleep(0.01)
    return token


def _exit_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


class _Watchdog:
    """Ends this process once any rank has failed, or the next rank has stopped answering pings.

    A ping is a receive, and its reply is a send that was queued long before. Gloo's own thread
    delivers it, so a rank that is busy still answers, even while it holds the GIL.
    """

    def __init__(self, store: dist.Store) -> None:
        # A client serves one call at a time, and the main thread's may wait, as in `new_group`.
        self._store = store.clone()  # type: ignore[attr-defined]
        self._rank, size = dist.get_rank(), dist.get_world_size()
        self._previous, self._next = (self._rank - 1) % size, (self._rank + 1) % size
        self._replies: collections.deque[object] = collections.deque(maxlen=QUEUED_REPLIES)
        self._missed_pings = 0
        self._finished = threading.Event()
        self._failing = threading.Lock()
        # Two threads, because a call to a frozen rank or a vanished host does not return.
        self._threads = [
            threading.Thread(target=work, daemon=True) for work in (self._ping, self._count_missed)
        ]

    def start(self) -> None:
        """Begin to ping the next rank, and to answer the previous one. This call is collective."""
        self._group = dist.new_group(backend="gloo", timeout=_WATCHED_TIMEOUT)
        self._queue_replies(QUEUED_REPLIES)
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        """Wait for all ranks to finish too, and leave the job."""
        dist.barrier()
        self._finished.set()
        for thread in self._threads:
            thread.join()
        dist.barrier()  # Rank 0 may host the store, so it stays until no thread uses it.
        dist.destroy_process_group()

    def fail(self, message: str, status: int) -> NoReturn:
        """End this process with the job's first failure, which is printed once on each host."""
        self._failing.acquire()
        first_on_host = True
        with contextlib.suppress(RuntimeError):  # The store has gone with its host.
            first = self._store.compare_set("failure", "", f"{status} {message}").decode()
            code, _, message = first.partition(" ")
            status = int(code)
            first_on_host = self._store.add(f"printed/{os.environ.get('GROUP_RANK')}", 1) == 1
        _exit(message if first_on_host else None, status)

    def fail_disconnected(self, error: RuntimeError) -> NoReturn:
        """As `fail`, after a pause in which the launcher or the lost rank can name the cause."""
        time.sleep(PING_SECONDS)
        self.fail(f"rank {self._rank} lost its connection to the job: {error}", 1)

    def _queue_replies(self, count: int) -> None:
        reply = torch.zeros(1, device="cpu")
        self._replies.extend(dist.isend(reply, self._previous, self._group) for _ in range(count))

    def _ping(self) -> None:
        replaced = 0
        try:
            while not self._finished.wait(PING_SECONDS):
                if self._store.check(["failure"]):
                    self.fail("another rank failed", 1)
                dist.recv(torch.empty(1, device="cpu"), self._next, self._group)
                self._missed_pings = 0
                self._store.add(f"replies/{self._next}", 1)
                used = self._store.add(f"replies/{self._rank}", 0)
                self._queue_replies(used - replaced)
                replaced = used
        except RuntimeError as error:
            self.fail_disconnected(error)

    def _count_missed(self) -> None:
        # Counted, not timed, so that a job that is suspended as a whole lives on.
        while not self._finished.wait(PING_SECONDS):
            self._missed_pings += 1
            if self._missed_pings > _MISSED_PINGS:
                seconds = _MISSED_PINGS * PING_SECONDS
                _exit(f"rank {self._next} sent no heartbeat for {seconds:g} seconds", 1)


def _exit(message: str | None, status: int) -> NoReturn:
    if message:
        print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(status)  # An orderly exit would wait for collectives that never end.
