"""Where a run's figures go: metrics.jsonl, TensorBoard and the terminal."""

import contextlib
import importlib.util
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from rich.filesize import decimal

from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.training.config import TrainConfig
from embedloom.training.progress import Progress, is_shown
from embedloom.training.run_folder import RunFolder

Record = Mapping[str, Any]
Report = Callable[[Record], None]

_TRAIN_FORMAT = (
    "loss {loss:.4f}, lr {dense_lr:.2g}/{sparse_lr:.2g}, {rows_per_second:,.0f} rows/s, "
    "{keys:,} keys, peak memory {memory}"
)
_EVAL_FORMATS = {
    "auc": "AUC {:.4f}",
    "logloss": "log loss {:.4f}",
    "best_auc": "best AUC {:.4f}",
    "grouped_auc": "grouped AUC {:.4f}",
    "rmse": "RMSE {:.5g}",
    "mae": "MAE {:.5g}",
    "best_rmse": "best RMSE {:.5g}",
    "r2": "R2 {:.4f}",
    "gini": "Gini {:.4f}",
    "validation_ndcg_200": "NDCG {:.4f} on validation events",
    "hit_rate_10": "hit rate {:.4f} at 10",
    "hit_rate_50": "{:.4f} at 50",
    "hit_rate_200": "{:.4f} at 200",
    "calibration": "calibration {:.3f}",
    "normalized_entropy": "NE {:.4f}",
    "unknown_id_share": "unknown ids {:.1%}",
    "rows": "{:,} rows",
    "skipped_rows": "{:,} bad rows skipped",
    "events": "{:,} events learned",
    "bad_events": "{:,} set aside",
    "rows_per_second": "{:,.0f} rows/s",
}


def describe_evaluation(record: Record) -> str:
    """Return an evaluation's metrics as one line, and a line for each further label.

    >>> describe_evaluation({"auc": None, "logloss": 0.5, "rows": 1200, "skipped_rows": 0})
    'AUC undefined, log loss 0.5000, 1,200 rows'
    """
    labels = record.get("labels", {})
    if len(labels) < 2:
        return _describe_metrics(record)
    lines = labels | {next(iter(labels)): record}
    return "\n  ".join(f"{name}: {_describe_metrics(own)}" for name, own in lines.items())


def _describe_metrics(record: Record) -> str:
    return ", ".join(
        form.partition("{")[0] + "undefined" if record[name] is None else form.format(record[name])
        for name, form in _EVAL_FORMATS.items()
        if name in record and (name not in ("skipped_rows", "bad_events") or record[name])
    )


class _Sink(Protocol):
    def write(self, record: Record) -> None: ...
    def close(self) -> None: ...


class _MetricsFile:
    def __init__(self, folder: RunFolder, step: int) -> None:
        self._last = folder.rewind_metrics(step)
        self._file = folder.metrics.open("a", encoding="utf-8", buffering=1)

    def write(self, record: Record) -> None:
        # The evaluation that a run starts with is made again if a kill came before any checkpoint.
        if (line := json.dumps(record) + "\n").encode() != self._last:
            self._file.write(line)

    def close(self) -> None:
        self._file.close()


class _TensorBoard:
    def __init__(self, path: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(path), purge_step=step + 1)

    def write(self, record: Record) -> None:
        labels = record.get("labels", {})
        others = {f"{own}/{k}": v for own in list(labels)[1:] for k, v in labels[own].items()}
        for name, value in (others | dict(record)).items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(f"{record['kind']}/{name}", value, record["step"])

    def close(self) -> None:
        self._writer.close()


class _Terminal:
    def __init__(self, last_step: int | None) -> None:
        self._progress = Progress("step {:,}", last_step)

    def write(self, record: Record) -> None:
        if record["kind"] == "eval" and is_shown():
            line = f"step {record['step']:,} eval: {describe_evaluation(record)}"
            print(line, file=sys.stderr, flush=True)
        elif record["kind"] == "publish":
            line = (
                "step {step:,} is version {version}: {changed:,} rows changed, {removed:,} removed"
            )
            print(line.format(**record), file=sys.stderr, flush=True)
        elif record["kind"] == "train":
            memory = decimal(record["peak_memory_bytes"])
            self._progress.update(record["step"], _TRAIN_FORMAT.format(memory=memory, **record))

    def close(self) -> None:
        self._progress.close()


def check_reports(config: TrainConfig) -> None:
    """Raise `InputError` if the config asks for TensorBoard and it is not installed."""
    if config.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError("train.tensorboard needs TensorBoard: pip install tensorboard")


@contextlib.contextmanager
def open_reports(
    folder: RunFolder, config: TrainConfig, step: int, last_step: int | None
) -> Iterator[Report]:
    """Yield a function that reports the records after `step`. It does nothing but on rank 0."""
    sinks: list[_Sink] = []

    def report(record: Record) -> None:
        for sink in sinks:
            sink.write(record)

    try:
        if world().rank == 0:
            sinks.append(_MetricsFile(folder, step))
            if config.tensorboard:
                sinks.append(_TensorBoard(folder.tensorboard, step))
            sinks.append(_Terminal(last_step))
        yield report
    finally:
        for sink in sinks:
            sink.close()
