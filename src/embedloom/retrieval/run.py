"""A tree's run: its tree, its checkpoints and its export, and how they stay in step.

Each change has one commit, and the other files follow it. The export says which items there are,
so replacing it commits an edit. The run's tree carries the settings that it was made under, so
replacing it commits `init` and `cluster`. What a kill leaves behind its commit is brought up to
date by the next command that takes the lock.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from embedloom import storage
from embedloom.checkpoint.export import Checkpoint, Export, is_export
from embedloom.data import Schema
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.retrieval.catalogue import TREE_FILE, Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.export import (
    EXPORT_FOLDER,
    USERS_FILE,
    TreeExport,
    check_is_tree,
    scoring_weights,
)
from embedloom.retrieval.model import TreeModel
from embedloom.training.run_folder import CONFIG_FILE, RunFolder, SavedModel, open_model
from embedloom.training.settings import Toml, config_values, load_config, to_toml


class TreeRun(RunFolder):
    """A run folder that also has a tree and an export. Methods that write are for one rank."""

    def __init__(self, path: Path) -> None:
        storage.refuse_url(path, "a tree's run")
        super().__init__(path)
        self.export = path / EXPORT_FOLDER

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, *, wait: bool = False) -> Iterator[Self]:
        """Lock an existing run, and finish what a kill left undone. All ranks call it.

        Raises:
            InputError: If `path` is not a tree's run, or is in use and `wait` is false.
        """
        check_is_tree(path)
        if is_export(path):
            raise InputError(f"{path} is an export, which cannot be trained: give the run's folder")
        run = cls(path)
        with run.claimed(wait=wait):
            world().run_on_first(run.catch_up)
            yield run

    def check_vacant(self) -> None:
        """Refuse unless a new run would lose nothing here."""
        super().check_vacant()
        storage.recover_folder(self.export)
        if self.export.exists():
            raise InputError(f"{self.export} would be replaced: move it, or choose another --out")

    def read_config(
        self, overrides: Sequence[str] = (), file: Path | None = None
    ) -> RetrievalConfig:
        """The latest command's config, then `file`, then the overrides."""
        layers: list[Path | Toml] = [self.config_layer(), *filter(None, [file])]
        return load_config(RetrievalConfig, layers, overrides)

    def save_tree(self, catalogue: Catalogue, config: RetrievalConfig) -> None:
        """Commit a tree together with its settings."""
        catalogue = replace(catalogue, run_config=config_values(config))
        catalogue.save(self.path)
        self._follow_tree(catalogue)

    def catch_up(self) -> None:
        """Give the run's tree the export's items, and the run's config the tree's settings."""
        for path in self.export, self.path / TREE_FILE:
            storage.recover_folder(path)
            storage.remove_leftovers(path)
        stored = Catalogue.load(self.path)
        self._follow_tree(stored)
        if (edited := _with_edits(stored, self.export)) is not stored:
            edited.save(self.path)

    def _follow_tree(self, catalogue: Catalogue) -> None:
        if catalogue.run_config is None:
            return
        config = RetrievalConfig(**catalogue.run_config)
        if self.newest_checkpoint():
            latest = self.read_config()
            if latest.tree == config.tree:
                return
            config = latest.model_copy(update={"tree": config.tree})
        self.write_texts({CONFIG_FILE: to_toml(config)})

    def finish_export(self) -> None:
        """Before the tree changes, export a finished round that a kill kept from its export."""
        if self.export.exists() and self.index().good:
            self.export_good_model(Catalogue.load(self.path), required=False)

    def has_exported(self, saved: SavedModel) -> bool:
        """Whether the export is there, whole, and was made from that checkpoint."""
        weights = Checkpoint(saved.checkpoint)
        try:
            return Export(self.export).id == weights.id
        except InputError:
            return False

    def export_good_model(self, catalogue: Catalogue, *, required: bool = True) -> None:
        """Replace the export by the run's good model, unless it was made from that one.

        Raises:
            InputError: If `required`, and that model was trained on another tree.
        """
        saved = open_model(self.path)
        if self.has_exported(saved):
            return
        if trained_tree(saved) == catalogue.digest:
            model = load_model(saved, catalogue)
            export = TreeExport(
                load_config(RetrievalConfig, [saved.config_layer()]),
                catalogue,
                users_schema(saved),
                *model.served_vectors(),
                scoring_weights(Checkpoint(saved.checkpoint)),
            )
            with storage.atomic_folder(self.export, replace=True, wait=True) as staged:
                export.write(staged)
        elif required:
            raise InputError(
                f"the tree of {self.path} has changed since step {saved.state.step} was trained, "
                "so that step cannot be exported: run embedloom tree train without --resume"
            )


def run_of(path: Path) -> Path | None:
    """The run at `path`, or the one whose export it is. None for an export that stands alone."""
    check_is_tree(path)
    if not is_export(path):
        return path
    parent = path.resolve().parent
    is_inside = path.resolve().name == EXPORT_FOLDER and (parent / TREE_FILE).exists()
    return parent if is_inside and not is_export(parent) else None


def read_catalogue(path: Path) -> Catalogue:
    """The present tree of a run or an export, without a lock."""
    check_is_tree(path)
    return _with_edits(Catalogue.load(path), path / EXPORT_FOLDER)


def load_model(saved: SavedModel, catalogue: Catalogue) -> TreeModel:
    """Load a checkpoint whole into this process, for reading only."""
    config = load_config(RetrievalConfig, [saved.config_layer()])
    model = TreeModel(config, catalogue, users_schema(saved))
    Checkpoint(saved.checkpoint).load_into(model)
    return model.eval().requires_grad_(False)


def trained_items(saved: SavedModel) -> np.ndarray:
    """The keys of all items that a checkpoint has rows for."""
    return np.concatenate(
        [keys for keys, _ in Checkpoint(saved.checkpoint).sources["item"].batches()]
    )


def trained_tree(saved: SavedModel) -> str:
    """The digest of the tree that a checkpoint was trained on."""
    return Checkpoint(saved.checkpoint).dense()["_extra_state"]


def users_schema(saved: SavedModel) -> Schema:
    """The user features that a checkpoint was trained with."""
    text = saved.read_text(USERS_FILE)
    try:
        return Schema.from_json(text)
    except InputError as error:
        raise InputError(f"{saved.folder.path / USERS_FILE}: {error}") from None


def _with_edits(catalogue: Catalogue, export: Path) -> Catalogue:
    return catalogue.with_edits_of(Catalogue.load(export)) if export.exists() else catalogue
