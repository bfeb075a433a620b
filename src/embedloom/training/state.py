"""How far a run has come, and which of its models is the good one. Checkpoints store this."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from embedloom import checkpoint
from embedloom.errors import InputError
from embedloom.training.config import RunConfig

# One epoch that is no better may be the noise of a small evaluation.
_EPOCHS_WITHOUT_GAIN = 2


class Evaluation(BaseModel):
    """How the model did at one step."""

    step: int
    metrics: dict[str, Any]
    """Empty if the run has no evaluation data."""
    eval_data: str
    """The fingerprint of the rows that `metrics` were measured on."""
    checkpoint: str | None = None
    """The name of the checkpoint that holds this model, if one was saved."""
    train_loss: float | None = None
    """The mean loss of the steps since the evaluation before."""
    train_rows: int = 0
    """Rows trained on since the training files last changed."""
    train_label_sum: float = 0.0
    """The sum of those rows' labels."""
    epochs: int = 0
    """Whole passes over those files."""


class HeldOutPass(BaseModel):
    """How far the model has come on the held-out rows, which follow the last evaluation."""

    after: str
    """The checkpoint at the end of the epochs. Further epochs go on from there."""
    measured: Evaluation
    """That of the model that this pass started from."""
    batch: int = 0
    done: bool = False


class StreamState(BaseModel):
    """How far a run has followed a stream."""

    position: dict[str, Any] = {}
    """The feed's `state_dict`, or nothing before the first checkpoint."""
    events: int = 0
    """Those that were learned."""
    windows: list[Evaluation] = []
    """How the latest events scored before they were learned, oldest first."""


