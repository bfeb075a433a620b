"""What the commands share that write a result for each row of their input."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pyarrow import fs
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from embedloom.data.files import Paths, find_files
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.training.display import shows_bar

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0


def refuse_overwriting(out: Path, inputs: Paths) -> None:
    for file in find_files(inputs) if out.exists() else ():
        if isinstance(file.system, fs.LocalFileSystem) and out.samefile(file.path):
            raise InputError(f"{out} is among the input files, and would be replaced")


@contextlib.contextmanager
def row_progress() -> Iterator[Callable[[int, int | None], None]]:
    """Takes the rows done and their total. Shows a bar on a terminal, or a line now and then."""
    live = shows_bar() and world().rank == 0
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    task, last_line = bar.add_task("rows", total=None), time.monotonic()

    def advance(rows: int, total: int | None) -> None:
        nonlocal last_line
        bar.update(task, completed=rows, total=total)
        if not live and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s rows done", f"{rows:,}")

    with bar if live else contextlib.nullcontext():
        yield advance
