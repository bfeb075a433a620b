"""What a run measures over all ranks: evaluation metrics, speed, and the tables' statistics."""

import itertools
import resource
import sys
import time
from typing import Any

from torch import nn

from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.models.metrics import Metrics
from embedloom.nn import tables_of
from embedloom.signals import StopRequest
from embedloom.tables import Table
from embedloom.training.config import RunConfig
from embedloom.training.devices import Replica
from embedloom.training.inference import synchronized
from embedloom.training.task import Source, Task

# The size of an evaluation batch does not affect the metrics, and small batches are slow.
_MIN_EVAL_BATCH_SIZE = 2048


def eval_batch_size(config: RunConfig) -> int:
    """Return the rows of an evaluation batch. `eval.batches` counts in the training size."""
    size = config.train.batch_size
    return size if config.eval.batches else max(size, _MIN_EVAL_BATCH_SIZE)


def evaluate(
    task: Task, replica: Replica, data: Source, config: RunConfig, stop: StopRequest | None = None
) -> dict[str, Any]:
    """Evaluate the task's model on `data`. This is collective.

    Returns:
        The task's metrics, and `rows`, `skipped_rows`, `unknown_id_share` and `rows_per_second`.

    Raises:
        UnreadableData: On all ranks, if any of them meets bad data.
        Stopped: On all ranks, if `stop` has had a signal on any of them.
    """
    batch_size, limit = eval_batch_size(config), config.eval.batches
    own_metrics, rows = task.new_metrics(), 0
    counts_before, started = id_counts(task.model), time.perf_counter()
    with replica.evaluating(), data.batches(batch_size, share=replica.share) as batches:
        for batch in synchronized(itertools.islice(batches, limit), stop):
            replica.infer(lambda model, part: task.eval_step(model, part, own_metrics), batch)
            rows += batch.global_rows
    if not rows:
        raise InputError("the evaluation data has no rows")

    counts = zip(id_counts(task.model), counts_before, strict=True)
    ids, unknown = (now - before for now, before in counts)
    return {
        **gathered(task, own_metrics).compute(),
        "rows": rows,
        "skipped_rows": data.skipped_rows,
        "unknown_id_share": unknown / ids if ids else 0.0,
        "rows_per_second": rows / (time.perf_counter() - started),
    }


def gathered(task: Task, own: Metrics) -> Metrics:
    """Return the metrics of all ranks' rows. This is collective."""
    metrics = task.new_metrics()
    for part in world().broadcast_each(own):
        metrics.merge(part)
    return metrics


class Throughput:
    """Rows per second of training. Reading counts as training; evaluating and saving do not."""

    def __init__(self) -> None:
        self._rows, self._seconds = 0, 0.0
        self._mark = (0, 0.0)

    def add(self, rows: int, seconds: float) -> None:
        """Count a step."""
        self._rows += rows
        self._seconds += seconds

    def overall(self) -> float:
        """Return the rate over all steps."""
        return self._rows / self._seconds if self._rows else 0.0

    def since_last_asked(self) -> float:
        """Return the rate over the steps since the previous call."""
        rows, seconds = self._rows - self._mark[0], self._seconds - self._mark[1]
        self._mark = (self._rows, self._seconds)
        return rows / seconds if rows else 0.0


def sizes(model: nn.Module) -> dict[str, int]:
    """Return `keys`, `table_bytes` and `peak_memory_bytes`, each summed over all ranks."""
    tables = _id_tables(model)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    own = {
        "keys": sum(table.num_keys for table in tables),
        "table_bytes": sum(table.nbytes for table in tables),
        "peak_memory_bytes": peak if sys.platform == "darwin" else peak * 1024,
    }
    return dict(zip(own, map(int, world().all_reduce_floats(list(own.values()))), strict=True))


def table_statistics(model: nn.Module) -> dict[str, dict[str, float]]:
    """Return each table's size now and its counts since the start of the run, over all ranks."""
    own = {
        table.name: {
            "keys": table.num_keys,
            "waiting": len(table.waiting or ()),
            "bytes": table.nbytes,
            "disk_bytes": table.disk_bytes,
            "admitted": table.stats.admitted,
            "evicted": table.stats.evicted,
            "ids": table.stats.train_ids,
            "misses": table.stats.train_unknown,
        }
        for table in _id_tables(model)
    }
    flat = [count for counts in own.values() for count in counts.values()]
    totals = iter(world().all_reduce_floats(flat))
    statistics: dict[str, dict[str, float]] = {}
    for name, counts in own.items():
        figures = {key: int(next(totals)) for key in counts}
        hit_rate = 1 - figures.pop("misses") / max(figures["ids"], 1)
        statistics[name] = {**figures, "hit_rate": hit_rate}
    return statistics


def _id_tables(model: nn.Module) -> list[Table]:
    """The model's tables, without those that only hold a fallback row."""
    return [table for table in tables_of(model).values() if not table.is_fallback]


def id_counts(model: nn.Module) -> list[float]:
    """Return how many ids were looked up in eval mode, and how many had no row. Collective."""
    # Tables of counts repeat the ids, and most pairs of known ids are new.
    stats = [table.stats for table in _id_tables(model) if not table.counting]
    own = [sum(s.eval_ids for s in stats), sum(s.eval_unknown for s in stats)]
    return world().all_reduce_floats(own)
