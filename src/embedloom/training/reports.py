"""Where a run's figures go: metrics.jsonl, TensorBoard and the display."""

import contextlib
import importlib.util
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.training.config import TrainConfig
from embedloom.training.display import Record, open_display
from embedloom.training.run_folder import RunFolder

Report = Callable[[Record], None]


class _Sink(Protocol):
    def write(self, record: Record) -> None: ...
    def close(self) -> None: ...


class _MetricsFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("a", encoding="utf-8", buffering=1)

    def write(self, record: Record) -> None:
        self._file.write(json.dumps(record) + "\n")

    def close(self) -> None:
        self._file.close()


class _TensorBoard:
    def __init__(self, path: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(path), purge_step=step + 1)

    def write(self, record: Record) -> None:
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(f"{record['kind']}/{name}", value, record["step"])

    def close(self) -> None:
        self._writer.close()


def check_reports(config: TrainConfig) -> None:
    if config.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError("train.tensorboard needs TensorBoard: pip install tensorboard")


@contextlib.contextmanager
def open_reports(
    folder: RunFolder, config: TrainConfig, step: int, last_step: int
) -> Iterator[Report]:
    """A function that takes the records after `step`. Only rank 0's does anything."""
    sinks: list[_Sink] = []

    def report(record: Record) -> None:
        for sink in sinks:
            sink.write(record)

    try:
        if world().rank == 0:
            folder.rewind_metrics(step)
            sinks.append(_MetricsFile(folder.metrics))
            if config.tensorboard:
                sinks.append(_TensorBoard(folder.tensorboard, step))
            sinks.append(open_display(last_step))
        yield report
    finally:
        for sink in sinks:
            sink.close()
