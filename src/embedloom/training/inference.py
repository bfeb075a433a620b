"""Batch inference, for `predict` and `tree retrieve`: an output row for each input row, in order.

Every rank reads every batch and computes its share of it. Rank 0 writes the one output file.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from embedloom.data import Paths, find_files, open_writer
from embedloom.data.writers import Writer
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.signals import Stopped, StopRequest
from embedloom.training.devices import equal_share
from embedloom.training.progress import Progress

T = TypeVar("T")

_SECONDS_BEFORE_FIRST_LINE = 5.0


class UnreadableData(InputError):
    """Bad input that one rank met. It is raised on all ranks at once."""


def synchronized(batches: Iterator[T], stop: StopRequest | None) -> Iterator[T]:
    """Yield the batches in step with the other ranks, so that all of them leave at the same one.

    Raises:
        UnreadableData: If reading raised an `InputError` on any rank.
        Stopped: If `stop` has had a signal on any rank.
    """
    while True:
        batch, message = None, ""
        try:
            batch = next(batches, None)
        except InputError as error:
            message = str(error)
        failed, signals = world().all_gather_floats([bool(message), stop.signal if stop else 0])
        if any(failed):
            raise UnreadableData(world().broadcast(message, failed.index(1)))
        if any(signals):
            raise Stopped(int(max(signals)))
        if batch is None:
            return
        yield batch


def open_output(out: str | Path, inputs: Paths) -> contextlib.AbstractContextManager[Writer | None]:
    """Open the output file on rank 0. The other ranks get None.

    Raises:
        InputError: If `out` is one of the input files, or cannot be written.
    """
    for file in find_files(inputs) if Path(out).exists() else ():
        if isinstance(file.system, fs.LocalFileSystem) and Path(out).samefile(file.path):
            raise InputError(f"{out} is among the input files, and would be replaced")
    return open_writer(out) if world().rank == 0 else contextlib.nullcontext()


def predict_batches(
    batches: Iterator[Any],
    predict: Callable[[Any], pa.Table],
    writer: Writer | None,
    *,
    share: Callable[[int], tuple[int, int]] = equal_share,
    total: Callable[[], int | None] = lambda: None,
) -> dict[str, Any]:
    """Write each row's kept columns and its predictions. This is collective.

    Args:
        batches: Global batches. Each has a length, can be sliced by rows, and has `kept`: an Arrow
            table of the input columns to pass on, or None.
        predict: Returns the result columns for this rank's share of a batch, which may be empty.
        writer: What `open_output` gave.
        share: Maps the size of a batch to the range of its rows that this rank computes.
        total: Returns the number of input rows, if that is known by now.

    Returns:
        `rows` and `rows_per_second`.

    Raises:
        UnreadableData: On bad input.
        Stopped: On Ctrl-C or SIGTERM.
    """
    rows, started = 0, time.perf_counter()
    progress = Progress("{:,} rows", delay=_SECONDS_BEFORE_FIRST_LINE)
    with StopRequest() as stop, contextlib.closing(progress):
        for batch in synchronized(batches, stop):
            shares = world().all_gather_object(predict(batch[slice(*share(len(batch)))]))
            if writer:
                writer.write(_side_by_side(batch.kept, pa.concat_tables(shares)))
            rows += len(batch)
            progress.update(rows, total=total())
    return {"rows": rows, "rows_per_second": rows / (time.perf_counter() - started)}


def _side_by_side(kept: pa.Table | None, results: pa.Table) -> pa.Table:
    if kept is None:
        return results
    return pa.table(kept.columns + results.columns, kept.column_names + results.column_names)
