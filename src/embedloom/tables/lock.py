"""The lock on a module's tables, needed because growth moves their memory."""

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet["Lock"] = weakref.WeakSet()


class Lock:
    """A reentrant lock that is free again in a copy, and in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


def _free_all() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_all)
