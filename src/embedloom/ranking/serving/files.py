"""What `embedloom predict` and `embedloom eval` do. All ranks call these."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embedloom.checkpoint.frozen import Export
from embedloom.data import Batch, Dataset, open_writer
from embedloom.data.files import Paths
from embedloom.data.names import canonical
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.ranking.serving.scores import BATCH_ROWS, Logits
from embedloom.ranking.serving.trained import Trained, open_trained, unnamed_class
from embedloom.ranking.task import ClickTask
from embedloom.storage import PathLike
from embedloom.training import evaluation
from embedloom.training.devices import take_device
from embedloom.training.passes import Passes, open_passes
from embedloom.training.results import refuse_overwriting, row_progress
from embedloom.training.signals import StopRequest


def predict(
    run: Path,
    data_path: Paths,
    out: PathLike,
    *,
    keep: Sequence[str] = (),
    overrides: Sequence[str] = (),
    best: bool = False,
) -> dict[str, Any]:
    """Write the columns in `keep` and a `score` for each row, in the order of the input."""
    if "score" in map(canonical, keep):
        raise InputError("a column named score cannot be kept: the result has that name")
    # Scores are often joined to their rows by position, so no row is skipped on the run's word.
    trained = _open(run, ["data.skip_bad_rows=false", *overrides], best)
    keep, writes = list(dict.fromkeys(keep)), world().rank == 0
    data = Dataset(data_path, trained.schema, trained.config.data, labels=False, keep=keep)
    refuse_overwriting(Path(out), data_path)

    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(open_writer(out)) if writes else None
        _, passes = stack.enter_context(_loaded(trained))
        stop = stack.enter_context(StopRequest())
        advance = stack.enter_context(row_progress())
        batches = stack.enter_context(data.batches(BATCH_ROWS))
        rows, started = 0, time.perf_counter()
        while (batch := evaluation.next_together(batches, stop)) is not None:
            scores = _scores(passes, batch)
            if writer:
                writer.write(_result(batch.kept, scores))
            rows += len(batch)
            advance(rows, None)
        if writer and not rows:
            nothing = pa.table({name: pa.nulls(0) for name in keep}) if keep else None
            writer.write(_result(nothing, np.empty(0, np.float32)))
    return {
        "rows": rows,
        "skipped_rows": data.skipped_rows,
        "rows_per_second": rows / (time.perf_counter() - started),
    }


def evaluate(
    run: Path, data_path: Paths, *, overrides: Sequence[str] = (), best: bool = False
) -> dict[str, Any]:
    """What `embedloom eval` does. `run` may also be one of a run's checkpoints, or an export."""
    # A limit that kept evaluations short during training is not meant for other data.
    trained = _open(run, ["eval.batches=", *overrides], best)
    data = Dataset(data_path, trained.schema, trained.config.data)
    with _loaded(trained) as (task, passes):
        return evaluation.evaluate(task, passes, data, trained.config)


def _open(path: Path, overrides: Sequence[str], best: bool) -> Trained:
    """An export travels, so its class is imported only if the user names it too."""
    trained = open_trained(path, overrides, best=best)
    named = any(override.partition("=")[0].strip() == "model.name" for override in overrides)
    if isinstance(trained.weights, Export) and (name := trained.own_class) and not named:
        raise unnamed_class(path, name, f"--set model.name={name}")
    take_device(trained.config.device)  # before any data is read
    return trained


@contextlib.contextmanager
def _loaded(trained: Trained) -> Iterator[tuple[ClickTask, Passes]]:
    if isinstance(trained.weights, Export) and world().rank == 0:
        trained.weights.tables.verify()  # rather than fail near the end of a long job
    task = trained.new_task()
    with open_passes(task, trained.config) as passes:
        trained.weights.load_into(task.model)
        passes.model.eval()
        yield task, passes


def _scores(passes: Passes, batch: Batch) -> np.ndarray:
    """Each rank scores its share of the batch, and gets the scores of all of it."""
    own, everyone = Logits(), Logits()
    passes.measure(batch[slice(*passes.share(len(batch)))], own)
    for share in world().broadcast_each(own):
        everyone.merge(share)
    return everyone.compute()["score"]


def _result(kept: pa.Table | None, scores: np.ndarray) -> pa.Table:
    if kept is None:
        return pa.table({"score": scores})
    return kept.append_column("score", pa.array(scores))
