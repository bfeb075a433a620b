"""A tree's export: the tree, a vector for each node, and the scorer. It needs nothing else."""

import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embedloom.checkpoint.export import (
    Export,
    Store,
    TableSource,
    Weights,
    is_export,
    is_store,
    write_export,
)
from embedloom.checkpoint.export.folder import Texts
from embedloom.checkpoint.export.layout import EncodedRows
from embedloom.checkpoint.export.publishing import Contents, publish_weights
from embedloom.data import Schema
from embedloom.errors import Diverged, InputError
from embedloom.retrieval.catalogue import TREE_FILE, Catalogue, KeyIndex
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.model import ScoringModel
from embedloom.storage import PathLike, explained, is_url, recover_folder, refuse_url
from embedloom.training.settings import load_config, to_toml

KIND = "tree"
EXPORT_FOLDER, USERS_FILE = "export", "users.json"
_CONFIG, _VECTORS, _REMOVED = "config.toml", "vectors.npy", "removed.npy"
_TABLES = _, _ITEMS, _ = "node", "item", "removed"
"""In a store the vectors are these tables, so that a version holds only those that changed."""
_ROWS_AT_ONCE = 16_384
_KEPT_SECTIONS = {"seed", "tables", "model", "data", "tree"}
_TORCHEASYREC_FILES = ("scripted_model.pt", "pipeline.config", "model.ckpt-*")


@dataclass(frozen=True)
class TreeExport:
    """The contents of a tree's export."""

    config: RetrievalConfig
    catalogue: Catalogue
    users: Schema
    vectors: np.ndarray
    """A row for each node, then one for each removed item."""
    removed: np.ndarray
    """The keys of items that are no longer results, but still count in a history."""
    weights: Weights
    """The scorer's and the user features' weights."""

    @classmethod
    def open(cls, path: Path | Export) -> "TreeExport":
        """Verify and open an export, or a run's. The vectors are mapped, not copied.

        Raises:
            InputError: If there is no export, or one of its files is damaged.
        """
        weights = path if isinstance(path, Export) else Export(export_folder(path))
        if weights.kind != KIND:
            raise InputError(f"{weights} holds a {weights.kind!r} model, not a tree model")
        root = weights.root
        config, catalogue = load_config(RetrievalConfig, [root / _CONFIG]), Catalogue.load(root)
        vectors, removed = (
            _from_tables(weights, catalogue) if _ITEMS in weights.sources else _mapped(root)
        )
        with explained("read the export"):
            users = Schema.from_json((root / USERS_FILE).read_bytes())
        return cls(config, catalogue, users, vectors, removed, _with_tables(weights, {}))

    @property
    def item_keys(self) -> np.ndarray:
        """The leaves' keys, and then the removed items'."""
        return np.append(self.catalogue.keys, self.removed)

    @property
    def item_vectors(self) -> np.ndarray:
        """A row for each of `item_keys`."""
        return self.vectors[self.catalogue.tree.first_leaf :]

    def write(self, out: Path) -> None:
        """Write the export to a new or empty folder.

        Raises:
            Diverged: If a vector or a weight is not finite.
        """
        peaks = torch.tensor([self.vectors.min(), self.vectors.max()])
        weights = [value for value in self.weights.dense().values() if torch.is_tensor(value)]
        if not all(values.isfinite().all() for values in (peaks, *weights)):
            raise Diverged("the model's weights are not finite: training has diverged")
        files = {**self.texts(), _VECTORS: _as_npy(self.vectors), _REMOVED: _as_npy(self.removed)}
        write_export(out, self.weights, kind=KIND, dtype="fp32", texts=files)

    def texts(self) -> Texts:
        """Return the files that describe the model, without its vectors."""
        return {
            _CONFIG: to_toml(RetrievalConfig(**self.config.model_dump(include=_KEPT_SECTIONS))),
            USERS_FILE: self.users.to_json(),
            TREE_FILE: [replace(self.catalogue, run_config=None).to_bytes()],
        }

    def publish(self, store: PathLike, **options: Any) -> dict[str, Any]:
        """Add a version to a store. The options and the result are those of `publish_weights`."""
        return publish_weights(
            Store(store), self.as_tables(), Contents(KIND, self.texts()), **options
        )

    def as_tables(self) -> Weights:
        """Return the weights with the served vectors as tables, which is how a store has them."""
        tree = self.catalogue.tree
        parts = np.split(self.vectors, [tree.first_leaf, tree.num_nodes])
        keys = tree.codes[: tree.first_leaf], self.catalogue.keys, self.removed
        return _with_tables(
            self.weights, dict(zip(_TABLES, map(_source, keys, parts), strict=True))
        )


def is_tree(path: PathLike) -> bool:
    """Whether `path` is a tree's run, export or store."""
    if is_url(path) or is_store(path):
        return is_export(path) and Export(path).kind == KIND
    return (Path(path) / TREE_FILE).exists()


def open_tree(path: PathLike) -> TreeExport:
    """Open a tree's run, export or store."""
    return TreeExport.open(Export(path) if is_url(path) or is_store(path) else Path(path))


