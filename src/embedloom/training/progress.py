"""Progress on stderr: a live bar on a terminal, and plain lines anywhere else."""

import sys
import time

from rich import progress
from rich.console import Console

from embedloom.distributed.collectives import world

_SECONDS_BETWEEN_LINES = 2.0


def shows_bar() -> bool:
    """Whether progress is shown as a bar, which needs a total."""
    return sys.stderr.isatty()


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
        self._silent, self._bar = world().rank > 0, None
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
