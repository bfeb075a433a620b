"""The commands that make and train a tree. If there are several ranks, all of them call these."""

import contextlib
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embedloom import checkpoint
from embedloom.data import Paths, Schema
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.retrieval import interactions
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.export import export_run
from embedloom.retrieval.folder import USERS_FILE, open_run, read_users_schema, trained_model
from embedloom.retrieval.inputs import (
    NO_COLUMNS,
    FeatureTable,
    Interactions,
    read_feature_table,
    read_interactions,
)
from embedloom.retrieval.model import encoded
from embedloom.retrieval.task import CUTOFFS, TreeTask
from embedloom.retrieval.tdm.building import first_tree
from embedloom.retrieval.tdm.clustering import cluster
from embedloom.training import run
from embedloom.training.config import OptimizerConfig
from embedloom.training.devices import reproducibly, take_device
from embedloom.training.run_folder import RunFolder
from embedloom.training.settings import load_config, to_toml

log = logging.getLogger(__name__)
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
) -> dict[str, Any]:
    """Make a tree, train with reclustering between the rounds, evaluate, and export."""
    folder = RunFolder(Path(out))
    if not resume:
        folder.check_vacant()
    step = _step_of(folder) if resume and folder.can_resume() else 0
    files = [path for path in (folder.config if step else None, config_file) if path]
    config = load_config(RetrievalConfig, files, overrides)
    take_device(config.device)  # before any data is read
    with _threads_for(config):
        events = read_interactions(data, config.data)
        described = _read_users(folder, users, config)
        catalogue = Catalogue.load(folder.path) if step else first_tree(config, events, items, tree)
        training = _Training(folder, config, catalogue, events, described)
        if not step:
            _start(folder, config, catalogue)
        for end in [end for end in training.ends if end > step] or [step]:
            if step in training.ends and step < end:
                _recluster(folder, config)
                training = _Training(folder, config, Catalogue.load(folder.path), events, described)
            result, step = training.run(end), end
        _export(folder, config)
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
    folder = RunFolder(out)
    folder.check_vacant()
    config = load_config(RetrievalConfig, [config_file] if config_file else [], overrides)
    with _threads_for(config):
        events = None if data is None else read_interactions(data, config.data)
        catalogue = first_tree(config, events, items, tree)
    _start(folder, config, catalogue)
    return catalogue.describe()


def train(
    path: Path,
    data: Paths,
    *,
    users: Paths | None = None,
    overrides: Sequence[str] = (),
    resume: bool = False,
) -> dict[str, Any]:
    """One round on the run's present tree, and an export."""
    folder, config = open_run(path, overrides)
    take_device(config.device)
    with _threads_for(config):
        events, catalogue = read_interactions(data, config.data), Catalogue.load(folder.path)
        training = _Training(folder, config, catalogue, events, _read_users(folder, users, config))
        end = next_end(training.ends, _step_of(folder), resume=resume)
        # The loop refuses changes to keys that it does not know. These are in no checkpoint.
        free = {name: getattr(config, name) for name in ("data", "tree", "loss")}
        _save_config(folder, open_run(path)[1].model_copy(update=free))
        result = training.run(end, new_data=True)
        _export(folder, config)
    return result


