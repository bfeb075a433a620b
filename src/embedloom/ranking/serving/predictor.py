"""Scoring rows that are in memory."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embedloom.checkpoint.frozen import Export
from embedloom.data import to_batch
from embedloom.kernels import checked_device
from embedloom.kernels.transfers import send
from embedloom.ranking.serving.scores import BATCH_ROWS, Logits
from embedloom.ranking.serving.trained import open_trained, unnamed_class
from embedloom.training.task import Task


class Predictor:
    """A click model from an export, whose rows stay on disk, or from a run, which is loaded whole.

    `model` names your own class as `package.module:Class`, if the model is one: no code is imported
    on a folder's word alone. `verify` checks all rows against their checksums now, and not each as
    it is first needed. `device` is where it computes. Threads may share a predictor.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        model: str | None = None,
        verify: bool = False,
        device: str | torch.device = "cpu",
    ) -> None:
        path, self._device = Path(path), checked_device(device)
        trained = open_trained(path, [f"model.name={model}"] if model else [])
        if (name := trained.own_class) and not model:
            raise unnamed_class(path, name, f"model={name!r}")
        if verify and isinstance(trained.weights, Export):
            trained.weights.tables.verify()
        self._schema, self._bf16 = trained.schema, trained.config.train.precision == "bf16"
        self._task: Task = trained.new_task()
        trained.weights.load_into(self._task.model.to(self._device))
        self._task.model.eval()

    def predict(self, rows: Any) -> np.ndarray:
        """The probability of a click for each row, as float32.

        `rows` is a dict of columns, a dict of single values, a DataFrame or an Arrow table, with
        raw values as in the training files. Columns that the model does not use are passed over.
        """
        batch, logits = to_batch(rows, self._schema), Logits()
        with torch.no_grad(), torch.autocast(self._device.type, torch.bfloat16, self._bf16):
            for start in range(0, len(batch), BATCH_ROWS):
                part = batch[start : start + BATCH_ROWS].map(lambda t: send(t, self._device))
                self._task.measure(self._task.model, part, logits)
        return logits.compute()["score"]
