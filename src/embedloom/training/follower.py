"""The training loop over a stream: score each batch, learn from it, and publish on a timer.

The first rank reads, and decides all that depends on the time. A checkpoint is written only when
every event that was read has been learned, so the position in it counts each event once.
"""

import itertools
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from embedloom.distributed.collectives import world
from embedloom.errors import Diverged, InputError
from embedloom.signals import Stopped, StopRequest
from embedloom.training.config import FollowConfig, RunConfig
from embedloom.training.learner import Learner
from embedloom.training.metrics import gathered, id_counts
from embedloom.training.reports import check_reports
from embedloom.training.resuming import following_state
from embedloom.training.run_folder import Resume, RunFolder
from embedloom.training.state import Evaluation, StreamState
from embedloom.training.task import Feed, Rows, Task

log = logging.getLogger(__name__)

Publish = Callable[[], dict[str, Any]]

_BATCHES_A_ROUND = 16
# Saving takes one part in so many of the time, so a large model saves less often than it publishes.
_PATIENCE = 10
# A window of events is judged against the one that was so many before it.
_WINDOWS_KEPT = 4
_WINDOW_ROWS = 1000, 1_000_000
_WINDOW_POSITIVES = 100
# Within minutes, a label's mean swings more than it does from day to day.
_STREAM_SHIFT = 4.0
# A stream has no end to anneal towards, so rates fall with the root of the steps, to a floor.
# A model that was trained on files starts there.
_STEPS_AT_FULL_RATE = 200
_LEAST_ANNEALING = 0.25


