"""From what a task measures to the probability of a click."""

from typing import Any

import numpy as np

from embedloom.errors import InputError

BATCH_ROWS = 4096


class Logits:
    """Stands in for a task's metrics, so that scores come from the very code that evaluates."""

    def __init__(self) -> None:
        self._parts = [np.empty(0, np.float32)]

    def add(self, logits: np.ndarray, *_: object) -> None:
        self._parts.append(logits)

    def merge(self, other: "Logits") -> None:
        self._parts += other._parts

    def compute(self) -> dict[str, Any]:
        """A column `score`, in the order that rows were added."""
        logits = np.concatenate(self._parts, dtype=np.float64)
        if np.isnan(logits).any():
            raise InputError("the model gave a score that is not a number")
        return {"score": np.exp(-np.logaddexp(0, -logits)).astype(np.float32)}
