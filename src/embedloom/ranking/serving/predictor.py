"""Scoring rows that are in memory."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embedloom.checkpoint.frozen import Export
from embedloom.data import to_batch
from embedloom.ranking.serving.scores import BATCH_ROWS, Logits
from embedloom.ranking.serving.trained import open_trained, unnamed_class
from embedloom.training.task import Task


class Predictor:
    """A click model from an export, whose rows stay on disk, or from a run, which is loaded whole.

    `model` names your own class as `package.module:Class`, if the model is one: no code is imported
    on a folder's word alone. `verify` checks all rows against their checksums now, and not each as
    it is first needed. Threads may share a predictor.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, model: str | None = None, verify: bool = False
    ) -> None:
        path = Path(path)
        trained = open_trained(path, [f"model.name={model}"] if model else [])
        if (name := trained.own_class) and not model:
            raise unnamed_class(path, name, f"model={name!r}")
        if verify and isinstance(trained.weights, Export):
            trained.weights.tables.verify()
        self._schema, self._bf16 = trained.schema, trained.config.train.precision == "bf16"
        self._task: Task = trained.new_task()
        trained.weights.load_into(self._task.model)
        self._task.model.eval()

    def predict(self, rows: Any) -> np.ndarray:
        """The probability of a click for each row, as float32.

        `rows` is a dict of columns, a dict of single values, a DataFrame or an Arrow table, with
        raw values as in the training files. Columns that the model does not use are passed over.
        """
        batch, logits = to_batch(rows, self._schema), Logits()
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
            for start in range(0, len(batch), BATCH_ROWS):
                self._task.measure(self._task.model, batch[start : start + BATCH_ROWS], logits)
        return logits.compute()["score"]