def follow(
    task: Task,
    config: RunConfig,
    timers: FollowConfig,
    feed: Feed,
    folder: RunFolder,
    *,
    files: Mapping[str, str],
    resume: Resume,
    batch_size: Callable[[int], int],
    open_publisher: Callable[[], Publish] | None = None,
    prepare: Callable[[], None] | None = None,
    saving: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Learn from a stream until a signal or a limit. All ranks call it, in `folder.claimed()`.

    Args:
        task: The model, with its loss and metrics.
        config: The run's settings.
        timers: When to publish, and when to end.
        feed: The events.
        folder: The run's folder.
        files: Texts that give the weights meaning, by name. Each checkpoint carries them.
        resume: How to take up the run.
        batch_size: Gives the rows in a step, from the number of events so far.
        open_publisher: Returns what publishes the model. It is called once that is restored.
        prepare: As for `trainer.fit`.
        saving: As for `trainer.fit`.

    Returns:
        The metrics of this command's events, each scored before it was learned, and totals.

    Raises:
        InputError: Training diverged, or the events contradict the model. Neither is published.
        Stopped: A signal stopped the run, which has saved and published.
    """
    check_reports(config.train)
    state, start = following_state(folder, config, resume)
    assert state.stream is not None
    if position := state.stream.position:
        world().run_on_first(lambda: feed.load_state_dict(position, may_differ=resume.new_data))
    with Follower.opened(
        task,
        config,
        folder,
        state,
        start,
        files=files,
        resume=resume,
        prepare=prepare,
        saving=saving,
        timers=timers,
        feed=feed,
        stream=state.stream,
        batch_size=batch_size,
    ) as follower:
        return follower.run(open_publisher() if open_publisher else None)


def any_signal(stop: StopRequest) -> int:
    """Return the stop signal that any rank has had, or 0. It is collective."""
    return int(max(world().all_gather_floats([stop.signal])[0]))


class _Round(NamedTuple):
    """What the first rank tells the others."""

    rows: Rows | None
    publishes: bool
    saves: bool
    ends: bool
    bad_events: int
    lost_events: int


class _Tally:
    """The metrics of some events, over all ranks."""

    def __init__(self, task: Task) -> None:
        self.metrics, self.rows = task.new_metrics(), 0

    def compute(self) -> dict[str, Any]:
        return {**self.metrics.compute(), "rows": self.rows}


@dataclass(kw_only=True)
class Follower(Learner):
    """The loop, over the parts that `follow` has set up."""

    timers: FollowConfig
    feed: Feed
    stream: StreamState
    batch_size: Callable[[int], int]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._scored, self._window, self._period, self._all = (_Tally(self.task) for _ in range(4))
        self._id_counts = id_counts(self.task.model)
        self._reported: dict[str, Any] = {}
        self._version: int | None = None
        self._unpublished = self.state.step > 0
        self._bad_events = self.stream.position.get("bad", 0)
        self._lost_events, self._saved_step = self.stream.position.get("lost", 0), self.state.step
        self._idle_seconds = self._next_publication = self._next_save = 0.0

    def run(self, publish: Publish | None) -> dict[str, Any]:
        """Follow the stream, and return the figures that `follow` does."""
        while True:
            signal = any_signal(self.stop)
            round = world().run_on_first(lambda: self._read(bool(signal)))  # noqa: B023
            self._unsaved |= round.bad_events != self._bad_events
            self._bad_events, self._lost_events = round.bad_events, round.lost_events
            if round.rows is not None:
                self._learn(round.rows)
            self._check_save()
            if round.publishes or round.saves:
                self._check()
            if round.saves:
                self._save_position(wait=round.ends)
            if round.publishes:
                self._publish(publish, must=round.ends)
                self._next_publication = time.monotonic() + self.timers.publish_seconds
            if signal:
                raise Stopped(signal)
            if round.ends:
                return self._summary()

    def _read(self, stopping: bool) -> _Round:
        train, timers, now = self.config.train, self.timers, time.monotonic()
        size, feed = self.batch_size(self.stream.events), self.feed
        is_idle = self._idle_seconds >= (timers.idle_seconds or math.inf)
        ends = stopping or is_idle or self._out_of_steps()
        publishes = ends or now >= self._next_publication
        steps = min(_BATCHES_A_ROUND, (train.steps or math.inf) - self.state.step)
        saves = ends or (publishes and now >= self._next_save)
        if train.checkpoint_every is not None:
            steps = min(steps, self._saved_step + train.checkpoint_every - self.state.step)
        saves, seen = saves or steps <= 0, feed.read_events
        rows = feed.take(1 if publishes or saves else size, 0 if ends else int(steps * size))
        waited = time.monotonic() - now
        self._idle_seconds = self._idle_seconds + waited if feed.read_events == seen else 0.0
        return _Round(rows, publishes, saves, ends, feed.bad_events, feed.lost_events)

    def _learn(self, rows: Rows) -> None:
        state, task, replica = self.state, self.task, self.train_step.replica
        size = self.batch_size(self.stream.events)
        steps = max(len(rows) // size, 1)
        for start, stop in itertools.pairwise(len(rows) * i // steps for i in range(steps + 1)):
            batch, started = rows[start:stop], time.perf_counter()
            own = self.feed.share(batch, replica.share)
            with replica.evaluating():
                replica.infer(
                    lambda net, part: task.eval_step(net, part, self._scored.metrics), own
                )
            self._scored.rows += len(batch)
            self.stream.events += len(batch)
            self._unsaved = self._unpublished = True
            if len(kept := self.feed.for_training(batch, (self.config.seed, self.stream.events))):
                own = own if kept is batch else self.feed.share(kept, replica.share)
                fall = 0 if state.origin else math.sqrt(_STEPS_AT_FULL_RATE / (state.step + 1))
                state.annealing = min(max(fall, _LEAST_ANNEALING), 1.0)
                # The few events of a quiet spell must not count as much as a whole batch.
                self._step(self._prefetch(own), weight=min(len(batch) / size, 1.0))
                self._throughput.add(len(batch), time.perf_counter() - started)
                self._log_if_due(False)
            if self._window.rows + self._scored.rows >= self._window_rows(size):
                self._gather()
                self._close_window()

    def _window_rows(self, batch_size: int) -> float:
        """Enough events to tell a broken stream from chance, and too few to adapt the model."""
        state, (least, most) = self.state, _WINDOW_ROWS
        rare = _WINDOW_POSITIVES * state.train_rows / max(abs(state.train_label_sum), 1)
        return min(max(least, rare, _BATCHES_A_ROUND * batch_size), most)

    def _gather(self) -> None:
        if self._scored.rows:
            metrics = gathered(self.task, self._scored.metrics)
            for tally in (self._window, self._period, self._all):
                tally.metrics.merge(metrics)
                tally.rows += self._scored.rows
            self._scored = _Tally(self.task)

    def _close_window(self) -> None:
        window = self._judge_window()
        self.stream.windows = [*self.stream.windows, window][-_WINDOWS_KEPT:]
        self._window = _Tally(self.task)

    def _judge_window(self) -> Evaluation:
        task, windows, step = self.task, self.stream.windows, self.state.step
        window = Evaluation(step=step, metrics=self._window.compute(), eval_data="")
        fault = task.find_shift(windows[0], window, _STREAM_SHIFT) if windows else None
        if fault := fault or task.find_fault(window, None):
            if not self.resume.accept_worse:
                self._reject(
                    f"the events before step {step} leave the model unfit for use: {fault}. Learn "
                    "them anyway with --resume --accept-worse, or pass over them with follow.since"
                )
            log.warning("Step %d is accepted although %s", step, fault)
            windows.clear()
        return window

    def _check(self) -> None:
        """Report on the events since the last time, and reject a model that is unfit for use."""
        self._gather()
        if not self._period.rows:
            return
        if self._window.rows >= _WINDOW_ROWS[0]:
            self._judge_window()
        counts = zip(id_counts(self.task.model), self._id_counts, strict=True)
        ids, unknown = (now - before for now, before in counts)
        self._check_last_update()
        self._id_counts = id_counts(self.task.model)
        self._reported = self._period.compute() | {
            "unknown_id_share": unknown / ids if ids else 0.0
        }
        self._period = _Tally(self.task)
        self._log_if_due(False)
        self.report({"kind": "eval", "step": self.state.step, **self._reported, **self._counts()})

    def _save_position(self, wait: bool) -> None:
        state, started = self.state, time.monotonic()
        self._saved_step = state.step

        def saved() -> None:
            self._next_save = started + _PATIENCE * (time.monotonic() - started)

        if self._unsaved and state.step:
            self.stream.position = world().run_on_first(self.feed.state_dict)
            # The next files are judged against these, and a few events would say little.
            windows = self.stream.windows
            state.good = state.latest = state.evaluation(
                windows[-1].metrics if windows else self._reported
            )
            state.good.checkpoint = state.sound = self._index.name_for(state.step)
            self._wait_for_save()
            self._next_save = math.inf
            self._save(wait=wait, saved=saved)
        self._unsaved = False

    def _publish(self, publish: Publish | None, must: bool) -> None:
        if publish is None or not (self._unpublished and self.state.step):
            return
        try:
            result = publish()
        except InputError as error:
            if must or isinstance(error, Diverged):
                raise
            log.warning("%s. Learning goes on, and the next version will have these events", error)
            return
        self._unpublished, self._version = False, result["version"]
        self.report({"kind": "publish", "step": self.state.step, **result, **self._counts()})

    def _counts(self) -> dict[str, int]:
        bad, lost = self._bad_events, self._lost_events
        return {"events": self.stream.events, "bad_events": bad, "lost_events": lost}

    def _summary(self) -> dict[str, Any]:
        metrics = self._all.compute() if self._all.rows else {"rows": 0}
        totals = self._totals() | {"skipped_training_rows": self._bad_events}
        return {**metrics, **totals, **self._counts(), "version": self._version}
