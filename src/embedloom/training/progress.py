"""Progress on stderr: a live bar on a terminal, and plain lines anywhere else."""

import contextlib
import contextvars
import logging
import sys
import time
from collections.abc import Iterator

from rich import progress
from rich.console import Console

from embedloom.distributed.collectives import world
from embedloom.logs import logging_to_stderr

_SECONDS_BETWEEN_LINES = 2.0

_VERBOSE = contextvars.ContextVar("verbose", default=True)


def is_shown() -> bool:
    """Whether this rank, and this thread, shows progress."""
    return _VERBOSE.get() and world().rank == 0


def shows_bar() -> bool:
    """Whether progress is shown as a bar, which needs a total."""
    return sys.stderr.isatty()


@contextlib.contextmanager
def shown(verbose: bool) -> Iterator[None]:
    """Show progress and the package's log as a command does, or else only its warnings."""
    log, token = logging.getLogger("embedloom"), _VERBOSE.set(verbose)
    with contextlib.ExitStack() as undo:
        undo.callback(_VERBOSE.reset, token)
        if verbose and not (log.hasHandlers() and log.isEnabledFor(logging.INFO)):
            # Our handler takes the place of the caller's, which would repeat the warnings.
            undo.callback(setattr, log, "propagate", log.propagate)
            log.propagate = False
            undo.enter_context(logging_to_stderr())
        yield


class Progress:
    """Shows how far a job has come, until it is closed. Only rank 0 shows anything.

    While the bar is up, whatever else is printed to stderr scrolls by above it.

    Args:
        counter: The format of the number done, such as "step {:,}".
        total: The number at which the bar is full, if it is known.
        delay: Without a bar, the seconds before the first line.
    """

    def __init__(self, counter: str, total: int | None = None, *, delay: float = 0.0) -> None:
        self._counter, self._next_line = counter, time.monotonic() + delay
        self._silent, self._bar = not is_shown(), None
        if shows_bar() and not self._silent:
            self._bar = progress.Progress(
                progress.TextColumn("{task.fields[counter]}"),
                progress.BarColumn(bar_width=None),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.description}", markup=False),
                console=Console(stderr=True, markup=False, highlight=False, emoji=False),
                refresh_per_second=4,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=total, counter=counter.format(0))
            self._bar.start()

    def update(self, done: int, detail: str = "", *, total: int | None = None) -> None:
        """Show the number done with a line of detail. A `total` replaces the earlier one."""
        counter = self._counter.format(done)
        if self._bar is not None:
            self._bar.update(
                self._task, completed=done, total=total, description=detail, counter=counter
            )
        elif not self._silent and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(f"{counter}: {detail}" if detail else counter, file=sys.stderr, flush=True)

    def close(self) -> None:
        """Take the bar down."""
        if self._bar is not None:
            self._bar.stop()
