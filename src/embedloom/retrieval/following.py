"""A fitted tree that learns from a growing folder or a topic: `embedloom tree train --follow`.

It works in short rounds, each a commit of the run: new items join, the new events are learned once
in order of time, and the model is exported and published. A checkpoint names its round's events and
has the stream's position after them, so each event counts once. Between rounds the run is not
locked, so that items can be added and removed.
"""

import contextlib
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embedloom.data import Data, Paths, open_source
from embedloom.data.batch import join_tables
from embedloom.data.feed import is_topic, open_stream
from embedloom.data.formats import Hints
from embedloom.data.sources.files import FileSource
from embedloom.data.sources.folder import prefix_of, present_files
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.retrieval.baselines import measure_baselines
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.datasets import LatestEvents, NextItemBatch, split
from embedloom.retrieval.export import USERS_FILE, TreeExport
from embedloom.retrieval.histories import Histories, concat_ranges
from embedloom.retrieval.inputs import (
    NO_COLUMNS,
    FeatureTable,
    original_ids,
    read_interactions,
)
from embedloom.retrieval.inputs.stream import EventFeed
from embedloom.retrieval.metrics import METRICS, TOP, TopKMetrics, by_cutoff
from embedloom.retrieval.model import feature_batch
from embedloom.retrieval.recent import STREAM_FILE, RecentEvents, is_of_a_stream
from embedloom.retrieval.retriever import Retriever
from embedloom.retrieval.run import TreeRun
from embedloom.retrieval.task import TreeTask
from embedloom.retrieval.training import (
    FREE_BETWEEN_ROUNDS,
    grown,
    read_items,
    read_users,
    start_of,
)
from embedloom.retrieval.trends import match_trends
from embedloom.signals import Stopped, StopRequest
from embedloom.storage import PathLike
from embedloom.training import trainer
from embedloom.training.devices import take_device
from embedloom.training.follower import any_signal
from embedloom.training.learned_files import LearnedFiles
from embedloom.training.reports import open_reports
from embedloom.training.run_folder import CONFIG_FILE, Resume, SavedModel
from embedloom.training.settings import to_toml

log = logging.getLogger(__name__)

_MOST_EVENTS_A_ROUND = 1 << 18
_BATCH_SIZE = 256
_MOST_SCORED = 1000
_BASELINE_EVENTS = 1 << 14
_TREND_USERS, _TREND_SCORES = 256, 1 << 25
# A new item must get its place within one pass, and the network should hardly change.
_DENSE_RATE, _SPARSE_RATE = 0.25, 2.0


def follow(
    path: Path,
    source: Paths,
    *,
    publish: PathLike | None = None,
    history: Data | None = None,
    items: Data | None = None,
    users: Data | None = None,
    overrides: Sequence[str] = (),
    accept_worse: bool = False,
) -> dict[str, Any]:
    """Learn from events as they come, from where the run last stopped. All ranks call this.

    It returns at `follow.idle_seconds`, and otherwise runs until a stop signal.

    Args:
        path: A tree's run that has been trained.
        source: One or more folders or globs, or `kafka://HOST:PORT/TOPIC`.
        publish: A store, which gets a version after each round.
        history: An earlier log, such as the one that the tree was fitted on. On a first start, the
            users' histories begin with its latest events, which are not learned. By default it is
            the files in `source` that the run has been trained on.
        items: Items and their attributes. It is read again in each round.
        users: Users and their features, likewise.
        overrides: Settings as `KEY=VALUE`.
        accept_worse: Go on even if the training loss says that the model has diverged.

    Returns:
        The metrics of a sample of this call's events, each scored before it was learned, and those
        of the `baselines`; the run's `events`, `bad_events` and `steps`; the last `version`; and
        the size of the tree.

    Raises:
        InputError: If the run has not been trained or has another follower, or training diverges.
        Stopped: A signal stopped the run. What it had not learned is read again next time.
    """
    how = Resume(new_data=True, accept_worse=accept_worse, free_keys=FREE_BETWEEN_ROUNDS)
    with TreeRun.open(path, wait=True) as run:
        config, start = run.read_config(overrides), start_of(run, how)
        if start is None or not run.export.exists():
            raise InputError(f"--follow needs a trained tree: run embedloom tree fit for {path}")
        take_device(config.device)
        follower = _Follower(run, config, overrides, how, start, publish, items, users)
        if STREAM_FILE not in start.texts:
            follower.begin_with(source, history)
        if is_of_a_stream(start):  # A stop may have cut its round short.
            follower.learn(start, Catalogue.load(path), read_users(users, config, start))
        follower.publish()
        numeric = Catalogue.load(path).ids.type == pa.int64()
    with contextlib.ExitStack() as stack:
        feeds: list[EventFeed] = []

        def open_feed() -> None:
            stream = open_stream(
                source, Hints(config.data), config.follow.since, follower.learned.prefix_sizes()
            )
            stack.callback(stream.close)
            feeds.append(EventFeed(stream, config.data, run.set_aside, numeric))
            if follower.recent.position:
                feeds[0].load_state_dict(follower.recent.position, may_differ=True)

        world().run_on_first(open_feed)
        while True:
            events, is_idle = _collect(feeds, config)
            if events is not None:
                follower.take(events, world().run_on_first(lambda: feeds[0].state_dict()))
            if is_idle:
                return follower.summary(world().run_on_first(lambda: feeds[0].bad_events))


