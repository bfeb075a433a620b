"""Makes a tree and trains it in rounds. With several ranks, all of them call these functions."""

import contextlib
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embedloom.data import Paths
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.export import USERS_FILE
from embedloom.retrieval.inputs import (
    NO_COLUMNS,
    FeatureTable,
    Interactions,
    read_feature_table,
    read_interactions,
)
from embedloom.retrieval.interactions import HeldOutSet, TrainingSet, fingerprint_of, split
from embedloom.retrieval.model import feature_batch
from embedloom.retrieval.run import TreeRun, load_model, trained_tree, users_schema
from embedloom.retrieval.task import CUTOFFS, TreeTask
from embedloom.retrieval.tdm.building import first_tree
from embedloom.retrieval.tdm.clustering import cluster
from embedloom.training import trainer
from embedloom.training.config import OptimizerConfig
from embedloom.training.devices import reproducibly, take_device
from embedloom.training.run_folder import CONFIG_FILE, Resume, SavedModel
from embedloom.training.settings import load_config, to_toml

log = logging.getLogger(__name__)

_ROUND_FILE = "round.json"
"""Where the latest round ends, so that `--resume` can tell whether it is over."""
_FREE_BETWEEN_ROUNDS = ("data.*", "tree.*", "loss.*")
_EPOCHS = {"recurrent": 6, "window": 1}
_FEWEST_STEPS = 300
_WARMUP_SHARE, _PLATEAU_END = 0.03, 0.3


def fit(
    data: Paths,
    out: str | Path,
    *,
    items: Paths | None = None,
    users: Paths | None = None,
    tree: Path | None = None,
    config_file: Path | None = None,
    overrides: Sequence[str] = (),
    resume: bool = False,
    resume_from: int | None = None,
    accept_worse: bool = False,
) -> dict[str, Any]:
    """Make a tree, train with reclustering between the rounds, evaluate, and export.

    Args:
        data: A log of user, item and time, or lines of a user and items.
        out: The run's folder.
        items: A file of items and their attributes.
        users: A file of users and their features.
        tree: A folder of TorchEasyRec's tree files to start from.
        config_file: A TOML config.
        overrides: Settings as `KEY=VALUE`.
        resume: Go on with the run in `out`.
        resume_from: Go on from this kept step.
        accept_worse: Export the result even if it is clearly worse than the round before.

    Returns:
        What `tree fit --json` prints: `hit_rate` at 10, 50 and 200, and the size of the tree.

    Raises:
        InputError: If the input is bad, `out` is taken or in use, or training goes wrong.
    """
    run, how = TreeRun(Path(out)), Resume(from_step=resume_from, accept_worse=accept_worse)
    with run.claimed():
        start = _start_of(run, how) if resume or resume_from is not None else None
        if start:
            world().run_on_first(run.catch_up)
            config, step = run.read_config(overrides, config_file), start.state.step
        else:
            run.check_vacant()
            config, step = _new_config(config_file, overrides), 0
        take_device(config.device)  # before any data is read
        with _threads_for(config):
            events = read_interactions(data, config.data)
            features = _read_users(users, config, start)
            catalogue = (
                Catalogue.load(run.path) if start else first_tree(config, events, items, tree)
            )
            rounds = _Rounds(run, config, catalogue, events, features)
            if not start:
                _save_first_tree(run, config, catalogue)
            ends = [end for end in rounds.ends if end > step]
            if not ends or (start and start.state.rejected and step in rounds.ends):
                ends.insert(0, step)
            for end in ends:
                if step in rounds.ends and step < end:
                    catalogue = _recluster(run, config, how)
                    rounds = _Rounds(run, config, catalogue, events, features)
                result, step, how = rounds.train(end, how), end, replace(how, from_step=None)
            world().run_on_first(lambda: run.export_good_model(catalogue))
    return result


