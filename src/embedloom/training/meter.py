"""Speed and size of a running job."""

import resource
import sys

from torch import nn

from embedloom.distributed.collectives import world
from embedloom.nn import tables_of
from embedloom.tables import Table


class Throughput:
    """Rows per second of training, reading included, evaluating and saving not."""

    def __init__(self) -> None:
        self._rows, self._seconds = 0, 0.0
        self._mark = (0, 0.0)

    def add(self, rows: int, seconds: float) -> None:
        self._rows += rows
        self._seconds += seconds

    def overall(self) -> float:
        return self._rows / self._seconds if self._rows else 0.0

    def since_last_asked(self) -> float:
        rows, seconds = self._rows - self._mark[0], self._seconds - self._mark[1]
        self._mark = (self._rows, self._seconds)
        return rows / seconds if rows else 0.0


def keyed_tables(model: nn.Module) -> list[Table]:
    """The tables that hold the data's ids, and not those that hold a fallback row."""
    return [table for table in tables_of(model).values() if not table.is_fallback]


def sizes(model: nn.Module) -> dict[str, int]:
    """Totals over all ranks."""
    tables = keyed_tables(model)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    own = {
        "keys": sum(table.num_keys for table in tables),
        "table_bytes": sum(table.nbytes for table in tables),
        "peak_memory_bytes": peak if sys.platform == "darwin" else peak * 1024,
    }
    return dict(zip(own, map(int, world().all_reduce_floats(list(own.values()))), strict=True))


def table_statistics(model: nn.Module) -> dict[str, dict[str, float]]:
    """Each table's size now and its counts since the start of the run, over all ranks."""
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
        for table in keyed_tables(model)
    }
    totals = iter(
        world().all_reduce_floats([count for counts in own.values() for count in counts.values()])
    )
    statistics: dict[str, dict[str, float]] = {}
    for name, counts in own.items():
        figures = {key: int(next(totals)) for key in counts}
        hit_rate = 1 - figures.pop("misses") / max(figures["ids"], 1)
        statistics[name] = {**figures, "hit_rate": hit_rate}
    return statistics
