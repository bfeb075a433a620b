"""Reading ahead of the training step, in an order that never depends on timing."""

import collections
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, Generic, Self, TypeVar

from embedloom.errors import InputError

Item = TypeVar("Item")

_QUEUE_BYTES = 64 << 20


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


class _ByteQueue(queue.Queue[Any]):
    """A queue that is full at `depth` items or `_QUEUE_BYTES`, but always has room for two."""

    def __init__(self, depth: int, size: Callable[[Any], int]) -> None:
        super().__init__(_QUEUE_BYTES)
        self._least, self._size, self._bytes = -(-_QUEUE_BYTES // max(depth, 2)), size, 0

    def _qsize(self) -> int:
        return self._bytes

    def _put(self, item: Any) -> None:
        size = 0 if isinstance(item, BaseException) else self._size(item)
        size = min(max(size, self._least), _QUEUE_BYTES // 2)
        self._bytes += size
        self.queue.append((item, size))

    def _get(self) -> Any:
        item, size = self.queue.popleft()
        self._bytes -= size
        return item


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
        stop = threading.Event()
        self._items: queue.Queue[Item | BaseException] = _ByteQueue(depth, size)
        thread = threading.Thread(
            target=_run, args=(produce(stop), self._items, stop), name="embedloom-read", daemon=True
        )
        self._process = os.getpid()
        self._finish = weakref.finalize(self, _stop, thread, self._items, stop, self._process)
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
        item = self._items.get()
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


def _run(items: Generator[Item, None, None], out: queue.Queue, stop: threading.Event) -> None:
    try:
        with contextlib.closing(items):
            for item in items:
                out.put(item)
                if stop.is_set():
                    return
        out.put(StopIteration())
    except BaseException as error:
        out.put(error)


def _stop(
    thread: threading.Thread, items: queue.Queue, stop: threading.Event, process: int
) -> None:
    if os.getpid() != process:  # A forked child has no such thread, and may find its locks held.
        return
    stop.set()
    with contextlib.suppress(queue.Empty):
        while True:  # The thread puts at most two more, and there is now room for those.
            items.get_nowait()
    # The garbage collector may call this on a reader thread, which must not wait for itself.
    if not threading.current_thread().name.startswith("embedloom-"):
        thread.join()
