"""Scoring rows that are in memory."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from embedloom.checkpoint.export import Export
from embedloom.data import Batch, Data, to_batch
from embedloom.data.names import canonical
from embedloom.data.schema import INPUTS
from embedloom.kernels import CPU, checked_device
from embedloom.kernels.transfers import send
from embedloom.nn import tables_of
from embedloom.ranking.trained import TrainedModel, open_trained
from embedloom.serving.frozen import for_one_user, freeze

BATCH_ROWS = 4096
_NO_CHANGE = contextlib.nullcontext()  # No frozen weight wants a gradient.


class Predictor:
    """Scores rows with a trained ranking model. Threads may share a predictor.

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
        InputError: If `path` holds no ranking model or is damaged, or if it needs `model`.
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
        overrides = [f"model.name={model}"] if model else []
        trained = open_trained(path, overrides, users=users, items=items)
        if verify and isinstance(trained.weights, Export):
            trained.weights.tables.verify()
        self._scorer = Scorer(trained, checked_device(device))

    def predict(self, rows: Any) -> Any:
        """Score rows.

        Args:
            rows: A dict of columns, a DataFrame or an Arrow table, with raw values as in the
                training files. In a dict, a single value stands for every row. Columns that the
                model does not use are ignored.

        Returns:
            Each row's probability or expected value, as a float32 array. For several labels, a
            dict of such arrays under `score_<label>`.

        Raises:
            InputError: If a column is missing or has a bad value.
        """
        scores = self._scorer.score(self._scorer.encode(rows))
        return scores.get("score", scores)


class Scorer:
    """A loaded ranking model, with the two steps of a prediction. Threads may share it.

    Attributes:
        sides: The side tables, with the model's schema and that of a request.
        columns: The columns that a request has.
        list_names: The canonical names of those whose single value is a list.
        score_names: The keys of what `score` returns.
    """

    def __init__(self, trained: TrainedModel, device: torch.device = CPU) -> None:
        self._task, self._device = trained.new_task(), device
        self._bf16 = trained.config.train.precision == "bf16"
        self.sides, self.score_names = trained.sides, self._task.score_names
        trained.weights.load_into(self._task.model.to(device))
        self._tables = tables_of(self._task.model.eval())
        self._is_frozen = device == CPU and not (self._bf16 or trained.trusted_class)
        if self._is_frozen:
            weights = trained.weights
            freeze(self._task.model, weights.tables if isinstance(weights, Export) else None)
        self.columns = self.sides.logged.of_kind(*INPUTS)
        self.list_names = {canonical(c.name) for c in self.sides.logged.of_kind("list", "vector")}

    def encode(self, rows: Any) -> Batch:
        """Encode what `Predictor.predict` takes, and add the side tables' features."""
        return self.sides.join(to_batch(rows, self.sides.logged))

    def score(self, batch: Batch) -> dict[str, np.ndarray]:
        """Return each head's scores."""
        task, parts = self._task, []
        if (
            self._is_frozen
            and 0 < len(batch) <= BATCH_ROWS
            and not torch.is_autocast_enabled("cpu")
        ):
            if batch.shared:
                with for_one_user():
                    return task.predict(task.model, batch)
            with torch.no_grad() if len(batch) > 1 else _NO_CHANGE:
                return task.predict(task.model, batch)
        with torch.no_grad(), torch.autocast(self._device.type, torch.bfloat16, self._bf16):
            for start in range(0, len(batch), BATCH_ROWS):
                part = batch[start : start + BATCH_ROWS].map(lambda t: send(t, self._device))
                parts.append(task.predict(task.model, part))
        return join_scores(task.score_names, parts)

    def contains(self, table: str, keys: np.ndarray) -> np.ndarray:
        """Return whether each key has a row in a table."""
        if table not in self._tables:
            return np.zeros(len(keys), bool)
        return self._tables[table].contains(torch.from_numpy(keys)).numpy()


def join_scores(names: list[str], parts: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenate the score columns of consecutive batches, of which there may be none."""
    nothing = np.empty(0, np.float32)
    return {name: np.concatenate([nothing, *(part[name] for part in parts)]) for name in names}
