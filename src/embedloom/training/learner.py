"""A model in training: its steps, its log and its checkpoints, whatever the batches come from.

Every rank holds the same `RunState` and makes the same decisions from it, so all of them reach
each evaluation and each save together.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from embedloom import checkpoint, compare
from embedloom.checkpoint.history import can_be_base, parse_name
from embedloom.checkpoint.saving import Save
from embedloom.distributed.collectives import world
from embedloom.errors import Diverged, InputError
from embedloom.nn import tables_of
from embedloom.signals import Stopped, StopRequest
from embedloom.training.config import RunConfig
from embedloom.training.devices import DevicePrefetcher, PrefetchedBatch
from embedloom.training.good_model import Judge
from embedloom.training.metrics import Throughput, sizes, table_statistics
from embedloom.training.optimizers import Optimizers
from embedloom.training.reports import Report, open_reports
from embedloom.training.run_folder import CONFIG_FILE, Resume, RunFolder, refuse_export
from embedloom.training.settings import config_values, to_toml
from embedloom.training.state import RunState
from embedloom.training.step import TrainStep, open_step
from embedloom.training.task import Rows, Task

log = logging.getLogger(__name__)

# A record with every table's figures is too long to write with each loss.
_STEPS_BETWEEN_TABLE_RECORDS = 1000
_RUINED_LOSS = 1000.0
_LOWER_THE_RATES = "Lower dense.lr or sparse.lr, or set train.clip_norm"


@dataclass(kw_only=True)
class Learner:
    """The base of the loops over files and over a stream."""

    task: Task
    config: RunConfig
    train_step: TrainStep
    optimizers: Optimizers
    folder: RunFolder
    texts: Mapping[str, str]
    resume: Resume
    report: Report
    stop: StopRequest
    state: RunState
    saving: Callable[[], None] | None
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
        self._last_batch: Rows | None = None
        self._pending: checkpoint.PendingSave | None = None

    @classmethod
    @contextlib.contextmanager
    def opened(
        cls,
        task: Task,
        config: RunConfig,
        folder: RunFolder,
        state: RunState,
        start: Path | None,
        *,
        files: Mapping[str, str],
        resume: Resume,
        last_step: int | None = None,
        prepare: Callable[[], None] | None = None,
        saving: Callable[[], None] | None = None,
        load: Callable[[Path, Optimizers], None] | None = None,
        **own: Any,
    ) -> Iterator[Self]:
        """Shard and restore the model, write the run's texts, and yield the loop.

        Within the block a stop signal saves the run, and divergence rejects it.

        Args:
            task: The model, with its loss and metrics.
            config: The run's settings.
            folder: The run's folder, which this job has claimed.
            state: Where the run stands.
            start: The checkpoint to take the weights from, or None for a new run.
            files: Texts that give the weights meaning, by name. Each checkpoint carries them.
            resume: How the run is taken up.
            last_step: Where the progress bar is full, if that is known.
            prepare: Called on every rank once the model is sharded and restored.
            saving: Called on every rank before each checkpoint is written.
            load: Restores the model from `start`, in place of `checkpoint.load`.
            **own: The fields of the subclass.
        """
        texts = {CONFIG_FILE: to_toml(config), **files}
        with open_step(task, config) as step, contextlib.ExitStack() as stack:
            optimizers = Optimizers(task.model, config)
            if start is not None:
                if load is None:
                    checkpoint.load(start, task.model, optimizers.both, rng=False)
                else:
                    load(start, optimizers)
                log.info("Resuming from %s", start)
            elif taken := warm_start(task, config, optimizers):
                log.info("Took from %s the tables %s", config.train.warm_start, ", ".join(taken))
            if prepare is not None:
                prepare()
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
            learner = cls(
                task=task,
                config=config,
                train_step=step,
                optimizers=optimizers,
                folder=folder,
                texts=texts,
                resume=resume,
                report=report,
                stop=stack.enter_context(StopRequest()),
                state=state,
                saving=saving,
                last_saved=start,
                **own,
            )
            try:
                with learner._finishing_saves():
                    yield learner
            except Stopped:
                learner._save(wait=True)
                log.info("Stopped and saved at step %d. Go on with --resume", state.step)
                raise
            except Diverged as error:
                learner._reject(f"{error}. {_LOWER_THE_RATES}")

    def _step(
        self,
        prefetched: PrefetchedBatch,
        following: PrefetchedBatch | None = None,
        weight: float = 1.0,
    ) -> int:
        """Train on the batch. Returns the stop signal that any rank has had, or 0."""
        state, batch = self.state, prefetched.on_host
        self.task.begin_step(batch)
        loss, (label_sums, signals) = self.train_step.backward(
            prefetched.on_device(),
            state.step,
            weight,
            notes=lambda: (self.task.label_sum(batch), self.stop.signal),
            following=None if following is None else following.on_device,
        )
        if not math.isfinite(loss):
            raise Diverged(
                f"the loss at step {state.step + 1} is {loss}, so that update was not made"
            )
        state.first_loss = state.first_loss or loss
        if self._unproven and not self._judge.has_diverged(loss):
            state.sound, self._unproven = self._unproven.name, None
        self.train_step.update(self.optimizers, state.step, state.annealing, batch.global_rows)
        state.note_step(loss, batch.global_rows, sum(label_sums))
        self._unsaved, self._last_batch = True, batch
        return int(max(signals))

    def _check_last_update(self) -> None:
        """Raise `Diverged` if it ruined the model. An earlier one is checked by the next loss."""
        task, batch, loss = self.task, self._last_batch, 0.0
        if batch is not None:  # Its ids are those of the rows that the update changed.
            with self.train_step.replica.evaluating() as replica:
                terms = replica.infer(lambda model, rows: task.loss(model, rows).item(), batch)
            loss = sum(terms) / batch.global_rows
        if not all(weight.isfinite().all() for weight in task.model.parameters() if weight.numel()):
            loss = math.nan
        (loss,) = world().all_reduce_floats([loss])
        # A few rows may have a high loss by chance.
        if not loss <= _RUINED_LOSS * self.state.untrained_loss:
            raise Diverged(f"the update of step {self.state.step} left a loss of {loss:.4g}")

    def _every(self, steps: int | None) -> bool:
        return steps is not None and self.state.step % steps == 0

    def _out_of_steps(self) -> bool:
        return self.state.step >= (self.config.train.steps or math.inf)

    def _log_if_due(self, evaluating: bool) -> None:
        state = self.state
        self._check_save()
        with_tables = evaluating or self._every(_STEPS_BETWEEN_TABLE_RECORDS)
        if not state.unlogged_rows or not (with_tables or self._every(self.config.train.log_every)):
            return
        self.report(
            {
                "kind": "train",
                "step": state.step,
                "epoch": state.epoch + (state.batch > 0),
                "loss": state.unlogged_loss / state.unlogged_rows,
                **self.optimizers.rates(state.step - 1, state.annealing),
                "rows_per_second": self._throughput.since_last_asked(),
                **sizes(self.task.model),
            }
        )
        state.unlogged_loss, state.unlogged_rows = 0.0, 0
        if with_tables:
            tables = table_statistics(self.task.model)
            self.report({"kind": "tables", "step": state.step, "tables": tables})

    def _save(self, *, wait: bool = False, saved: Callable[[], None] | None = None) -> None:
        """Write a new checkpoint, if anything has happened since the last, and prune.

        That goes on beside training, unless `wait` is set or training has ended. The first rank
        then calls `saved`.
        """
        if not self._unsaved:
            return
        self._wait_for_save()
        train, state, index, base = self.config.train, self.state, self._index, self.last_saved
        path, keep = index.path(index.name_for(state.step)), self._needed_checkpoints()
        if self.saving is not None:
            self.saving()
        index.add(path.name)  # It is written only once the checkpoint is whole.
        index.good = state.good.checkpoint if state.good else None
        if state.rejected:
            index.reject_after(state.sound)

        def prune() -> None:
            index.prune(train.keep_last, keep, train.keep_every_hours)
            if saved is not None:
                saved()

        save = Save(
            path,
            self.task.model,
            self.optimizers.both,
            state=state.stored(self.texts),
            rng=False,  # Every step is seeded, so there is no random state worth keeping.
            since=base if base and can_be_base(base, train.checkpoint_deltas) else None,
            deltas_follow=train.checkpoint_deltas > 0,
            then=prune,
        )
        if wait or state.concluded:
            save.run()
        else:
            self._pending = save.start()
        self.last_saved, self._unproven, self._unsaved = path, path, False

    def _check_save(self) -> None:
        """A save that has failed ends the run now, and not only when the next is due."""
        if self._pending and self._pending.done():
            self._wait_for_save()

    def _wait_for_save(self) -> None:
        if self._pending:
            self._pending.wait()
            self._pending = None

    @contextlib.contextmanager
    def _finishing_saves(self) -> Iterator[None]:
        """However the block ends, a save that is under way ends before the folder is given up."""
        try:
            try:
                yield
            except Exception:
                self._wait_for_save()
                raise
            self._wait_for_save()
        finally:
            if self._pending:  # After a second Ctrl-C.
                self._pending.cancel()

    def _needed_checkpoints(self) -> list[str | None]:
        """What pruning must keep, beside the good and the newest ones."""
        return [self.state.sound, self.state.trial_start]

    def _prune(self) -> None:
        self._wait_for_save()
        train, keep = self.config.train, self._needed_checkpoints()
        world().run_on_first(
            lambda: self._index.prune(train.keep_last, keep, train.keep_every_hours)
        )

    def _reject(self, cause: str) -> NoReturn:
        """No collective is called, since only some ranks may have seen the divergence."""
        self._wait_for_save()
        if world().rank == 0:
            self.folder.reject_after(self.state.sound)
        good, sound = self.state.good, self.state.sound
        kept = f". The run's model is still that of step {good.step}" if good else ""
        start = f"step {parse_name(sound)[0]} and its rates" if sound else "the beginning"
        raise InputError(f"{cause}{kept}. A plain --resume goes on from {start}") from None

    def _totals(self) -> dict[str, Any]:
        return {
            "steps": self.state.step,
            "keys": sizes(self.task.model)["keys"],
            "skipped_training_rows": self.state.skipped_rows,
            "rows_per_second": self._throughput.overall(),
        }


def counting_tables(task: Task) -> list[str]:
    """Return the names of the tables that hold counts of labels."""
    return [name for name, table in tables_of(task.model).items() if table.counting]


def warm_start(task: Task, config: RunConfig, optimizers: Optimizers) -> list[str]:
    """Take the tables that `train.warm_start` asks for, if any, and return their names.

    Counts of labels are taken only by name, since they may be of the rows to be trained on.
    """
    if not (source := config.train.warm_start):
        return []
    refuse_export(Path(source))
    pairs = [entry.partition("=") for entry in config.train.warm_tables or ()]
    tables = {ours: theirs or ours for ours, _, theirs in pairs}
    taken = checkpoint.warm_start(source, task.model, optimizers.both, tables=tables or None)
    unnamed = set(counting_tables(task)).difference(tables)
    for name in unnamed:
        tables_of(task.model)[name].clear()
    return [name for name in taken if name not in unnamed]
