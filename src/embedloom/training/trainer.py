"""The one training loop, which also evaluates and saves.

Every rank holds the same `RunState` and makes the same decisions from it, so all of them reach
each evaluation and each save together.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from embedloom import checkpoint, compare
from embedloom.checkpoint.history import can_be_base, parse_name
from embedloom.distributed.collectives import world
from embedloom.errors import Diverged, InputError
from embedloom.signals import Stopped, StopRequest
from embedloom.training.config import RunConfig
from embedloom.training.devices import DevicePrefetcher, PrefetchedBatch
from embedloom.training.good_model import Judge
from embedloom.training.inference import UnreadableData
from embedloom.training.metrics import Throughput, evaluate, sizes, table_statistics
from embedloom.training.optimizers import Optimizers
from embedloom.training.progress import shows_bar
from embedloom.training.reports import Report, check_reports, open_reports
from embedloom.training.resuming import starting_state
from embedloom.training.run_folder import CONFIG_FILE, Resume, RunFolder, refuse_export
from embedloom.training.settings import config_values, to_toml
from embedloom.training.state import Evaluation, RunState
from embedloom.training.step import TrainStep, open_step
from embedloom.training.task import Source, Task

log = logging.getLogger(__name__)

# A record with every table's figures is too long to write with each loss.
_STEPS_BETWEEN_TABLE_RECORDS = 1000
_LOWER_THE_RATES = "Lower dense.lr or sparse.lr, or set train.clip_norm"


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
    texts = {CONFIG_FILE: to_toml(config), **files}
    with open_step(task, config) as step, contextlib.ExitStack() as stack:
        optimizers = Optimizers(task.model, config)
        _restore(task, config, optimizers, start)
        if prepare is not None:
            prepare()
        last_step = _expected_last_step(config, state, train_data) if shows_bar() else 0
        world().run_on_first(lambda: folder.write_texts(texts))
        report = stack.enter_context(open_reports(folder, config.train, state.step, last_step))
        if config.record.steps is not None:
            recording = compare.record(
                folder.path / compare.RECORDING,
                task.model,
                optimizers.both,
                steps=config.record.steps,
                first_step=state.step + 1,
                config=config_values(config),
            )
            stack.enter_context(recording)
        return Trainer(
            task=task,
            config=config,
            train_data=train_data,
            eval_data=eval_data,
            train_step=step,
            optimizers=optimizers,
            folder=folder,
            texts=texts,
            resume=resume,
            report=report,
            stop=stack.enter_context(StopRequest()),
            state=state,
            last_saved=start,
        ).run()


def _restore(task: Task, config: RunConfig, optimizers: Optimizers, start: Path | None) -> None:
    if start is not None:
        checkpoint.load(start, task.model, optimizers.both, rng=False)
        log.info("Resuming from %s", start)
    elif source := config.train.warm_start:
        refuse_export(Path(source))
        pairs = [entry.partition("=") for entry in config.train.warm_tables or ()]
        tables = {ours: theirs or ours for ours, _, theirs in pairs} or None
        taken = checkpoint.warm_start(source, task.model, optimizers.both, tables=tables)
        log.info("Took from %s the tables %s", source, ", ".join(taken))


def _expected_last_step(config: RunConfig, state: RunState, data: Source) -> int:
    """For the progress bar only, since it takes a pass over the data."""
    train = config.train
    if train.steps and not train.epochs:
        return train.steps
    per_epoch = math.ceil(data.estimate_rows(training=True) / train.batch_size)
    expected = state.step - state.batch + ((train.epochs or 1) - state.epoch) * per_epoch
    return min(expected, train.steps or expected)


@dataclass(kw_only=True)
class Trainer:
    """The loop, over the parts that `fit` has set up."""

    task: Task
    config: RunConfig
    train_data: Source
    eval_data: Source | None
    train_step: TrainStep
    optimizers: Optimizers
    folder: RunFolder
    texts: Mapping[str, str]
    resume: Resume
    report: Report
    stop: StopRequest
    state: RunState
    last_saved: Path | None
    """The checkpoint that was last saved or loaded."""

    def __post_init__(self) -> None:
        self._prefetch = DevicePrefetcher(self.train_step.replica.device)
        self._throughput = Throughput()
        self._index = self.folder.index()
        self._judge = Judge(self.task, self.state, self.config.train.keep_best)
        # Going back changes which model is the newest, even if no step follows.
        self._unsaved = self.resume.from_step is not None
        self._unproven = self.last_saved

    def run(self) -> dict[str, Any]:
        """Train to the end, and return the figures that `fit` does."""
        try:
            if self.state.step:
                self._catch_up()
            while not self._finished():
                self._train_epoch()
        except Stopped:
            self._save()
            log.info("Stopped and saved at step %d. Go on with --resume", self.state.step)
            raise
        except Diverged as error:
            self._reject(f"{error}. {_LOWER_THE_RATES}")
        self._prune()  # A kill may have cut the last pruning short.
        if self.state.rejected:
            self._reject(
                f"training ended with a model that is unfit for use: {self.state.fault}. "
                "To use it anyway, repeat the command with --resume --accept-worse"
            )
        return self._summary()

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
            self._unsaved = True
            self._do_what_is_due()

    def _train_epoch(self) -> None:
        with contextlib.closing(self._batches()) as batches:
            started = time.perf_counter()
            for batch, ends_epoch in batches:
                signal = self._step(batch)
                self._advance(ends_epoch)
                self._throughput.add(batch.on_host.global_rows, time.perf_counter() - started)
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
            batches = map(self._prefetch, on_host)
            batch = next(batches, None)
            if batch is None:
                raise InputError("the training data has no rows")
            for following in batches:
                yield batch, False
                batch = following
            yield batch, True

    def _step(self, prefetched: PrefetchedBatch) -> int:
        """Train on the batch. Returns the stop signal that any rank has had, or 0."""
        state, batch = self.state, prefetched.on_host
        self.task.begin_step(batch)
        own_loss = self.train_step.backward(prefetched.on_device(), state.step)
        own = [own_loss, self.task.label_sum(batch), self.stop.signal]
        losses, label_sums, signals = world().all_gather_floats(own)
        if not math.isfinite(loss := sum(losses)):
            raise Diverged(
                f"the loss at step {state.step + 1} is {loss}, so that update was not made"
            )
        state.first_loss = state.first_loss or loss
        if self._unproven and not self._judge.has_diverged(loss):
            state.sound, self._unproven = self._unproven.name, None
        self.optimizers.step(state.step)
        state.note_step(loss, batch.global_rows, sum(label_sums))
        self._unsaved = True
        return int(max(signals))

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
        is_best = False
        if evaluating and not (state.latest and state.latest.step == state.step):
            evaluation, self._unsaved = self._evaluate(), True
            name = self._index.name_for(state.step)
            is_best = self._judge.note(evaluation, name, self.resume.accept_worse)
            self._report_evaluation(evaluation)
        if self._finished():
            self._judge.conclude(self._index.name_for(state.step))
        if self._finished() or (is_best and train.keep_best) or every(train.checkpoint_every):
            self._save()

    def _log(self) -> None:
        state = self.state
        self.report(
            {
                "kind": "train",
                "step": state.step,
                "epoch": state.epoch + (state.batch > 0),
                "loss": state.unlogged_loss / state.unlogged_rows,
                **self.optimizers.rates(state.step - 1),
                "rows_per_second": self._throughput.since_last_asked(),
                **sizes(self.task.model),
            }
        )
        state.unlogged_loss, state.unlogged_rows = 0.0, 0

    def _evaluate(self) -> Evaluation:
        if self.eval_data is None:
            return self.state.evaluation({})
        try:
            replica = self.train_step.replica
            metrics = evaluate(self.task, replica, self.eval_data, self.config, self.stop)
        except UnreadableData as error:
            self._save()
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

    def _save(self) -> None:
        """Write a new checkpoint, if anything has happened since the last, and prune."""
        if not self._unsaved:
            return
        train, state, index, base = self.config.train, self.state, self._index, self.last_saved
        path = index.path(index.name_for(state.step))
        checkpoint.save(
            path,
            self.task.model,
            self.optimizers.both,
            state=state.stored(self.texts),
            rng=False,  # Every step is seeded, so there is no random state worth keeping.
            since=base if base and can_be_base(base, train.checkpoint_deltas) else None,
        )
        self.last_saved, self._unproven, self._unsaved = path, path, False
        index.add(path.name)
        index.good = state.good.checkpoint if state.good else None
        if state.rejected:
            index.reject_after(state.sound)
        self._prune()

    def _prune(self) -> None:
        train, state, index = self.config.train, self.state, self._index
        keep = [state.best.checkpoint if state.best else None, state.sound, state.trial_start]
        world().run_on_first(lambda: index.prune(train.keep_last, keep, train.keep_every_hours))

    def _reject(self, cause: str) -> NoReturn:
        """No collective is called, since only some ranks may have seen the divergence."""
        if world().rank == 0:
            self.folder.reject_after(self.state.sound)
        good, sound = self.state.good, self.state.sound
        kept = f". The run's model is still that of step {good.step}" if good else ""
        start = f"step {parse_name(sound)[0]} and its rates" if sound else "the beginning"
        raise InputError(f"{cause}{kept}. A plain --resume goes on from {start}") from None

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
        return {
            **(shown.metrics if shown else {}),
            **self._best(),
            "steps": state.step,
            "keys": sizes(self.task.model)["keys"],
            "skipped_training_rows": state.skipped_rows,
            "rows_per_second": self._throughput.overall(),
        }
