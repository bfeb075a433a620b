"""The one training loop.

Every rank holds the same `RunState` and makes the same decisions from it, so all of them reach
each evaluation and each save together.
"""

import contextlib
import logging
import math
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.training.config import RunConfig
from embedloom.training.devices import DevicePrefetcher, PrefetchedBatch
from embedloom.training.inference import UnreadableData
from embedloom.training.metrics import Throughput, evaluate, sizes, table_statistics
from embedloom.training.optimizers import Optimizers
from embedloom.training.reports import Report
from embedloom.training.saving import Saver
from embedloom.training.signals import Stopped, StopRequest
from embedloom.training.state import RunState
from embedloom.training.step import TrainStep
from embedloom.training.task import Source, Task

log = logging.getLogger(__name__)

# A record with every table's figures is too long to write with each loss.
_STEPS_BETWEEN_TABLE_RECORDS = 1000


@dataclass(kw_only=True)
class Loop:
    task: Task
    config: RunConfig
    train_data: Source
    eval_data: Source | None
    train_step: TrainStep
    optimizers: Optimizers
    saver: Saver
    report: Report
    stop: StopRequest
    state: RunState
    throughput: Throughput = field(default_factory=Throughput)

    def __post_init__(self) -> None:
        self._send = DevicePrefetcher(self.train_step.replica.device)

    def run(self) -> dict[str, Any]:
        try:
            if self.state.step:
                self._do_what_is_due()  # the run may have been stopped in the midst of it
            while not self._finished():
                self._train_epoch()
        except Stopped:
            self.saver.save(self.state)
            log.info("Stopped and saved at step %d. Go on with --resume", self.state.step)
            raise
        return self._summary()

    def _train_epoch(self) -> None:
        with contextlib.closing(self._batches()) as batches:
            started = time.perf_counter()
            for batch, ends_epoch in batches:
                signal = self._step(batch)
                self._advance(ends_epoch)
                self.throughput.add(batch.on_host.global_rows, time.perf_counter() - started)
                self._do_what_is_due()
                if self._finished():
                    return
                if signal:
                    raise Stopped(signal)
                started = time.perf_counter()

    def _batches(self) -> Generator[tuple[PrefetchedBatch, bool]]:
        """The rest of this epoch's batches, each with whether it is the last.

        The batch after it has been read by then, and is on its way to the device.
        """
        with self.train_data.batches(
            self.config.train.batch_size,
            epoch=self.state.epoch,
            seed=self.config.seed,
            start=self.state.batch,
            training=True,
            share=self.train_step.replica.share,
        ) as on_host:
            batches = map(self._send, on_host)
            batch = next(batches, None)
            if batch is None:
                raise InputError("the training data has no rows")
            for following in batches:
                yield batch, False
                batch = following
            yield batch, True

    def _step(self, sent: PrefetchedBatch) -> int:
        """Train on the batch. Returns the stop signal that any rank has had, or 0."""
        state, batch = self.state, sent.on_host
        self.task.begin_step(batch)
        own_loss = self.train_step.backward(sent.on_device(), state.step)
        losses, signals = world().all_gather_floats([own_loss, self.stop.signal])
        if not math.isfinite(loss := sum(losses)):
            raise InputError(
                f"the loss at step {state.step + 1} is {loss}, so the run stopped before that "
                "update. Lower dense.lr or sparse.lr, or set train.clip_norm"
            )
        self.optimizers.step(state.step)
        state.unlogged_loss += loss * batch.global_rows
        state.unlogged_rows += batch.global_rows
        return int(max(signals))

    def _advance(self, ends_epoch: bool) -> None:
        state = self.state
        state.step += 1
        state.epoch, state.batch = (
            (state.epoch + 1, 0) if ends_epoch else (state.epoch, state.batch + 1)
        )
        if ends_epoch or self._finished():
            state.skipped_rows = world().broadcast(self.train_data.skipped_rows)
            if state.skipped_rows:
                log.warning("Skipped %s bad rows of the training data", f"{state.skipped_rows:,}")

    def _finished(self) -> bool:
        train, state = self.config.train, self.state
        epochs = train.epochs or (math.inf if train.steps else 1)
        return (
            state.epoch >= epochs
            or state.step >= (train.steps or math.inf)
            or state.evaluations_since_best >= (self.config.eval.patience or math.inf)
        )

    def _do_what_is_due(self) -> None:
        train, state = self.config.train, self.state

        def every(steps: int | None) -> bool:
            return steps is not None and state.step % steps == 0

        eval_every = self.config.eval.every
        evaluating = self._finished() or (every(eval_every) if eval_every else state.batch == 0)
        with_tables = evaluating or every(_STEPS_BETWEEN_TABLE_RECORDS)
        if state.unlogged_rows and (with_tables or every(train.log_every)):
            self._log()
            if with_tables:
                tables = table_statistics(self.task.model)
                self.report({"kind": "tables", "step": state.step, "tables": tables})
        if evaluating and self.eval_data is not None and state.evaluated_step != state.step:
            self._evaluate(self.eval_data)
        is_best = train.keep_best and state.best_step == state.step
        if self._finished() or is_best or every(train.checkpoint_every):
            self.saver.save(state)

    def _log(self) -> None:
        state = self.state
        self.report(
            {
                "kind": "train",
                "step": state.step,
                "epoch": state.epoch + (state.batch > 0),
                "loss": state.unlogged_loss / state.unlogged_rows,
                **self.optimizers.rates(state.step - 1),
                "rows_per_second": self.throughput.since_last_asked(),
                **sizes(self.task.model),
            }
        )
        state.unlogged_loss, state.unlogged_rows = 0.0, 0

    def _evaluate(self, data: Source) -> None:
        state = self.state
        try:
            result = evaluate(self.task, self.train_step.replica, data, self.config, self.stop)
        except UnreadableData as error:
            self.saver.save(state)
            raise InputError(f"{error}. Step {state.step} is saved: go on with --resume") from None
        state.note_evaluation(result, self.task.objective)
        self.report({"kind": "eval", "step": state.step, **result, **self._best()})
        if state.evaluations_since_best == self.config.eval.patience:
            log.info("Stopping early: the best evaluation was at step %s", state.best_step)

    def _best(self) -> dict[str, Any]:
        return {f"best_{self.task.objective}": self.state.best, "best_step": self.state.best_step}

    def _summary(self) -> dict[str, Any]:
        return {
            **self.state.evaluation,
            **self._best(),
            "steps": self.state.step,
            "keys": sizes(self.task.model)["keys"],
            "skipped_training_rows": self.state.skipped_rows,
            "rows_per_second": self.throughput.overall(),
        }
