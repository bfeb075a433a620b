"""The save that this process is writing beside training. There is at most one at a time."""

import atexit
import concurrent.futures.thread  # noqa: F401  (see the end of this file)
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from embedloom.kernels.cpu.threads import work_alone

_pending: "PendingSave | None" = None
_failed_at_exit = False


class PendingSave:
    """A checkpoint that is being written. `embedloom.async_save` returns one.

    Attributes:
        path: The checkpoint's folder.
        base: For a delta, the folder of the checkpoint that it rests on.
    """

    def __init__(
        self, path: Path, base: Path | None, write: Callable[[], None], cancel: Callable[[], None]
    ) -> None:
        global _pending
        self.path, self.base, self._cancel = path, base, cancel
        self._error: BaseException | None = None
        self._ended = threading.Event()

        def work() -> None:
            work_alone()
            try:
                write()
            except BaseException as error:
                self._error = error
            finally:
                self._cancel = lambda: None
                self._ended.set()

        threading.Thread(target=work, name="embedloom-save", daemon=True).start()
        _pending = self

    def done(self) -> bool:
        """Return whether `wait` would return or raise at once."""
        return self._ended.is_set()

    def wait(self) -> None:
        """Wait until the checkpoint is whole and on the disk.

        Raises:
            InputError: It could not be written. The folder's previous checkpoint is unchanged.
        """
        self._ended.wait()
        self._forget()
        if self._error is not None:
            raise self._error

    def cancel(self) -> None:
        """Give up, unless the rows are written already, and wait until the folder is left alone."""
        self._cancel()
        self._ended.wait()
        self._forget()

    def _forget(self) -> None:
        global _pending
        if _pending is self:
            _pending = None


def pending_save() -> PendingSave | None:
    """Return the save that nobody has waited for yet, if there is one."""
    return _pending


def wait_for_save(within: Path | None = None) -> None:
    """Wait for the pending save and raise its error. With `within`, only for one in that folder."""
    if (save := _pending) and (within is None or save.path.is_relative_to(within.resolve())):
        save.wait()


def _wait_at_exit() -> None:
    global _failed_at_exit
    try:
        wait_for_save()
    except KeyboardInterrupt:
        if _pending:
            _pending.cancel()
        raise
    except Exception:
        print("A checkpoint that was being saved in the background is missing:", file=sys.stderr)
        if multiprocessing.parent_process():  # It runs no `atexit`, but heeds an exception.
            raise
        traceback.print_exc()
        _failed_at_exit = True


def _set_exit_status() -> None:
    if _failed_at_exit:  # An exception at exit would leave the status at 0.
        sys.stdout.flush()
        os._exit(1)


def _forget_in_child() -> None:
    global _pending
    _pending = None


# `atexit` is too late to wait: by then thread pools refuse work. Their own hook was registered by
# the import above, so it runs after this one.
threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
atexit.register(_set_exit_status)
os.register_at_fork(after_in_child=_forget_in_child)
