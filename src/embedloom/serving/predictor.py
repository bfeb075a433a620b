"""Scoring rows that are in memory."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from embedloom.checkpoint.export import Export
from embedloom.data import Data, to_batch
from embedloom.kernels import checked_device
from embedloom.kernels.transfers import send
from embedloom.ranking.trained import open_trained

BATCH_ROWS = 4096


class Predictor:
    """Scores rows with a trained click model. Threads may share a predictor.

    Args:
        path: An export or a store, whose rows stay on disk, or a run or checkpoint, which is loaded
            whole. It may be an S3 URL.
        model: Your own class as `package.module:Class`, if the model is one. A class that only the
            folder names is never imported.
        verify: Check all of an export's rows against their checksums now, instead of each when it
            is first needed.
        device: Where to compute.
        users: A newer table of users, in place of the stored one.
        items: The same for items.

    Raises:
        InputError: If `path` holds no click model or is damaged, or if it needs `model`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Export,
        *,
        model: str | None = None,
        verify: bool = False,
        device: str | torch.device = "cpu",
        users: Data | None = None,
        items: Data | None = None,
    ) -> None:
        self._device = checked_device(device)
        trained = open_trained(
            path, [f"model.name={model}"] if model else [], users=users, items=items
        )
        self._task = trained.new_task()
        if verify and isinstance(trained.weights, Export):
            trained.weights.tables.verify()
        self._sides, self._bf16 = trained.sides, trained.config.train.precision == "bf16"
        trained.weights.load_into(self._task.model.to(self._device))
        self._task.model.eval()

    def predict(self, rows: Any) -> np.ndarray:
        """Return the probability of a click for each row, as float32.

        Args:
            rows: A dict of columns, a dict of single values, a DataFrame or an Arrow table, with
                raw values as in the training files. Columns that the model does not use are
                ignored.

        Raises:
            InputError: If a column is missing or has a bad value.
        """
        batch, task, parts = to_batch(rows, self._sides.logged), self._task, []
        with torch.no_grad(), torch.autocast(self._device.type, torch.bfloat16, self._bf16):
            for start in range(0, len(batch), BATCH_ROWS):
                part = self._sides.join(batch[start : start + BATCH_ROWS])
                part = part.map(lambda t: send(t, self._device))
                parts.append(task.predict(task.model, part))
        return join_scores(task.score_names, parts)["score"]


def join_scores(names: list[str], parts: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenate the score columns of consecutive batches, of which there may be none."""
    nothing = np.empty(0, np.float32)
    return {name: np.concatenate([nothing, *(part[name] for part in parts)]) for name in names}
