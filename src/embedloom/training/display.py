"""Progress on stderr: a live bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

Record = Mapping[str, Any]

_SECONDS_BETWEEN_LINES = 2.0
_EVAL_FORMATS = {
    "auc": "AUC {:.4f}",
    "logloss": "log loss {:.4f}",
    "best_auc": "best AUC {:.4f}",
    "grouped_auc": "grouped AUC {:.4f}",
    "hit_rate_10": "hit rate {:.4f} at 10",
    "hit_rate_50": "{:.4f} at 50",
    "hit_rate_200": "{:.4f} at 200",
    "calibration": "calibration {:.3f}",
    "normalized_entropy": "NE {:.4f}",
    "unknown_id_share": "unknown ids {:.1%}",
    "rows": "{:,} rows",
    "skipped_rows": "{:,} bad rows skipped",
    "rows_per_second": "{:,.0f} rows/s",
}


def describe_evaluation(record: Record) -> str:
    """
    >>> describe_evaluation({"auc": None, "logloss": 0.5, "rows": 1200, "skipped_rows": 0})
    'AUC undefined, log loss 0.5000, 1,200 rows'
    """
    return ", ".join(
        form.partition("{")[0] + "undefined" if record[name] is None else form.format(record[name])
        for name, form in _EVAL_FORMATS.items()
        if name in record and (name != "skipped_rows" or record[name])
    )


def _describe_training(record: Record) -> str:
    return (
        "loss {loss:.4f}, lr {dense_lr:.2g}/{sparse_lr:.2g}, {rows_per_second:,.0f} rows/s, "
        "{keys:,} keys, peak memory ".format_map(record)
    ) + decimal(record["peak_memory_bytes"])


class PlainDisplay:
    def __init__(self) -> None:
        self._next_line = 0.0

    def write(self, record: Record) -> None:
        if record["kind"] == "eval":
            self._print(f"step {record['step']:,} eval: {describe_evaluation(record)}")
        elif record["kind"] == "train" and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            self._print(f"step {record['step']:,}: {_describe_training(record)}")

    def close(self) -> None:
        pass

    def _print(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)


class LiveDisplay(PlainDisplay):
    """Evaluations scroll by above the bar: Rich redirects stderr while the bar is up."""

    def __init__(self, total_steps: int) -> None:
        self._progress = Progress(
            TextColumn("step {task.completed:,}"),
            BarColumn(bar_width=None),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, markup=False, highlight=False, emoji=False),
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("", total=total_steps)
        self._progress.start()

    def write(self, record: Record) -> None:
        if record["kind"] == "eval":
            super().write(record)
        elif record["kind"] == "train":
            description = _describe_training(record)
            self._progress.update(self._task, completed=record["step"], description=description)

    def close(self) -> None:
        self._progress.stop()


def shows_bar() -> bool:
    return sys.stderr.isatty()


def open_display(total_steps: int) -> PlainDisplay:
    return LiveDisplay(total_steps) if shows_bar() else PlainDisplay()