def recluster(path: Path, *, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """A new tree from the learned item vectors. The export changes with the next training."""
    if others := [text for text in overrides if not text.strip().startswith("tree.")]:
        raise InputError(f"cluster takes only the keys of [tree], not {others[0]}")
    folder, config = open_run(path, overrides)
    with _threads_for(config):
        _recluster(folder, config)
    _save_config(folder, config)
    return describe(Catalogue.load(folder.path))


def describe(catalogue: Catalogue) -> dict[str, int]:
    tree = catalogue.tree
    return {"items": tree.num_leaves, "children": tree.children, "levels": tree.depth + 1}


class _Training:
    """A log on one tree."""

    def __init__(
        self,
        folder: RunFolder,
        config: RetrievalConfig,
        catalogue: Catalogue,
        events: Interactions,
        users: FeatureTable | None,
    ) -> None:
        self._folder, self._config, self._catalogue = folder, config, catalogue
        self._schema = users.schema if users else NO_COLUMNS
        features = encoded(users.rows_for(events.user_keys), self._schema) if users else None
        leaves = catalogue.index.find(events.keys)
        if unknown := int((leaves < 0).sum()):
            log.warning("%s events are left out: their items are not in the tree", f"{unknown:,}")
        self._events, self._tested, self._targets = interactions.split(
            leaves, events.bounds, features, config.data.holdout
        )
        if not len(self._events.leaves):
            raise InputError(
                f"no event is left to train on once each user's last {config.data.holdout} is held "
                "out. To train on everything, add --no-holdout"
            )
        self.ends = round_ends(config, len(self._events.leaves))

    def run(self, end: int, *, new_data: bool = False) -> dict[str, Any]:
        config, folder = self._config, self._folder
        task = TreeTask(config, self._catalogue, self._schema, self._events)
        scorer, identity = (
            task.model.head.scorer,
            interactions.fingerprint_of(self._catalogue.keys, self._events),
        )
        held_out = interactions.HeldOutSet(self._tested, self._targets, identity)
        summary = run.fit(
            task,
            for_round(config, self.ends, end),
            interactions.TrainingSet(
                self._events, identity, scorer.history, scorer.targets_per_history
            ),
            held_out if held_out.estimate_rows() else None,
            folder,
            files={folder.config.name: to_toml(config), USERS_FILE: self._schema.to_json()},
            new_data=new_data,
            prepare=task.prepare,
        )
        rates = {str(cutoff): summary.get(f"hit_rate_{cutoff}") for cutoff in CUTOFFS}
        return {
            "hit_rate": rates if held_out.estimate_rows() else None,
            "rows": summary.get("rows", 0),
            **describe(self._catalogue),
            **{name: summary[name] for name in ("steps", "rows_per_second")},
        }


def _read_users(
    folder: RunFolder, path: Paths | None, config: RetrievalConfig
) -> FeatureTable | None:
    schema: Schema | None = read_users_schema(folder.path) if _step_of(folder) else None
    if path is None and schema and schema.columns:
        raise InputError(f"{folder.path} was trained with user features: add --users")
    if path is not None and schema and not schema.columns:
        log.warning("--users is left out: %s was trained without user features", folder.path)
    return None if path is None else read_feature_table(path, "user", config.data, schema)


def _start(folder: RunFolder, config: RetrievalConfig, catalogue: Catalogue) -> None:
    world().barrier()  # Every rank has seen the folder vacant.
    if world().rank == 0:
        with folder.claimed():
            catalogue.save(folder.path)
            folder.write(folder.config, to_toml(config))
    world().barrier()
    log.info("A tree of %(items)s items on %(levels)s levels", describe(catalogue))


def _save_config(folder: RunFolder, config: RetrievalConfig) -> None:
    if world().rank == 0:
        with folder.claimed():
            folder.write(folder.config, to_toml(config))
    world().barrier()


def _recluster(folder: RunFolder, config: RetrievalConfig) -> None:
    world().barrier()
    if world().rank == 0:
        with folder.claimed():
            model = trained_model(folder, config)
            model.fill_new_items()
            # In order of key, so that the new tree owes nothing to the old one.
            by_key = np.argsort(model.catalogue.keys)
            vectors = model.all_vectors(only_leaves=True).numpy()[by_key]
            tree, order = cluster(vectors, config.tree.children, config.seed)
            model.catalogue.arranged(tree, by_key[order]).save(folder.path)
    world().barrier()
    log.info("Reclustered from the learned item vectors")


def _export(folder: RunFolder, config: RetrievalConfig) -> None:
    if world().rank == 0:
        with folder.claimed():
            export_run(folder, config)
    world().barrier()


def _step_of(folder: RunFolder) -> int:
    return max(checkpoint.History(folder.checkpoints).steps(), default=0)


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
    """Beyond the planned rounds, each is as long as the first."""
    if step < ends[-1] and (resume or step in (0, *ends)):
        return next(end for end in ends if end > step)
    return step + ends[0] - ((step - ends[-1]) % ends[0] if resume else 0)


def for_round(config: RetrievalConfig, ends: list[int], end: int) -> RetrievalConfig:
    """The config under which the loop stops at step `end`."""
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
        "train": config.train.model_copy(update={"steps": end, "epochs": None}),
        "eval": config.eval.model_copy(update={"every": config.eval.every or end}),
        "dense": scheduled(config.dense),
        "sparse": scheduled(config.sparse),
    }
    return config.model_copy(update=sections)
