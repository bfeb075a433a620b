"""Metrics over all ranks' rows."""

import itertools
import time
from typing import Any

from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.training.config import RunConfig
from embedloom.training.meter import keyed_tables
from embedloom.training.passes import Passes
from embedloom.training.signals import Stopped, StopRequest
from embedloom.training.task import Source, Task

# Nothing is learned from the size of these batches, and small ones are slow.
_LEAST_BATCH_SIZE = 2048


class UnreadableData(InputError):
    """Raised on all ranks at once."""


def evaluate(
    task: Task, passes: Passes, data: Source, config: RunConfig, stop: StopRequest | None = None
) -> dict[str, Any]:
    """Bad data or a stop signal on one rank raises on all, so that they can still save together."""
    batch_size, limit = config.train.batch_size, config.eval.batches
    if limit is None:
        batch_size = max(batch_size, _LEAST_BATCH_SIZE)
    own_metrics, rows = task.new_metrics(), 0
    counts_before, started = _id_counts(task), time.perf_counter()
    passes.model.eval()
    try:
        with data.batches(batch_size, share=passes.share) as all_batches:
            batches = itertools.islice(all_batches, limit)
            while (batch := next_together(batches, stop)) is not None:
                passes.measure(batch, own_metrics)
                rows += batch.global_rows
    finally:
        passes.model.train()
    if not rows:
        raise InputError("the evaluation data has no rows")

    metrics = task.new_metrics()
    for part in world().broadcast_each(own_metrics):
        metrics.merge(part)
    ids, unknown = (now - then for now, then in zip(_id_counts(task), counts_before, strict=True))
    return {
        **metrics.compute(),
        "rows": rows,
        "skipped_rows": data.skipped_rows,
        "unknown_id_share": unknown / ids if ids else 0.0,
        "rows_per_second": rows / (time.perf_counter() - started),
    }


def next_together(batches: Any, stop: StopRequest | None) -> Any:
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
    return batch


def _id_counts(task: Task) -> list[float]:
    stats = [table.stats for table in keyed_tables(task.model)]
    return world().all_reduce_floats(
        [sum(s.eval_ids for s in stats), sum(s.eval_unknown for s in stats)]
    )
