"""A trained click model on disk: a run, one of its checkpoints, or an export."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
import torch

from embedloom import checkpoint
from embedloom.checkpoint.frozen import Checkpoint, Export, Weights, is_export
from embedloom.data import Schema
from embedloom.errors import InputError
from embedloom.ranking.config import RankingConfig
from embedloom.ranking.runs import SCHEMA_FILE, best_checkpoint, read_schema, refuse_tree
from embedloom.ranking.task import ClickTask
from embedloom.training.devices import ON_THE_CPU
from embedloom.training.run_folder import RunFolder
from embedloom.training.settings import load_config

KIND = "ranking"

_SETTINGS_FOR_SERVING: dict[str, Any] = {
    **dict.fromkeys(["seed", "deterministic", "data", "model", "tables"], True),
    "train": {"batch_size", "precision", "slices"},
}


@dataclass(frozen=True)
class Trained:
    config: RankingConfig
    schema: Schema
    weights: Weights

    @property
    def own_class(self) -> str | None:
        """The user's class that building the model would import."""
        return self.config.model.name if ":" in self.config.model.name else None

    def new_task(self) -> ClickTask:
        """Its model has yet to be given the weights."""
        with torch.random.fork_rng(devices=[]):  # building it seeds torch's global generator
            return ClickTask(self.schema, self.config)

    def texts(self) -> dict[str, str]:
        """The files by which an export stands in for its run."""
        settings = _without_tiers(self.config).model_dump(
            mode="json", include=_SETTINGS_FOR_SERVING, exclude_none=True
        )
        config_file = RunFolder(self.weights.root).config
        return {config_file.name: tomli_w.dumps(settings), SCHEMA_FILE: self.schema.to_json()}


def open_trained(path: Path, overrides: Sequence[str] = (), *, best: bool = False) -> Trained:
    """Reads no rows, and imports no class."""
    weights: Weights
    refuse_tree(path)
    if is_export(path):
        if best:
            raise InputError(f"{path} is an export, which has one set of weights: drop --best")
        folder, weights = RunFolder(path), Export(path)
        if weights.kind != KIND:
            raise InputError(f"{path} holds a {weights.kind!r} model, not a click model")
    else:
        folder = RunFolder.containing(path)
        refuse_tree(folder.path)
        weights = Checkpoint(best_checkpoint(folder) if best else checkpoint.resolve(path))
    config = load_config(RankingConfig, [folder.config], [ON_THE_CPU, *overrides])
    if isinstance(weights, Export):
        config = _without_tiers(config)
    return Trained(config, read_schema(folder), weights)


def unnamed_class(path: Path, name: str, remedy: str) -> InputError:
    return InputError(
        f"{path} needs the class {name}, and importing that runs its code. "
        f"If you trust it, name it yourself: {remedy}"
    )


def _without_tiers(config: RankingConfig) -> RankingConfig:
    """An export's rows stay in its own file, and opening it writes nowhere."""
    unset = dict.fromkeys(["disk_folder", "memory_budget", "gpu_budget"])
    by_name = {name: own.model_copy(update=unset) for name, own in config.tables.by_name.items()}
    tables = config.tables.model_copy(update=unset | {"by_name": by_name})
    return config.model_copy(update={"tables": tables})
