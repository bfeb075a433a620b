"""Opening a tree's run."""

from collections.abc import Sequence
from pathlib import Path

from embedloom import checkpoint
from embedloom.checkpoint.export import is_export
from embedloom.data import Schema
from embedloom.errors import InputError
from embedloom.retrieval.catalogue import TREE_FILE, Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.model import TreeModel
from embedloom.storage import explained
from embedloom.training.run_folder import RunFolder
from embedloom.training.settings import load_config

EXPORT_FOLDER = "export"
USERS_FILE = "users.json"
_TORCHEASYREC_FILES = ("scripted_model.pt", "pipeline.config", "model.ckpt-*")


def check_is_tree(path: Path) -> None:
    """Refuse what is neither a tree's run nor its export, and say what it is instead."""
    if str(path).startswith("odps:"):
        raise InputError("MaxCompute (odps://) is not supported")
    if not path.exists():
        raise InputError(f"{path}: no such run")
    if (path / TREE_FILE).exists():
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


def open_run(path: Path, overrides: Sequence[str] = ()) -> tuple[RunFolder, RetrievalConfig]:
    check_is_tree(path)
    if is_export(path):
        raise InputError(f"{path} is an export, which cannot be trained: give the run's folder")
    folder = RunFolder(path)
    return folder, load_config(RetrievalConfig, [folder.config], overrides)


def read_users_schema(folder: Path) -> Schema:
    with explained("read the run"):
        text = (folder / USERS_FILE).read_bytes()
    try:
        return Schema.from_json(text)
    except InputError as error:
        raise InputError(f"{folder / USERS_FILE}: {error}") from None


def trained_model(folder: RunFolder, config: RetrievalConfig) -> TreeModel:
    """The newest checkpoint, whole in this process, for reading only."""
    if (path := folder.newest_checkpoint()) is None:
        raise InputError(f"{folder.path} has not been trained: run embedloom tree train")
    model = TreeModel(config, Catalogue.load(folder.path), read_users_schema(folder.path))
    checkpoint.load(path, model)
    return model.eval().requires_grad_(False)