def _collect(feeds: list[EventFeed], config: RetrievalConfig) -> tuple[pa.Table | None, bool]:
    """Wait for a round's events, and say whether the stream has been idle for too long.

    Only the first rank has a feed.
    """
    parts: list[pa.Table] = []
    started = latest = time.monotonic()

    def read() -> tuple[bool, bool]:
        nonlocal latest
        room, seen = _MOST_EVENTS_A_ROUND - sum(map(len, parts)), feeds[0].read_events
        if (rows := feeds[0].take(1, room)) is not None:
            parts.append(rows)
        now = time.monotonic()
        latest = now if feeds[0].read_events > seen else latest
        is_due = bool(parts) and now - started >= config.follow.publish_seconds
        is_full = sum(map(len, parts)) >= _MOST_EVENTS_A_ROUND
        return is_due or is_full, now - latest >= (config.follow.idle_seconds or math.inf)

    with StopRequest() as stop:
        while not any(ends := world().run_on_first(read)) and not any_signal(stop):
            pass
    if signal := any_signal(stop):
        raise Stopped(signal)
    return world().run_on_first(lambda: join_tables(parts) if parts else None), ends[1]


@dataclass
class _Follower:
    run: TreeRun
    config: RetrievalConfig
    overrides: Sequence[str]
    how: Resume
    start: InitVar[SavedModel]
    store: PathLike | None
    items: Data | None
    users: Data | None

    def __post_init__(self, start: SavedModel) -> None:
        self.recent, self._stored = RecentEvents.load(start), start.texts.get(STREAM_FILE)
        self.learned = LearnedFiles.so_far(start)
        self._version: int | None = None
        self._totals: dict[str, Counter[str]] = defaultdict(Counter)
        self._scored, self._steps = 0, start.state.step

    def begin_with(self, source: Paths, history: Data | None) -> None:
        """Take the users' histories from a log, or else from the source's learned files."""
        if history is not None:
            self.learned.add(history := open_source(history, self.config.data))
        elif not is_topic(source):
            learned = self.learned.prefix_sizes()
            files = [prefix_of(f, size) for f in present_files(source) if (size := learned(f))]
            history = FileSource(files, Hints(self.config.data)) if files else None
        if history is not None:
            self.recent = RecentEvents.of(read_interactions(history, self.config.data))

    def take(self, events: pa.Table, position: dict[str, Any]) -> None:
        """Run a round on new events. `position` is the stream's after them."""
        with TreeRun.open(self.run.path, wait=True) as run:
            start, stored = start_of(run, self.how), Catalogue.load(run.path)
            assert start is not None
            self.config = run.read_config(self.overrides)  # `tree cluster` may have changed it.
            if start.texts.get(STREAM_FILE) != self._stored:
                raise InputError(f"another command has followed a stream in {run.path} meanwhile")
            self.recent = self.recent.extended(events, position)
            are_text = stored.ids.type in (pa.string(), pa.large_string())
            keys, firsts = np.unique(events["key"].to_numpy(), return_index=True)
            logged = keys, original_ids(events["id"].take(firsts), keys, are_text)
            described = read_items(self.items, self.config, stored)
            sequences = self.recent.active.sequences()
            catalogue = grown(stored, self.config, sequences, logged, described, start, holdout=0)
            features = read_users(self.users, self.config, start)
            rows, scores = world().run_on_first(lambda: self._score(features))
            world().run_on_first(lambda: self.recent.save(run))
            if catalogue is not stored:
                world().run_on_first(run.finish_export)
                world().run_on_first(lambda: run.save_tree(catalogue, self.config))
            self.learn(start, catalogue, features)
            with open_reports(run, self.config.train, self._steps, None) as report:
                counts = {"rows": rows, "events": self.recent.total}
                report({"kind": "eval", "step": self._steps, **scores["model"], **counts})
            for ranking, own in scores.items():
                self._totals[ranking].update({name: value * rows for name, value in own.items()})
            self._scored += rows
            self.publish()

    def learn(self, start: SavedModel, catalogue: Catalogue, users: FeatureTable | None) -> None:
        """Train on what is left of the latest round's events."""
        config, recent, active = self.config, self.recent, self.recent.active
        schema = users.schema if users else NO_COLUMNS
        features = feature_batch(users.rows_for(active.keys), schema) if users else None
        timed = bool(config.model.times)
        events = split(active.sequences(), catalogue.keys, 0, features, timed=timed)[0]
        events = replace(
            events, counts=recent.popularity(catalogue), fingerprint=recent.fingerprint
        )
        is_known = catalogue.index.find(active.events["key"]) >= 0
        places = np.where(is_known, is_known.cumsum() - 1, -1)[active.new]
        targets = places[places >= 0]
        if not len(targets):  # All are on removed items. The next round takes the position along.
            return
        task, earlier = TreeTask(config, catalogue, schema, events), Catalogue.load(self.run.export)
        scorer = task.model.head.scorer

        def prepare() -> None:
            task.prepare(earlier)
            if start.state.train_data != events.fingerprint:  # Not when the round is resumed.
                follow_trends()

        def follow_trends() -> None:
            if config.model.scorer == "window":
                return
            count = min(_TREND_USERS, max(32, _TREND_SCORES // len(catalogue.keys)))
            stops = np.sort(targets[-4 * count :: 4])
            owners = events.bounds.searchsorted(stops, "right") - 1
            latest = events.histories(owners, stops, scorer.history)
            match_trends(task.model, latest, recent.decayed_counts(catalogue))

        files = {CONFIG_FILE: to_toml(config), USERS_FILE: schema.to_json()}
        self._steps = trainer.fit(
            task,
            _one_pass(config),
            LatestEvents(
                events, places, scorer.training_history, scorer.targets_per_history, _BATCH_SIZE
            ),
            None,
            self.run,
            files=files | self.learned.texts() | {STREAM_FILE: recent.to_json()},
            resume=self.how,
            prepare=prepare,
            saving=follow_trends,
        )["steps"]
        self._stored = recent.to_json()
        world().run_on_first(lambda: self.run.export_good_model(catalogue, required=False))
        world().run_on_first(lambda: RecentEvents.prune(self.run))

    def publish(self) -> None:
        """Make the run's export the store's current version."""
        if (store := self.store) is not None:
            result = world().run_on_first(lambda: TreeExport.open(self.run.path).publish(store))
            self._version = result["version"]
            log.info("Version %(version)d has %(changed)d changed vectors", result)

    def _score(self, users: FeatureTable | None) -> tuple[int, dict[str, dict[str, Any]]]:
        """How many of the new events were scored, and how the export and the baselines do on them.

        None of them can find a new item. The baselines count the events just before the round.
        """
        retriever, (user_keys, bounds, events, places) = (
            Retriever(self.run.path),
            self.recent.active,
        )
        places = places[:: math.ceil(len(places) / _MOST_SCORED)]
        owners = bounds.searchsorted(places, "right") - 1
        lengths = np.minimum(places - bounds[owners], self.config.model.history)
        before, offsets = concat_ranges(places - lengths, lengths)
        found = retriever.search(
            pa.LargeListArray.from_arrays(offsets, events["key"][before]),
            users.rows_for(user_keys[owners]) if users else None,
            retriever.query(TOP, None, bool(self.config.eval.exclude_seen), None, None, None),
            events["seconds"][before],
            events["seconds"][places],
        )
        catalogue = retriever.export.catalogue
        metrics = TopKMetrics(len(catalogue.keys))
        metrics.add(found.leaves, targets := catalogue.index.find(events["key"][places]))
        histories = Histories.of(catalogue.index.find(events["key"][before]), offsets, None)
        counted = split(self.recent.before_round(_BASELINE_EVENTS), catalogue.keys, 0)[0]
        batch, seen = NextItemBatch(histories, targets, len(targets)), self.config.eval.exclude_seen
        return len(places), {"model": metrics.compute()} | measure_baselines(counted, [batch], seen)

    def summary(self, bad_events: int) -> dict[str, Any]:
        means = {
            ranking: by_cutoff({name: total / self._scored for name, total in own.items()})
            for ranking, own in self._totals.items()
        }
        return {
            **means.pop("model", dict.fromkeys(METRICS)),
            "baselines": means or None,
            "rows": self._scored,
            "events": self.recent.total,
            "bad_events": bad_events,
            "steps": self._steps,
            "version": self._version,
            **Catalogue.load(self.run.export).describe(),
        }


def _one_pass(config: RetrievalConfig) -> RetrievalConfig:
    """The config under which the trainer takes each event once, at constant rates."""
    constant = {"warmup_steps": 0, "decay_steps": 0}
    sections = {
        "train": config.train.model_copy(update={"steps": None, "epochs": 1}),
        "dense": config.dense.model_copy(update=constant | {"lr": config.dense.lr * _DENSE_RATE}),
        "sparse": config.sparse.model_copy(
            update=constant | {"lr": config.sparse.lr * _SPARSE_RATE}
        ),
    }
    return config.model_copy(update=sections)