def init(
    out: Path,
    *,
    data: Paths | None = None,
    items: Paths | None = None,
    tree: Path | None = None,
    config_file: Path | None = None,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    """Start a run with its first tree, and return the tree's size. The arguments are `fit`'s."""
    run = TreeRun(out)
    with run.claimed():
        run.check_vacant()
        config = _new_config(config_file, overrides)
        with _threads_for(config):
            events = None if data is None else read_interactions(data, config.data)
            catalogue = first_tree(config, events, items, tree)
        _save_first_tree(run, config, catalogue)
    return catalogue.describe()


def train(
    path: Path,
    data: Paths,
    *,
    users: Paths | None = None,
    overrides: Sequence[str] = (),
    resume: bool = False,
    resume_from: int | None = None,
    accept_worse: bool = False,
) -> dict[str, Any]:
    """Train one round on the run's present tree, and export. The rest is as for `fit`.

    With `resume`, it finishes the latest round. It starts another only if that one is over and
    the events, the tree or the planned steps have changed since.
    """
    how = Resume(
        new_data=True,
        from_step=resume_from,
        accept_worse=accept_worse,
        free_keys=_FREE_BETWEEN_ROUNDS,
    )
    with TreeRun.open(path) as run:
        config, start = run.read_config(overrides), _start_of(run, how)
        take_device(config.device)
        with _threads_for(config):
            events, catalogue = read_interactions(data, config.data), Catalogue.load(path)
            rounds = _Rounds(run, config, catalogue, events, _read_users(users, config, start))
            if start and (resume or resume_from is not None):
                end = rounds.end_on_resume(start)
            else:
                end = next_end(rounds.ends, start.state.step if start else 0, resume=False)
            if config.tree != run.read_config().tree:
                world().run_on_first(lambda: run.save_tree(catalogue, config))
            result = rounds.train(end, how)
            world().run_on_first(lambda: run.export_good_model(catalogue))
    return result


def recluster(path: Path, *, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Make a new tree from the learned item vectors. The export changes with the next training.

    Returns:
        The size of the tree.

    Raises:
        InputError: If the run has not been trained, or an override is not a key of `[tree]`.
    """
    if others := [text for text in overrides if not text.strip().startswith("tree.")]:
        raise InputError(f"cluster takes only the keys of [tree], not {others[0]}")
    with TreeRun.open(path, wait=True) as run:
        config = run.read_config(overrides)
        with _threads_for(config):
            run.finish_export()
            return _recluster(run, config, Resume()).describe()


class _Rounds:
    """The rounds of training on one log and one tree."""

    def __init__(
        self,
        run: TreeRun,
        config: RetrievalConfig,
        catalogue: Catalogue,
        events: Interactions,
        users: FeatureTable | None,
    ) -> None:
        self._run, self._config, self._catalogue = run, config, catalogue
        self._schema = users.schema if users else NO_COLUMNS
        features = feature_batch(users.rows_for(events.user_keys), self._schema) if users else None
        leaves = catalogue.index.find(events.keys)
        if unknown := int((leaves < 0).sum()):
            log.warning("%s events are left out: their items are not in the tree", f"{unknown:,}")
        self._events, self._tested, self._targets = split(
            leaves, events.bounds, features, config.data.holdout
        )
        if not len(self._events.leaves):
            raise InputError(
                f"no event is left to train on once each user's last {config.data.holdout} is held "
                "out. To train on everything, add --no-holdout"
            )
        self._fingerprint = fingerprint_of(catalogue.keys, self._events)
        self.ends = round_ends(config, len(self._events.leaves))

    def end_on_resume(self, start: SavedModel) -> int:
        """The step to train to, which is `start`'s own if only the export can be left to do."""
        step, ends = start.state.step, self.ends
        # Embedloom 0.1 kept no record, and its rounds ended on the planned steps.
        unrecorded = {"planned": ends, "end": next_end(ends, step - 1, resume=True)}
        text = self._run.index().texts.get(_ROUND_FILE)
        latest: dict[str, Any] = json.loads(text) if text else unrecorded
        if latest["planned"] == ends and latest["end"] > step:
            return latest["end"]
        same_events = start.state.train_data == self._fingerprint
        if latest == {"planned": ends, "end": step} and same_events and self._has_trained(start):
            log.info("The round that ends at step %d has no steps left", step)
            return step
        return next_end(ends, step, resume=True)

    def _has_trained(self, start: SavedModel) -> bool:
        """Whether the checkpoint is of this tree, but for edits that its export has."""
        export = self._run.export
        if export.exists() and Catalogue.load(export).digest == self._catalogue.digest:
            return True
        return trained_tree(start) == self._catalogue.digest

    def train(self, end: int, how: Resume) -> dict[str, Any]:
        """Train up to step `end`, and return what the command reports."""
        config = self._config
        task = TreeTask(config, self._catalogue, self._schema, self._events)
        scorer = task.model.head.scorer
        held_out = HeldOutSet(self._tested, self._targets, self._fingerprint)
        summary = trainer.fit(
            task,
            _round_config(config, self.ends, end),
            TrainingSet(
                self._events, self._fingerprint, scorer.history, scorer.targets_per_history
            ),
            held_out if len(self._targets) else None,
            self._run,
            files={
                CONFIG_FILE: to_toml(config),
                USERS_FILE: self._schema.to_json(),
                _ROUND_FILE: json.dumps({"planned": self.ends, "end": end}),
            },
            resume=how,
            prepare=task.prepare,
        )
        rates = {str(cutoff): summary.get(f"hit_rate_{cutoff}") for cutoff in CUTOFFS}
        return {
            "hit_rate": rates if len(self._targets) else None,
            "rows": summary.get("rows", 0),
            **self._catalogue.describe(),
            **{name: summary[name] for name in ("steps", "rows_per_second")},
        }


def _new_config(file: Path | None, overrides: Sequence[str]) -> RetrievalConfig:
    return load_config(RetrievalConfig, [file] if file else [], overrides)


def _start_of(run: TreeRun, how: Resume) -> SavedModel | None:
    path = run.resume_point(how)
    return SavedModel(run, path) if path else None


def _read_users(
    path: Paths | None, config: RetrievalConfig, start: SavedModel | None
) -> FeatureTable | None:
    schema = users_schema(start) if start else None
    if start and schema:
        if path is None and schema.columns:
            raise InputError(f"{start.folder.path} was trained with user features: add --users")
        if path is not None and not schema.columns:
            log.warning("--users is left out: the run was trained without user features")
    return None if path is None else read_feature_table(path, "user", config.data, schema)


def _save_first_tree(run: TreeRun, config: RetrievalConfig, catalogue: Catalogue) -> None:
    world().barrier()  # Every rank has seen the folder vacant.
    world().run_on_first(lambda: run.save_tree(catalogue, config))
    log.info("A tree of %(items)s items on %(levels)s levels", catalogue.describe())


def _recluster(run: TreeRun, config: RetrievalConfig, how: Resume) -> Catalogue:
    def save_new_tree() -> None:
        if (start := _start_of(run, how)) is None:
            raise InputError(f"{run.path} has not been trained: run embedloom tree train")
        model = load_model(start, Catalogue.load(run.path))
        model.fill_new_items()
        # In order of key, so that the new tree does not depend on the old one.
        by_key = np.argsort(model.catalogue.keys)
        vectors = model.all_vectors(only_leaves=True).numpy()[by_key]
        tree, order = cluster(vectors, config.tree.children, config.seed)
        run.save_tree(model.catalogue.arranged(tree, by_key[order]), config)

    world().run_on_first(save_new_tree)
    log.info("Reclustered from the learned item vectors")
    return Catalogue.load(run.path)


def _threads_for(config: RetrievalConfig) -> contextlib.AbstractContextManager[None]:
    """The first tree and the first rows, too, must not depend on the threads that a rank has."""
    return reproducibly(torch.device("cpu")) if config.deterministic else contextlib.nullcontext()


def round_ends(config: RetrievalConfig, events: int) -> list[int]:
    """The last step of each round."""
    train, rounds = config.train, config.tree.rounds
    per_epoch = math.ceil(events / train.batch_size)
    limits = [limit for limit in (train.steps, (train.epochs or 0) * per_epoch) if limit]
    total = min(limits, default=max(_FEWEST_STEPS, _EPOCHS[config.model.scorer] * per_epoch))
    return sorted({-(-total * (done + 1) // rounds) for done in range(rounds)})


def next_end(ends: list[int], step: int, *, resume: bool) -> int:
    """The last step of the round that follows `step`. Unplanned rounds are as long as the first."""
    if step < ends[-1] and (resume or step in (0, *ends)):
        return next(end for end in ends if end > step)
    return step + ends[0] - ((step - ends[-1]) % ends[0] if resume else 0)


def _round_config(config: RetrievalConfig, ends: list[int], end: int) -> RetrievalConfig:
    """The config under which the trainer stops at step `end`, with the schedule of all rounds."""
    total = ends[-1]

    def scheduled(optimizer: OptimizerConfig) -> OptimizerConfig:
        if optimizer.decay_steps:
            return optimizer
        warmup = optimizer.warmup_steps or int(_WARMUP_SHARE * total)
        start = max(warmup, int(_PLATEAU_END * total) if end <= total else end - ends[0])
        steps = max(1, max(total, end) - start)
        schedule = {"warmup_steps": warmup, "decay_start": start, "decay_steps": steps}
        return optimizer.model_copy(update=schedule)

    sections = {
        "train": config.train.model_copy(update={"steps": end, "epochs": None, "keep_best": False}),
        "eval": config.eval.model_copy(update={"every": config.eval.every or end}),
        "dense": scheduled(config.dense),
        "sparse": scheduled(config.sparse),
    }
    return config.model_copy(update=sections)
