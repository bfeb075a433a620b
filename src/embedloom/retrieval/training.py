"""Makes a tree and trains it in rounds. With several ranks, all of them call these functions."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embedloom.data import Data, open_source
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.defaults import with_defaults
from embedloom.retrieval.export import TreeExport
from embedloom.retrieval.inputs import (
    FeatureTable,
    read_feature_table,
    read_interactions,
)
from embedloom.retrieval.recent import is_of_a_stream
from embedloom.retrieval.rounds import Rounds, next_end
from embedloom.retrieval.run import TreeRun, load_model, trained_items, users_schema
from embedloom.retrieval.sequences import Sequences
from embedloom.retrieval.tdm.building import first_tree
from embedloom.retrieval.tdm.clustering import cluster
from embedloom.retrieval.tdm.joining import with_attributes, with_new_items
from embedloom.retrieval.tdm.torcheasyrec import categories_first
from embedloom.storage import PathLike
from embedloom.training.devices import reproducibly, take_device
from embedloom.training.learned_files import unlearned
from embedloom.training.run_folder import Resume, SavedModel
from embedloom.training.settings import load_config

log = logging.getLogger(__name__)

FREE_BETWEEN_ROUNDS = ("data.*", "tree.*", "loss.*")


def fit(
    data: Data,
    out: str | Path,
    *,
    items: Data | None = None,
    users: Data | None = None,
    tree: Path | None = None,
    config_file: Path | None = None,
    overrides: Sequence[str] = (),
    resume: bool = False,
    resume_from: int | None = None,
    accept_worse: bool = False,
) -> dict[str, Any]:
    """Make a tree, train with reclustering between the rounds, evaluate, and export.

    Args:
        data: A log of user, item and time, or lines of a user and items. Like `items` and `users`,
            it may be paths, a DataFrame or an Arrow table.
        out: The run's folder.
        items: Items and their attributes.
        users: Users and their features.
        tree: A folder of TorchEasyRec's tree files to start from.
        config_file: A TOML config.
        overrides: Settings as `KEY=VALUE`.
        resume: Go on with the run in `out`.
        resume_from: Go on from this kept step.
        accept_worse: Export the result even if it is clearly worse than the round before.

    Returns:
        What `tree fit --json` prints: `hit_rate`, `ndcg` and `coverage` at 10, 50 and 200, the same
        for the `baselines`, and the size of the tree.

    Raises:
        InputError: If the input is bad, `out` is taken or in use, or training goes wrong.
    """
    run, how = TreeRun(Path(out)), Resume(from_step=resume_from, accept_worse=accept_worse)
    with run.claimed():
        start = start_of(run, how) if resume or resume_from is not None else None
        if start:
            world().run_on_first(run.catch_up)
            config, step = run.read_config(overrides, config_file), start.state.step
        else:
            run.check_vacant()
            config, step = _new_config(config_file, overrides), 0
        take_device(config.device)  # before any data is read
        with _threads_for(config):
            data = open_source(data, config.data)  # A file that comes later is not on record.
            events = read_interactions(data, config.data)
            features = read_users(users, config, start)
            if start:
                catalogue = Catalogue.load(run.path)
            else:
                config = with_defaults(config, events)
                described = _first_items(items, config)
                first = first_tree(config, events, described, tree)
                catalogue = grown(first, config, events.events, events.items, None, None)
                if catalogue is not first and described:  # The given tree lacked items.
                    catalogue = with_attributes(catalogue, described)
            texts = unlearned(data, start, skip=False)[1].texts()
            rounds = Rounds(run, config, catalogue, events, features, start, texts)
            if not start:
                _save_first_tree(run, config, catalogue)
            if validated := rounds.validate(how):
                step, how = validated, replace(how, from_step=None)
            ends = [end for end in rounds.ends if end > step]
            if not ends or (start and start.state.rejected and step in rounds.ends):
                ends.insert(0, step)
            for end in ends:
                if step in rounds.ends and step < end:
                    catalogue = _recluster(run, config, how)
                    start = start_of(run, how)
                    rounds = Rounds(run, config, catalogue, events, features, start, texts)
                summary, step, how = rounds.train(end, how), end, replace(how, from_step=None)
            world().run_on_first(lambda: run.export_good_model(catalogue))
            result = rounds.result(summary)
    return result


def init(
    out: Path,
    *,
    data: Data | None = None,
    items: Data | None = None,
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
            catalogue = first_tree(config, events, _first_items(items, config), tree)
        _save_first_tree(run, config, catalogue)
    return catalogue.describe()


def train(
    path: Path,
    data: Data,
    *,
    items: Data | None = None,
    users: Data | None = None,
    publish: PathLike | None = None,
    overrides: Sequence[str] = (),
    resume: bool = False,
    resume_from: int | None = None,
    accept_worse: bool = False,
) -> dict[str, Any]:
    """Train one round on the run's present tree, and export. The rest is as for `fit`.

    New items join the tree first, and `items` gives attributes to new and to known ones.
    `publish` is a store that gets the result as a version.
    With `resume`, it finishes the latest round. It starts another only if that one is over and
    the events, the tree, the attributes or the planned steps have changed since.
    """
    how = Resume(
        new_data=True,
        from_step=resume_from,
        accept_worse=accept_worse,
        free_keys=FREE_BETWEEN_ROUNDS,
    )
    with TreeRun.open(path) as run:
        config, start = run.read_config(overrides), start_of(run, how)
        if start and not start.state.concluded and is_of_a_stream(start):
            raise InputError(f"{path} was stopped within a stream's events: finish with --follow")
        take_device(config.device)
        with _threads_for(config):
            data = open_source(data, config.data)  # A file that comes later is not on record.
            events, stored = read_interactions(data, config.data), Catalogue.load(path)
            config = config if start else with_defaults(config, events)
            described = read_items(items, config, stored)
            catalogue = grown(stored, config, events.events, events.items, described, start)
            features = read_users(users, config, start)
            texts = unlearned(data, start, skip=False)[1].texts()
            rounds = Rounds(run, config, catalogue, events, features, start, texts)
            if catalogue is not stored:
                world().run_on_first(run.finish_export)
            if catalogue is not stored or config.tree != run.read_config().tree:
                world().run_on_first(lambda: run.save_tree(catalogue, config))
            if rounds.validate(how):
                end, how = rounds.ends[0], replace(how, from_step=None)
            elif start and (resume or resume_from is not None):
                end = rounds.end_on_resume(start)
            else:
                end = next_end(rounds.ends, start.state.step if start else 0, resume=False)
            summary = rounds.train(end, how)
            world().run_on_first(lambda: run.export_good_model(catalogue))
            result = rounds.result(summary)
        if publish is not None:
            published = world().run_on_first(lambda: TreeExport.open(path).publish(publish))
            result["version"] = published["version"]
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


def grown(
    catalogue: Catalogue,
    config: RetrievalConfig,
    events: Sequences,
    logged: tuple[np.ndarray, pa.Array],
    described: FeatureTable | None,
    start: SavedModel | None,
    holdout: int | None = None,
) -> Catalogue:
    """Return the tree with a log's new items and the newer attributes, or itself if there are none.

    The arguments are those of `with_new_items`, and the checkpoint that training goes on from.
    `holdout` is the config's by default.
    """
    longer, left_out = catalogue, int((catalogue.index.find(logged[0]) < 0).sum())
    if config.tree.new_items and (left_out or described):
        # An item that has a row and no leaf was removed, even if a tree of 0.1 does not list it.
        # But a warm start brings the rows of another run's items.
        trained = trained_items(start) if start and not config.train.warm_start else catalogue.keys
        removed = np.append(catalogue.removed_keys, trained)
        holdout = config.data.holdout if holdout is None else holdout
        longer = with_new_items(catalogue, events, logged, described, holdout, removed)
        left_out = int((longer.index.find(logged[0]) < 0).sum())
    if new := len(longer.keys) - len(catalogue.keys):
        log.info("%s new items join the tree", f"{new:,}")
    if left_out:
        why = "they were removed" if config.tree.new_items else "tree.new_items is off"
        log.warning("The events on %s items are left out, since %s", f"{left_out:,}", why)
    return with_attributes(longer, described) if described else longer


def _new_config(file: Path | None, overrides: Sequence[str]) -> RetrievalConfig:
    return load_config(RetrievalConfig, [file] if file else [], overrides)


def start_of(run: TreeRun, how: Resume) -> SavedModel | None:
    """Return the checkpoint that training goes on from, if the run has one."""
    path = run.resume_point(how)
    return SavedModel(run, path) if path else None


def _first_items(data: Data | None, config: RetrievalConfig) -> FeatureTable | None:
    return None if data is None else categories_first(read_feature_table(data, "item", config.data))


def read_items(data: Data | None, config: RetrievalConfig, tree: Catalogue) -> FeatureTable | None:
    """Read newer items, with the attributes that the tree was made with."""
    if data is None:
        return None
    if not tree.schema.columns:
        log.warning("Only the ids of --items are read: the tree was made without attributes")
    return read_feature_table(data, "item", config.data, tree.schema)


def read_users(
    path: Data | None, config: RetrievalConfig, start: SavedModel | None
) -> FeatureTable | None:
    """Read the users' features, which must be those that `start` was trained with."""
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
        if (start := start_of(run, how)) is None:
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
