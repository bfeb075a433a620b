"""Training a click model on files, and what such a run keeps in its folder."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from embedloom import checkpoint
from embedloom.data import Dataset, Schema, infer_schema
from embedloom.errors import InputError
from embedloom.ranking.config import RankingConfig
from embedloom.ranking.task import ClickTask
from embedloom.training.devices import take_device
from embedloom.training.run import fit
from embedloom.training.run_folder import RunFolder
from embedloom.training.settings import load_config
from embedloom.training.state import RunState

log = logging.getLogger(__name__)

SCHEMA_FILE = "schema.json"

Paths = str | Sequence[str]


def train(
    train_path: Paths,
    eval_path: Paths | None,
    out: Path,
    *,
    config_file: Path | None = None,
    overrides: Sequence[str] = (),
    resume: bool = False,
    new_data: bool = False,
) -> dict[str, Any]:
    """What `embedloom train` does. If there are several ranks, all of them call it."""
    folder = RunFolder(out)
    if not resume:
        folder.check_vacant()
    resuming = resume and folder.can_resume()
    files = [folder.config] if resuming else []
    config = load_config(RankingConfig, [*files, config_file] if config_file else files, overrides)
    take_device(config.device)  # before any data is read

    if resuming:
        schema = read_schema(folder)
    else:
        schema = infer_schema(train_path, config.data)
        log.info("Columns:\n  %s", "\n  ".join(schema.describe()))
    train_data = Dataset(train_path, schema, config.data)
    if eval_path:
        eval_data = Dataset(eval_path, schema, config.data)
    else:
        train_data, eval_data = train_data.hold_out()
        log.info("No --eval: the last %g%% of the rows are held out", 100 * config.data.holdout)

    task, kept = ClickTask(schema, config), {SCHEMA_FILE: schema.to_json()}
    return fit(task, config, train_data, eval_data, folder, files=kept, new_data=new_data)


def refuse_tree(path: Path) -> None:
    if (path / "tree.parquet").exists():
        raise InputError(
            f"{path} holds a tree model, not a click model: use embedloom tree retrieve"
        )


def read_schema(folder: RunFolder) -> Schema:
    path = folder.path / SCHEMA_FILE
    try:
        return Schema.from_json(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def best_checkpoint(folder: RunFolder) -> Path:
    newest = checkpoint.resolve(folder.path)
    step = RunState.from_checkpoint(checkpoint.read_state(newest), newest).best_step
    history = checkpoint.History(folder.checkpoints)
    if step is None or step not in history.steps():
        raise InputError(f"{folder.path} has kept no best checkpoint: see train.keep_best")
    return history.path(step)
