"""How far a run has come. Each checkpoint stores this beside the weights."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from embedloom.errors import InputError


class RunState(BaseModel):
    version: Literal[1] = 1
    step: int = 0
    """Steps taken."""
    epoch: int = 0
    """Epochs finished on the present training files."""
    batch: int = 0
    """Batches taken of the current epoch."""
    train_data: str
    """The fingerprint of the files that `epoch` and `batch` refer to."""
    eval_data: str
    """The fingerprint of the files that `best` was measured on."""

    unlogged_rows: int = 0
    unlogged_loss: float = 0.0
    """The sum over `unlogged_rows`: those trained on since the last line of the log."""
    skipped_rows: int = 0
    """Bad rows in the latest pass over the training files."""

    evaluation: dict[str, Any] = {}
    """The latest result."""
    evaluated_step: int | None = None
    best: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0

    @classmethod
    def from_checkpoint(cls, state: dict[str, Any], where: object) -> Self:
        try:
            return cls.model_validate(state)
        except ValidationError:
            raise InputError(
                f"{where} was not saved by a training run of this version of Embedloom. "
                "A new run can take its tables through train.warm_start"
            ) from None

    def note_evaluation(self, result: dict[str, Any], objective: str) -> None:
        self.evaluation, self.evaluated_step = result, self.step
        self.evaluations_since_best += 1
        value = result[objective]
        if value is not None and (self.best is None or value > self.best):
            self.best, self.best_step, self.evaluations_since_best = value, self.step, 0

    def forget_evaluations(self) -> None:
        self.evaluation, self.evaluations_since_best = {}, 0
        self.evaluated_step = self.best = self.best_step = None
