"""Batch scoring: what `embedloom predict` does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from embedloom.data import Batch, Data, Dataset, Paths
from embedloom.data.names import canonical
from embedloom.errors import InputError
from embedloom.ranking.trained import open_trained
from embedloom.serving.predictor import BATCH_ROWS, join_scores
from embedloom.training.inference import open_output, predict_batches


def predict(
    run: Path,
    data_path: Paths,
    out: str | Path,
    *,
    keep: Sequence[str] = (),
    overrides: Sequence[str] = (),
    best: bool = False,
    users: Data | None = None,
    items: Data | None = None,
) -> dict[str, Any]:
    """Write a score for each input row, in the input's order. All ranks call this.

    Args:
        run: A run, one of its checkpoints, or an export.
        data_path: The rows to score. They need no label.
        out: The file to write.
        keep: Input columns to write before the score.
        overrides: `KEY=VALUE` settings. A user's class is imported only if `model.name` is one.
        best: Take the run's best checkpoint.
        users: A newer table of users, in place of the stored one.
        items: The same for items.

    Returns:
        `rows`, `skipped_rows` and `rows_per_second`.

    Raises:
        InputError: On bad input. Nothing is written then.
    """
    # Scores are often joined to their rows by position, so only the caller may have rows skipped.
    trained = open_trained(
        run, ["data.skip_bad_rows=false", *overrides], best=best, users=users, items=items
    )
    task, keep = trained.new_task(), list(dict.fromkeys(keep))
    for name in task.score_names:
        if canonical(name) in map(canonical, keep):
            raise InputError(f"a column named {name} cannot be kept: the result has that name")
    data = Dataset(
        data_path, trained.schema, trained.config.data, labels=False, keep=keep, sides=trained.sides
    )

    with (
        open_output(out, data_path) as writer,
        trained.load(task) as replica,
        data.batches(BATCH_ROWS) as batches,
    ):

        def scores(share: Batch) -> pa.Table:
            return pa.table(join_scores(task.score_names, replica.infer(task.predict, share)))

        result = predict_batches(batches, scores, writer, share=replica.share)
        if writer and not result["rows"]:
            no_scores = join_scores(task.score_names, [])
            writer.write(pa.table({name: pa.nulls(0) for name in keep} | no_scores))
    return {**result, "skipped_rows": data.skipped_rows}
