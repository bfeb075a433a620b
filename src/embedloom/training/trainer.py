"""The training loop over files: epochs with their evaluations, and then the held-out rows."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embedloom import checkpoint
from embedloom.checkpoint.loading import restore_tables
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.nn import tables_of
from embedloom.signals import Stopped
from embedloom.training.config import RunConfig
from embedloom.training.devices import PrefetchedBatch, Replica
from embedloom.training.inference import UnreadableData
from embedloom.training.learner import Learner, counting_tables, warm_start
from embedloom.training.metrics import evaluate
from embedloom.training.optimizers import Optimizers
from embedloom.training.progress import shows_bar
from embedloom.training.reports import check_reports
from embedloom.training.resuming import starting_state
from embedloom.training.run_folder import Resume, RunFolder
from embedloom.training.state import Evaluation, HeldOutPass, RunState
from embedloom.training.task import Source, Task

log = logging.getLogger(__name__)

Measured = Callable[[Replica, Evaluation], None]

# The length of a pass is an estimate, and the rows beyond it must still be learned from.
_LEAST_ANNEALING = 0.02
_HELD_OUT_ANNEALING = 0.5


def fit(
    task: Task,
    config: RunConfig,
    train_data: Source,
    eval_data: Source | None,
    folder: RunFolder,
    *,
    files: Mapping[str, str],
    resume: Resume | None = None,
    prepare: Callable[[], None] | None = None,
    saving: Callable[[], None] | None = None,
    load: Callable[[Path, Optimizers], None] | None = None,
    held_out: bool = False,
    measured: Measured | None = None,
) -> dict[str, Any]:
    """Train from where the folder's run stands. All ranks call it, inside `folder.claimed()`.

    Args:
        task: The model, with its loss and metrics.
        config: The run's settings.
        train_data: What to train on.
        eval_data: What to evaluate on, or None for no evaluation.
        folder: Nothing is written there until the run is known to be able to start.
        files: Texts that give the weights meaning, by name. Each checkpoint carries them.
        resume: How to take up the run.
        prepare: Called on every rank once the model is sharded and restored.
        saving: Called on every rank before each checkpoint is written.
        load: Restores a resumed model that has other inputs than its checkpoint.
        held_out: `eval_data` was held out of the training files. After the last evaluation, the
            best model is trained on it too.
        measured: Called on every rank with the model whose metrics are reported, in eval mode and
            before it learns any held-out row, and with that evaluation. A run that is rejected or
            has no evaluation data never calls it.

    Returns:
        The good model's metrics, and figures about the training.

    Raises:
        InputError: The input is bad, or training diverged or left the model clearly worse.
        Stopped: A signal stopped the run, which has saved.
    """
    resume = resume or Resume()
    check_reports(config.train)
    state, start = starting_state(folder, config, train_data, eval_data, resume)
    if eval_data is not None:
        with eval_data.batches(1) as batches:
            if next(batches, None) is None:
                raise InputError("the evaluation data has no rows")
    held = eval_data if held_out else None
    with Trainer.opened(
        task,
        config,
        folder,
        state,
        start,
        files=files,
        resume=resume,
        last_step=_expected_last_step(config, state, train_data, held) if shows_bar() else None,
        prepare=prepare,
        saving=saving,
        load=load,
        train_data=train_data,
        eval_data=eval_data,
        held_out_data=held,
        measured=measured,
    ) as trainer:
        return trainer.run()


def _steps_in(data: Source, config: RunConfig) -> int:
    return max(1, math.ceil(data.estimate_rows(training=True) / config.train.batch_size))


def _expected_last_step(
    config: RunConfig, state: RunState, data: Source, held_out: Source | None
) -> int:
    """For the progress bar."""
    train = config.train
    if train.steps and not train.epochs:
        return train.steps
    epochs_left = 0 if state.held_out else max(0, state.most_epochs(config) - state.epoch)
    expected = state.step - state.batch + epochs_left * _steps_in(data, config)
    if held_out is not None:
        expected += _steps_in(held_out, config) - (state.held_out.batch if state.held_out else 0)
    return int(min(expected, train.steps or expected))


@dataclass(kw_only=True)
class Trainer(Learner):
    """The loop, over the parts that `fit` has set up."""

    train_data: Source
    eval_data: Source | None
    held_out_data: Source | None
    """`eval_data` again, if it is to be trained on at the end."""
    measured: Measured | None

    def __post_init__(self) -> None:
        super().__post_init__()
        everything = list(tables_of(self.task.model))
        # No row may see its own label, so counts of labels are always rewound.
        rewinds_all = self.config.train.rewind_tables
        self._rewound = everything if rewinds_all else counting_tables(self.task)
        self._judge.rewinds, self._judge.by_loss = bool(self._rewound), rewinds_all

    def run(self) -> dict[str, Any]:
        """Train to the end, and return the figures that `fit` does."""
        if self.state.held_out is None:
            if self.state.step:
                self._catch_up()
            while not self._finished():
                self._train_epoch()
            if self._held_out_rows_follow():
                self._begin_held_out_pass()
        if self.state.held_out is not None:
            self._train_on_held_out_rows(self.state.held_out)
        self._prune()  # A kill may have cut the last pruning short.
        if self.state.rejected:
            self._reject(
                f"training ended with a model that is unfit for use: {self.state.fault}. "
                "To use it anyway, repeat the command with --resume --accept-worse"
            )
        summary = self._summary()
        if self.measured and self.eval_data is not None and self.state.held_out is None:
            self._show(self._load_chosen())
        return summary

    def _catch_up(self) -> None:
        """Do what a stop cut short, or see how the resumed model does on other evaluation files."""
        state, latest = self.state, self.state.latest
        is_evaluated = latest is not None and latest.step == state.step
        has_new_files = not state.epoch and not state.batch
        if not is_evaluated and not has_new_files:
            self._do_what_is_due()
        elif latest is None or not is_evaluated or latest.eval_data != state.eval_data:
            state.latest = state.baseline = self._evaluate()
            self._report_evaluation(state.latest)
        elif self._finished() and (self._unsaved or not state.concluded):
            self._unsaved |= not self._held_out_rows_follow()
            self._do_what_is_due()

    def _train_epoch(self) -> None:
        state = self.state
        if state.epoch and not state.batch and self._rewound:
            self._rewind_tables()
        self._plan_pass(self.train_data, state.batch)
        batches = self._batches(self.train_data, state.epoch, state.batch)
        with contextlib.closing(batches):
            started = time.perf_counter()
            for batch, following in batches:
                self._anneal(state.batch)
                signal = self._step(batch, following)
                self._advance(ends_epoch=following is None)
                self._throughput.add(batch.on_host.global_rows, time.perf_counter() - started)
                self._do_what_is_due()
                if self._finished():
                    return
                if signal:
                    raise Stopped(signal)
                started = time.perf_counter()

    def _rewind_tables(self) -> None:
        """Put the tables back to what they were before these files, so that no row is memorized."""
        model, origin = self.task.model, self.state.origin
        tables = tables_of(model)
        if origin is not None:
            restore_tables(self._index.path(origin), model, self.optimizers.both, self._rewound)
            return
        for name in self._rewound:
            tables[name].clear()
        if self.config.train.rewind_tables:
            warm_start(self.task, self.config, self.optimizers)

    def _plan_pass(self, data: Source, batches_done: int) -> None:
        """Fix the steps that the rates fall over. A resumed pass keeps the number that it had."""
        state, config = self.state, self.config
        if not (config.dense.anneal or config.sparse.anneal):
            state.pass_steps = 0
        elif not (batches_done and state.pass_steps):
            state.pass_steps = world().run_on_first(lambda: _steps_in(data, config))

    def _anneal(self, batches_done: int, peak: float = 1.0) -> None:
        state, limit = self.state, self.config.train.steps
        if state.pass_steps:
            steps = min(state.pass_steps, limit - state.step + batches_done if limit else math.inf)
            state.annealing = max(peak * (1 - batches_done / steps), _LEAST_ANNEALING)

    def _batches(
        self, data: Source, epoch: int, start: int
    ) -> Generator[tuple[PrefetchedBatch, PrefetchedBatch | None]]:
        """The rest of a pass's batches, each with the next, which is on its way to the device."""
        with data.batches(
            self.config.train.batch_size,
            epoch=epoch,
            seed=self.config.seed,
            start=start,
            training=True,
            share=self.train_step.replica.share,
        ) as on_host:
            batches = map(self._prefetch, on_host)
            batch = next(batches, None)
            if batch is None and data is self.train_data:
                raise InputError("the training data has no rows")
            for following in batches:
                assert batch is not None
                yield batch, following
                batch = following
            if batch is not None:
                yield batch, None

    def _advance(self, ends_epoch: bool) -> None:
        state = self.state
        state.epoch, state.batch = (
            (state.epoch + 1, 0) if ends_epoch else (state.epoch, state.batch + 1)
        )
        if ends_epoch or self._finished():
            state.skipped_rows = world().broadcast(self.train_data.skipped_rows)
            if state.skipped_rows:
                log.warning("Skipped %s bad rows of the training data", f"{state.skipped_rows:,}")

    def _finished(self) -> bool:
        return self.state.epochs_are_over(self.config)

    def _do_what_is_due(self) -> None:
        train, state, eval_every = self.config.train, self.state, self.config.eval.every
        # Rewound tables are whole only at the end of an epoch.
        each_epoch = not eval_every or bool(self._rewound)
        evaluating = self._finished() or self._every(eval_every) or (each_epoch and not state.batch)
        self._log_if_due(evaluating)
        is_best = False
        if evaluating and not (state.latest and state.latest.step == state.step):
            evaluation, self._unsaved = self._evaluate(), True
            name = self._index.name_for(state.step)
            is_best = self._judge.note(evaluation, name, self.resume.accept_worse)
            self._report_evaluation(evaluation)
        if self._finished() and not self._held_out_rows_follow():
            self._judge.conclude(self._index.name_for(state.step))
        if self._finished() or (is_best and train.keep_best) or self._every(train.checkpoint_every):
            self._save()

    def _held_out_rows_follow(self) -> bool:
        state = self.state
        has_ended = state.concluded or state.fault or self._out_of_steps()
        return self.held_out_data is not None and not has_ended

    def _begin_held_out_pass(self) -> None:
        """It starts from the model whose metrics are reported, which may not be the last."""
        assert self.last_saved is not None
        after, chosen = self.last_saved.name, self._load_chosen()
        self._show(chosen)
        self.state.held_out = HeldOutPass(after=after, measured=chosen)
        log.info("Training the model of step %d on the held-out rows too", chosen.step)

    def _load_chosen(self) -> Evaluation:
        """Make the model the one that the epochs stand for, and return its evaluation."""
        chosen = self._judge.chosen()
        assert chosen is not None
        if chosen.checkpoint and chosen.step != self.state.step:
            self.last_saved = self._unproven = self._index.path(chosen.checkpoint)
            checkpoint.load(self.last_saved, self.task.model, self.optimizers.both, rng=False)
        return chosen

    def _show(self, evaluation: Evaluation) -> None:
        if self.measured is not None:
            if "rows" not in evaluation.metrics:  # Of its best step, 0.1.0 kept only the AUC.
                evaluation = evaluation.model_copy(update={"metrics": self._evaluate().metrics})
            with self.train_step.replica.evaluating() as replica:
                self.measured(replica, evaluation)

    def _train_on_held_out_rows(self, held_out: HeldOutPass) -> None:
        state, data = self.state, self.held_out_data
        if data is not None and not held_out.done and not self._out_of_steps():
            self._plan_pass(data, held_out.batch)
            with contextlib.closing(self._batches(data, 0, held_out.batch)) as batches:
                started = time.perf_counter()
                for batch, following in batches:
                    self._anneal(held_out.batch, _HELD_OUT_ANNEALING)
                    signal = self._step(batch, following)
                    held_out.batch += 1
                    self._throughput.add(batch.on_host.global_rows, time.perf_counter() - started)
                    if following is None or self._out_of_steps():
                        held_out.done = following is None
                        break
                    self._log_if_due(False)
                    if self._every(self.config.train.checkpoint_every):
                        self._save()
                    if signal:
                        raise Stopped(signal)
                    started = time.perf_counter()
                else:  # Downsampling may leave none of the rows.
                    held_out.done = True
        if self._unsaved or not state.concluded:
            self._log_if_due(True)
            self._check_last_update()
            name, self._unsaved = self._index.name_for(state.step), True
            self._judge.conclude_held_out(held_out.measured, name, self.resume.accept_worse)
            self._save()

    def _evaluate(self) -> Evaluation:
        if self.eval_data is None:
            self._check_last_update()
            return self.state.evaluation({})
        try:
            replica = self.train_step.replica
            metrics = evaluate(self.task, replica, self.eval_data, self.config, self.stop)
        except UnreadableData as error:
            self._save(wait=True)
            raise InputError(
                f"{error}. Step {self.state.step} is saved: go on with --resume"
            ) from None
        return self.state.evaluation(metrics)

    def _report_evaluation(self, evaluation: Evaluation) -> None:
        if evaluation.metrics:
            self.report(
                {"kind": "eval", "step": evaluation.step, **evaluation.metrics, **self._best()}
            )
        if self.state.evaluations_since_best == self.config.eval.patience:
            log.info(
                "Stopping early: the best evaluation was at step %s", self._best()["best_step"]
            )

    def _needed_checkpoints(self) -> list[str | None]:
        state = self.state
        return [
            *super()._needed_checkpoints(),
            state.best.checkpoint if state.best else None,
            state.held_out.after if state.held_out else None,
            state.origin if self._rewound else None,
        ]

    def _best(self) -> dict[str, Any]:
        best, objective = self.state.best, self.task.objective
        return {
            f"best_{objective}": best and best.metrics.get(objective),
            "best_step": best and best.step,
        }

    def _summary(self) -> dict[str, Any]:
        state = self.state
        shown = (
            state.good if state.good and state.good.eval_data == state.eval_data else state.latest
        )
        if shown and shown.step != state.step:
            log.info("The run's model is that of step %d, the best evaluation", shown.step)
        if self.held_out_data is not None and not (state.held_out and state.held_out.done):
            log.info("The run has ended without training on all of the held-out rows")
        return {**(shown.metrics if shown else {}), **self._best(), **self._totals()}
