"""Which of a run's models is the good one, and when training is rejected."""

import logging
from dataclasses import dataclass

from embedloom.training.state import Evaluation, RunState
from embedloom.training.task import Task

log = logging.getLogger(__name__)

# A training loss this many times the untrained model's means divergence.
_DIVERGED_LOSS = 4.0
# Overfitting lowers the training loss. If it rose by this factor, something else went wrong.
_RISEN_LOSS = 1.1
# From one set of files to the next, a label's mean may move by this factor.
_DAILY_SHIFT = 2.0


@dataclass
class Judge:
    """Keeps the `best`, `good`, `sound` and `fault` of a run's state."""

    task: Task
    state: RunState
    keep_best: bool
    """The good model is the best one, and not the last."""
    rewinds: bool = False
    """Each epoch starts with the tables as they were before the first."""
    by_loss: bool = False
    """The log loss picks the best, if there is one. AUC is blind to a model's calibration."""

    def has_diverged(self, loss: float | None) -> bool:
        """Whether a training loss is far above that of the untrained model."""
        return loss is not None and loss > _DIVERGED_LOSS * self.state.untrained_loss

    def note(self, evaluation: Evaluation, name: str, accept_worse: bool) -> bool:
        """Take in an evaluation. Returns whether it is the new best.

        Args:
            evaluation: That of the present step.
            name: What this step's checkpoint is called, if it is saved.
            accept_worse: Only warn about a fault.
        """
        state, fault = self.state, self._find_fault(evaluation)
        if fault and accept_worse:
            log.warning("Step %d is accepted although %s", evaluation.step, fault)
            fault = None
        if fault is None or not self._is_overfitting(evaluation):
            state.fault = fault
        state.latest = evaluation
        state.evaluations_since_best += bool(evaluation.metrics)
        if fault or not self._is_better(evaluation):
            return False
        state.best, state.evaluations_since_best = evaluation, 0
        if self.keep_best:
            evaluation.checkpoint = state.sound = name
            if state.trial_start is None:
                state.good = evaluation
        return True

    def conclude(self, name: str) -> None:
        """End the training, whose last checkpoint is about to be saved under that name."""
        state = self.state
        state.concluded = True
        if state.fault:
            state.sound = state.trial_start or (state.good.checkpoint if state.good else None)
            return
        if self.keep_best and state.best and state.best.checkpoint:
            state.good = state.best
        elif state.latest:
            state.good = state.latest.model_copy(update={"checkpoint": name})
        state.sound, state.trial_start, state.baseline = name, None, None

    def chosen(self) -> Evaluation | None:
        """Return the evaluation of the model that the epochs so far stand for."""
        best = self.state.best
        return best if self.keep_best and best and best.checkpoint else self.state.latest

    def conclude_held_out(self, measured: Evaluation, name: str, accept_worse: bool) -> None:
        """End the pass over the held-out rows, whose checkpoint is about to be saved.

        No rows are left to evaluate on, so the model keeps the metrics of the one it started from.
        """
        state = self.state
        loss = state.evaluation({}).train_loss
        if self.has_diverged(loss) and not accept_worse:
            state.fault = f"its training loss on the held-out rows rose to {loss:.4g}"
        self.conclude(name)
        if not state.fault:
            state.good = measured.model_copy(update={"step": state.step, "checkpoint": name})

    def _find_fault(self, evaluation: Evaluation) -> str | None:
        state = self.state
        if not evaluation.metrics:
            if self.has_diverged(evaluation.train_loss):
                return f"its training loss rose to {evaluation.train_loss:.4g}"
            return None
        earlier = [own for own in (state.good, state.baseline, state.best) if own and own.metrics]
        if not earlier:
            return self.task.find_fault(evaluation, None)
        faults = (self.task.find_fault(evaluation, own) for own in earlier)
        return self._find_shift() or next(filter(None, faults), None)

    def _find_shift(self) -> str | None:
        """A broken day's own evaluation rows are broken too, which only the earlier model shows."""
        good, resumed = self.state.good, self.state.baseline
        if self.state.origin and good and good.metrics and resumed and resumed.metrics:
            return self.task.find_shift(good, resumed, _DAILY_SHIFT)
        return None

    def _is_better(self, evaluation: Evaluation) -> bool:
        name, higher_is_better = self.task.objective, self.task.higher_is_better
        if self.by_loss and "logloss" in evaluation.metrics:
            name, higher_is_better = "logloss", False
        value = evaluation.metrics.get(name)
        best = self.state.best and self.state.best.metrics.get(name)
        if value is None or best is None:
            return value is not None
        return value > best if higher_is_better else value < best

    def _is_overfitting(self, evaluation: Evaluation) -> bool:
        """Then the best model stands, and training has not failed."""
        state = self.state
        sees_new_rows = state.epoch == 0 or (state.epoch, state.batch) == (1, 0)
        if sees_new_rows and state.trial_start:
            return False
        before = state.best or (None if state.trial_start else state.good)
        if before is None or evaluation.train_loss is None:
            return False
        # Embedloom 0.1 did not store the loss, and after a rewind it starts high again.
        if before.train_loss is None or (self.rewinds and not sees_new_rows):
            return not self.has_diverged(evaluation.train_loss)
        return evaluation.train_loss <= _RISEN_LOSS * before.train_loss
