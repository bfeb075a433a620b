"""Speed and size of a running job."""

import resource
import sys

from torch import nn

from embedloom.nn import tables_of
from embedloom.training import ranks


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


def sizes(model: nn.Module) -> dict[str, int]:
    """Totals over all ranks."""
    tables = tables_of(model).values()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    own = {
        "keys": sum(table.num_keys for table in tables),
        "table_bytes": sum(table.nbytes for table in tables),
        "peak_memory_bytes": peak if sys.platform == "darwin" else peak * 1024,
    }
    return dict(zip(own, map(int, ranks.total(list(own.values()))), strict=True))
