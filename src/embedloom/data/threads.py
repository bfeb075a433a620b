"""Reading ahead of the training step, in an order that never depends on timing."""

import collections
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future
from typing import Generic, Self, TypeVar

Item = TypeVar("Item")


def in_order(
    tasks: Iterator[Callable[[], Item]], pool: Executor | None, ahead: int
) -> Generator[Item, None, None]:
    """The tasks' results. An error in making a task comes after the results of those before it."""
    if pool is None:
        yield from (task() for task in tasks)
        return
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
    """Ends a producer that is asked to stop between two of its items."""


class ReadAhead(Generic[Item]):
    """Iterates over what a thread produces. Closing or dropping it ends that thread."""

    def __init__(
        self, produce: Callable[[threading.Event], Generator[Item, None, None]], depth: int
    ) -> None:
        """`produce` is given an event that is set when it should stop."""
        stop = threading.Event()
        self._items: queue.Queue[Item | BaseException] = queue.Queue(max(depth, 2))
        thread = threading.Thread(
            target=_run, args=(produce(stop), self._items, stop), name="embedloom-read", daemon=True
        )
        self._finish = weakref.finalize(self, _stop, thread, self._items, stop)
        thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if not self._finish.alive:
            raise StopIteration
        item = self._items.get()
        if isinstance(item, BaseException):
            self.close()
            raise item
        return item

    def close(self) -> None:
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


def _stop(thread: threading.Thread, items: queue.Queue, stop: threading.Event) -> None:
    stop.set()
    with contextlib.suppress(queue.Empty):
        while True:  # The thread puts at most two more, and there is now room for those.
            items.get_nowait()
    if not threading.current_thread().name.startswith("embedloom-"):  # Collection runs anywhere.
        thread.join()