class RunState(BaseModel):
    """Every rank holds the same state, and makes the same decisions from it."""

    version: Literal[2] = 2
    step: int = 0
    """Steps taken."""
    epoch: int = 0
    """Epochs finished on the present training files."""
    batch: int = 0
    """Batches taken of the current epoch."""
    train_data: str
    """The fingerprint of the files that `epoch` and `batch` refer to."""
    earlier_order: bool = False
    """`batch` counts the batches of 0.1.0, which shuffled files in another way."""
    eval_data: str
    """The fingerprint of the files that `best` was measured on."""
    train_rows: int = 0
    train_label_sum: float = 0.0
    skipped_rows: int = 0
    """Bad rows in the latest pass over the training files."""
    origin: str | None = None
    """The checkpoint at which these files were begun. None for a run's first files."""
    held_out: HeldOutPass | None = None
    stream: StreamState | None = None
    pass_steps: int = 0
    """The steps that the present pass was expected to take, if rates are annealed."""
    annealing: float = 1.0
    """The factor on the annealed rates of the latest step."""

    first_loss: float | None = None
    """The first step's loss, which shows the scale of a sane one."""
    unlogged_rows: int = 0
    unlogged_loss: float = 0.0
    """The sum over `unlogged_rows`: those trained on since the last line of the log."""
    unevaluated_rows: int = 0
    unevaluated_loss: float = 0.0
    """The sum over `unevaluated_rows`: those trained on since the last evaluation."""

    latest: Evaluation | None = None
    best: Evaluation | None = None
    """The best evaluation without a fault, since the files last changed."""
    evaluations_since_best: int = 0
    good: Evaluation | None = None
    """The model that the run stands for."""
    trial_start: str | None = None
    """Where the files changed or the run went back. If set, `good` changes only at a sound end."""
    baseline: Evaluation | None = None
    """How the model that was resumed did on the new evaluation files."""
    fault: str | None = None
    """Why the run would be rejected if it ended now."""
    concluded: bool = False
    """Training ended at this step."""
    sound: str | None = None
    """The last checkpoint from which training is known to go on without diverging."""

    @property
    def rejected(self) -> bool:
        """Whether training ended at this step with a model that is unfit for use."""
        return self.concluded and self.fault is not None

    @property
    def untrained_loss(self) -> float:
        """The scale of a sane loss. A first batch without a rare label has one near 0."""
        return math.inf if self.first_loss is None else max(self.first_loss, math.log(2))

    def most_epochs(self, config: RunConfig) -> float:
        """Return the limit on passes over the present files, which may be infinite."""
        train = config.train
        return train.epochs or (math.inf if train.steps else 1 if self.origin else train.max_epochs)

    def epochs_are_over(self, config: RunConfig) -> bool:
        """Return whether a limit is reached, or the evaluations have stopped improving."""
        train, since_best = config.train, self.epoch - (self.best.epochs if self.best else 0)
        return (
            self.epoch >= self.most_epochs(config)
            or self.step >= (train.steps or math.inf)
            or self.evaluations_since_best >= (config.eval.patience or math.inf)
            or (not train.epochs and not train.steps and since_best >= _EPOCHS_WITHOUT_GAIN)
        )

    def note_step(self, loss: float, rows: int, label_sum: float) -> None:
        """Count a step, given its mean loss and its totals over all ranks."""
        self.step, self.concluded = self.step + 1, False
        self.unlogged_loss += loss * rows
        self.unlogged_rows += rows
        self.unevaluated_loss += loss * rows
        self.unevaluated_rows += rows
        self.train_label_sum += label_sum
        self.train_rows += rows

    def evaluation(self, metrics: dict[str, Any]) -> Evaluation:
        """Return the record of an evaluation at this step, and start the next mean loss."""
        rows, loss = self.unevaluated_rows, self.unevaluated_loss
        self.unevaluated_rows, self.unevaluated_loss = 0, 0.0
        return Evaluation(
            step=self.step,
            metrics=metrics,
            eval_data=self.eval_data,
            train_loss=loss / rows if rows else None,
            train_rows=self.train_rows,
            train_label_sum=self.train_label_sum,
            epochs=self.epoch,
        )

    def stored(self, texts: Mapping[str, str]) -> dict[str, Any]:
        """Return the `state` to save, with the config and schema that give the weights meaning."""
        files = {
            name: np.frombuffer(bytearray(text, "utf-8"), "u1") for name, text in texts.items()
        }
        return {**self.model_dump(), "files": files}

    @classmethod
    def read(cls, path: Path) -> tuple[Self, dict[str, str]]:
        """Return a checkpoint's state, and the texts that were stored with it.

        Raises:
            InputError: The checkpoint is damaged, or no training run saved it.
        """
        values = checkpoint.read_state(path)
        try:
            if values.get("version") == 1:
                values = _from_version_1(values, path.name)
            texts = {name: bytes(data).decode() for name, data in values.pop("files").items()}
            return cls.model_validate(values), texts
        except (ValidationError, AttributeError, KeyError, TypeError, UnicodeDecodeError):
            raise InputError(
                f"{path} was not saved by a training run of this version of Embedloom. "
                "A new run can take its tables through train.warm_start"
            ) from None


def _from_version_1(old: dict[str, Any], name: str) -> dict[str, Any]:
    """Such a run stood for its newest checkpoint, and its best one had the highest AUC."""
    new: dict[str, Any] = old | {"version": 2, "files": {}, "best": None}
    new |= {"sound": name, "concluded": True, "earlier_order": True}
    common = {"eval_data": old["eval_data"]}
    if (step := old["evaluated_step"]) is not None:
        new["latest"] = common | {"step": step, "metrics": old["evaluation"]}
    if (step := old["best_step"]) is not None:
        metrics = old["evaluation"] if step == old["evaluated_step"] else {"auc": old["best"]}
        best_name = checkpoint.History("").path(step).name
        new["best"] = common | {"step": step, "metrics": metrics, "checkpoint": best_name}
    new["good"] = common | {"step": old["step"], "metrics": old["evaluation"], "checkpoint": name}
    return new
