"""Reading ahead of the training step, in an order that never depends on timing."""

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, Generic, Self, TypeVar

import torch

from embedloom.errors import InputError

Item = TypeVar("Item")

_QUEUE_BYTES = 64 << 20
_MOST_THREADS = 4


def default_threads() -> int:
    """Returns how many threads decode: as many as torch uses, up to four."""
    return min(torch.get_num_threads(), _MOST_THREADS)


class Workers:
    """The threads that decode for one pass. Leaving its context ends them.

    Args:
        threads: How many. With 1, the caller's own thread does the work.
        stop: Ends the work with `StoppedError` once it is set.
    """

    def __init__(self, threads: int = 1, stop: threading.Event | None = None) -> None:
        self._pool = ThreadPoolExecutor(threads, "embedloom-decode") if threads > 1 else None
        self._threads, self._stop = threads, stop or threading.Event()

    def map(self, tasks: Iterator[Callable[[], Item]]) -> Generator[Item, None, None]:
        """Yields the tasks' results in order. An error is raised after the results before it."""
        pool = self._pool
        for result in _map_ahead(tasks, pool, self._threads) if pool else (t() for t in tasks):
            if self._stop.is_set():
                raise StoppedError
            yield result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _map_ahead(tasks: Iterator[Callable[[], Item]], pool: Executor, ahead: int) -> Iterator[Item]:
    pending: collections.deque[Future[Item]] = collections.deque()
    failure = None
    while True:
        try:
            pending.append(pool.submit(next(tasks)))
        except StopIteration:
            break
        except Exception as error:
            failure = error
            break
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
    if failure:
        raise failure


class StoppedError(Exception):
    """Raised within a producer that is asked to stop before its next item is ready."""


class _Queue:
    """A queue that is full at `depth` items or `_QUEUE_BYTES`, but always has room for two.

    Once it is full, the producer sleeps until it is half empty. Waking that thread for every item
    would take the GIL from each training step.
    """

    def __init__(self, depth: int, size: Callable[[Any], int]) -> None:
        self._least, self._size, self._bytes = -(-_QUEUE_BYTES // max(depth, 2)), size, 0
        self._items: collections.deque[tuple[Any, int]] = collections.deque()
        self._changed, self._is_full = threading.Condition(), False
        self.closed = threading.Event()

    def put(self, item: Any) -> None:
        size = 0 if isinstance(item, BaseException) else self._size(item)
        size = min(max(size, self._least), _QUEUE_BYTES // 2)
        with self._changed:
            while self._is_full and not self.closed.is_set():
                self._changed.wait()
            self._items.append((item, size))
            self._bytes += size
            self._is_full = self._bytes >= _QUEUE_BYTES
            self._changed.notify()

    def get(self) -> Any:
        with self._changed:
            while not self._items:
                self._changed.wait()
            item, size = self._items.popleft()
            self._bytes -= size
            if self._is_full and self._bytes <= _QUEUE_BYTES // 2:
                self._is_full = False
                self._changed.notify_all()
        return item

    def close(self) -> None:
        self.closed.set()
        with self._changed:
            self._items.clear()
            self._changed.notify_all()


class ReadAhead(Generic[Item]):
    """Iterates over what a thread produces. Closing or dropping it ends that thread.

    Args:
        produce: Yields the items. It is given an event that is set when it should stop.
        depth: The most items that may wait.
        size: Gives an item's bytes. Beyond two items, at most 64 MiB wait.
    """

    def __init__(
        self,
        produce: Callable[[threading.Event], Generator[Item, None, None]],
        depth: int,
        size: Callable[[Item], int],
    ) -> None:
        self._items = items = _Queue(depth, size)
        thread = threading.Thread(
            target=_run, args=(produce(items.closed), items), name="embedloom-read", daemon=True
        )
        self._process = os.getpid()
        self._finish = weakref.finalize(self, _stop, thread, items, self._process)
        thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if not self._finish.alive:
            raise StopIteration
        if os.getpid() != self._process:
            raise InputError(
                "these batches were started before a fork, and their thread did not follow:"
                " call batches() again in this process"
            )
        item: Item | BaseException = self._items.get()
        if isinstance(item, BaseException):
            self.close()
            raise item
        return item

    def close(self) -> None:
        """Ends the thread, and waits for it."""
        self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _run(items: Generator[Item, None, None], out: _Queue) -> None:
    try:
        with contextlib.closing(items):
            for item in items:
                out.put(item)
                if out.closed.is_set():
                    return
        out.put(StopIteration())
    except BaseException as error:
        out.put(error)


def _stop(thread: threading.Thread, items: _Queue, process: int) -> None:
    if os.getpid() != process:  # A forked child has no such thread, and may find its locks held.
        return
    items.close()
    # The garbage collector may call this on a reader thread, which must not wait for itself.
    if not threading.current_thread().name.startswith("embedloom-"):
        thread.join()
