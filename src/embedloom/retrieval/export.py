"""A tree's export: the tree, a vector for each node, and the scorer. It needs nothing else."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from embedloom.checkpoint.export import Checkpoint, Export, Weights, is_export, write_export
from embedloom.data import Schema
from embedloom.errors import InputError
from embedloom.retrieval.catalogue import TREE_FILE, Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.folder import (
    EXPORT_FOLDER,
    USERS_FILE,
    check_is_tree,
    read_users_schema,
    trained_model,
)
from embedloom.retrieval.model import ScoringModel
from embedloom.storage import atomic_folder, recover_folder
from embedloom.training.run_folder import RunFolder
from embedloom.training.settings import load_config, to_toml

KIND = "tree"
_CONFIG, _VECTORS, _REMOVED = "config.toml", "vectors.npy", "removed.npy"
_KEPT_SECTIONS = {"seed", "tables", "model", "data", "tree"}


@dataclass(frozen=True)
class TreeExport:
    config: RetrievalConfig
    catalogue: Catalogue
    users: Schema
    vectors: np.ndarray
    """A row for each node, then one for each removed item."""
    removed: np.ndarray
    """The keys of items that are no longer results, but still count in a history."""
    weights: Weights
    """Of a `ScoringModel`."""

    @classmethod
    def open(cls, path: Path) -> "TreeExport":
        """Of a run, or the export itself. The vectors are read in place."""
        root = export_folder(path)
        weights = Export(root)
        config, catalogue = load_config(RetrievalConfig, [root / _CONFIG]), Catalogue.load(root)
        try:
            vectors, removed = np.load(root / _VECTORS, mmap_mode="c"), np.load(root / _REMOVED)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{root}: the vectors cannot be read ({error})") from None
        return cls(config, catalogue, read_users_schema(root), vectors, removed, weights)

    @property
    def item_keys(self) -> np.ndarray:
        """The keys of the vectors after the inner nodes': the leaves, then the removed items."""
        return np.append(self.catalogue.keys, self.removed)

    def load_model(self, device: torch.device | str = "cpu") -> ScoringModel:
        head = ScoringModel(self.config, self.catalogue.schema, self.users).to(device)
        shape = self.catalogue.tree.num_nodes + len(self.removed), head.scorer.width
        if self.vectors.shape != shape or self.vectors.dtype != np.float32:
            raise InputError(f"{self.weights.root / _VECTORS} does not fit the tree")
        self.weights.load_into(head)
        return head.eval().requires_grad_(False)

    def write(self, out: Path) -> None:
        """Any export at `out` is replaced only once the new one is whole."""
        if not np.isfinite([self.vectors.min(), self.vectors.max()]).all():
            raise InputError("the nodes' vectors are not finite: training has diverged")
        files = {
            _CONFIG: to_toml(RetrievalConfig(**self.config.model_dump(include=_KEPT_SECTIONS))),
            USERS_FILE: self.users.to_json(),
            TREE_FILE: [self.catalogue.to_bytes()],
            _VECTORS: _as_npy(self.vectors),
            _REMOVED: _as_npy(self.removed),
        }
        with atomic_folder(out, replace=True, wait=True) as new:
            write_export(new, self.weights, kind=KIND, dtype="fp32", texts=files)


def export_folder(path: Path) -> Path:
    recover_folder(path)
    check_is_tree(path)
    if is_export(path):
        return path
    recover_folder(path / EXPORT_FOLDER)
    if not (path / EXPORT_FOLDER).exists():
        raise InputError(
            f"{path} has no export, since its training has not finished: run embedloom tree train, "
            "or tree fit with --resume"
        )
    return path / EXPORT_FOLDER


def export_run(folder: RunFolder, config: RetrievalConfig) -> None:
    model = trained_model(folder, config)
    TreeExport(
        config,
        model.catalogue,
        read_users_schema(folder.path),
        model.all_vectors().numpy(),
        np.empty(0, np.int64),
        _HeadWeights(Checkpoint(folder.path)),
    ).write(folder.path / EXPORT_FOLDER)


class _HeadWeights:
    """The part of a `TreeModel`'s weights that is its `ScoringModel`'s."""

    def __init__(self, whole: Weights) -> None:
        self.root, self.id, self._whole = whole.root, whole.id, whole
        self.sources: Any = {k: v for k, v in whole.sources.items() if k.startswith("user.")}

    def dense(self) -> dict[str, Any]:
        weights = self._whole.dense().items()
        return {k.removeprefix("head."): v for k, v in weights if k.startswith("head.")}

    def load_into(self, model: nn.Module) -> None:
        raise TypeError("these weights are only for writing an export")


def _as_npy(array: np.ndarray) -> list[Any]:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return [header.getvalue(), array.reshape(-1).view(np.uint8).data]