@dataclass
class _Selection:
    """Weights with other tables than were stored, and the dense ones that have a prefix."""

    root: Path
    id: str
    sources: Mapping[str, TableSource]
    stored: Weights
    prefix: str = ""

    def dense(self) -> dict[str, Any]:
        weights = self.stored.dense().items()
        return {k.removeprefix(self.prefix): v for k, v in weights if k.startswith(self.prefix)}

    def load_into(self, model: nn.Module) -> None:
        assert isinstance(self.stored, Export)
        self.stored.load_into(model, spare=_TABLES)


def scoring_weights(whole: Weights) -> Weights:
    """Return the part of a `TreeModel`'s weights that is its `ScoringModel`'s, to export it."""
    tables = {name: own for name, own in whole.sources.items() if name.startswith("user.")}
    return _Selection(whole.root, whole.id, tables, whole, "head.")


def _with_tables(weights: Weights, vectors: Mapping[str, TableSource]) -> Weights:
    others = {name: own for name, own in weights.sources.items() if name not in _TABLES}
    return _Selection(weights.root, weights.id, {**others, **vectors}, weights)


def _source(keys: np.ndarray, vectors: np.ndarray) -> TableSource:
    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        order = EncodedRows.of(keys.copy()).hashes.argsort()
        for start in range(0, len(keys), _ROWS_AT_ONCE):
            rows = order[start : start + _ROWS_AT_ONCE]
            yield torch.from_numpy(keys[rows]), torch.from_numpy(np.asarray(vectors[rows]))

    return TableSource(len(keys), vectors.shape[1], batches)


def _mapped(root: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        return np.load(root / _VECTORS, mmap_mode="c"), np.load(root / _REMOVED)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{root}: the vectors cannot be read ({error})") from None


def _from_tables(stored: Export, catalogue: Catalogue) -> tuple[np.ndarray, np.ndarray]:
    tree, sources = catalogue.tree, [stored.sources[name] for name in _TABLES]
    removed = np.concatenate([catalogue.keys[:0], *(keys for keys, _ in sources[2].batches())])
    vectors = np.empty((tree.num_nodes + len(removed), sources[0].dim), np.float32)
    parts = np.split(vectors, [tree.first_leaf, tree.num_nodes])
    all_keys = tree.codes[: tree.first_leaf], catalogue.keys, removed
    for source, keys, part in zip(sources, all_keys, parts, strict=True):
        if source.num_keys != len(keys):
            raise InputError(f"{stored}: the vectors do not fit the tree")
        index = KeyIndex(keys)
        for some_keys, rows in source.batches() if len(keys) else ():
            part[index.find(some_keys.numpy())] = rows.numpy()
    return vectors, removed


def load_for_search(
    path: PathLike | Export, device: torch.device
) -> tuple[TreeExport, ScoringModel]:
    """Open an export and load its model, without a lock.

    If the export is replaced meanwhile, it starts again, so every file is of one version.
    """
    if isinstance(path, Export) or is_url(path) or is_store(path):
        return _load(path if isinstance(path, Export) else Export(path), device)
    while True:
        root = export_folder(Path(path))
        with explained("read the export"):
            opened = os.open(root, os.O_RDONLY)  # No new folder can get its inode now.
        try:
            loaded = _load(root, device)
            if _is_still_at(opened, root):
                return loaded
        except InputError:
            if _is_still_at(opened, root):
                raise
        finally:
            os.close(opened)


def _is_still_at(descriptor: int, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())


def _load(source: Path | Export, device: torch.device) -> tuple[TreeExport, ScoringModel]:
    export = TreeExport.open(source)
    model = ScoringModel(export.config, export.catalogue.schema, export.users).to(device)
    shape = export.catalogue.tree.num_nodes + len(export.removed), model.scorer.width
    if export.vectors.shape != shape or export.vectors.dtype != np.float32:
        raise InputError(f"{export.weights.root / _VECTORS} does not fit the tree")
    export.weights.load_into(model)
    return export, model.eval().requires_grad_(False)


def export_folder(path: Path) -> Path:
    """The folder of a run's export, or `path` if that is an export.

    Raises:
        InputError: If it is neither, or the run has no export yet.
    """
    check_is_tree(path)
    if is_export(path):
        return path
    if not (path / EXPORT_FOLDER).exists():
        raise InputError(
            f"{path} has no export, since its training has not finished: run embedloom tree train, "
            "or tree fit with --resume"
        )
    return path / EXPORT_FOLDER


def check_is_tree(path: Path) -> None:
    """Raise `InputError`, saying what `path` is instead, unless it is a tree's run or export.

    An export whose replacement was interrupted is put back first.
    """
    if str(path).startswith("odps:"):
        raise InputError("MaxCompute (odps://) is not supported")
    refuse_url(path, "a tree's run")
    recover_folder(path)
    if not path.exists():
        raise InputError(f"{path}: no such run")
    if (path / TREE_FILE).exists():
        recover_folder(path / EXPORT_FOLDER)
        return
    if path.suffix == ".pt" or any(
        path.match(name) or any(path.glob(name)) or any(path.glob(f"*/{name}"))
        for name in _TORCHEASYREC_FILES
    ):
        raise InputError(
            f"{path} is a TorchEasyRec model, which cannot be loaded. Its tree can: train on it "
            "with embedloom tree fit --tree FOLDER"
        )
    raise InputError(f"{path} is not a tree's run or export: {TREE_FILE} is missing")


def _as_npy(array: np.ndarray) -> list[Any]:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return [header.getvalue(), array.reshape(-1).view(np.uint8).data]
