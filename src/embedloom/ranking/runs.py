"""Training a click model on files, and what such a run keeps in its folder."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from embedloom.data import Dataset, infer_schema
from embedloom.ranking.config import RankingConfig, check_model_fits, named_class
from embedloom.ranking.task import RankingTask
from embedloom.ranking.trained import SCHEMA_FILE, open_trained, read_schema
from embedloom.training import metrics
from embedloom.training.devices import take_device
from embedloom.training.run_folder import Resume, RunFolder
from embedloom.training.settings import Toml, load_config
from embedloom.training.trainer import fit

log = logging.getLogger(__name__)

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
    resume_from: int | None = None,
    accept_worse: bool = False,
) -> dict[str, Any]:
    """Train a ranking model on files, as `embedloom train` does. All ranks call this.

    Args:
        train_path: The training files.
        eval_path: The evaluation files. With None, the end of the training files is held out.
        out: The run's folder.
        config_file: A TOML config.
        overrides: `KEY=VALUE` settings.
        resume: Go on with the run in `out`, if there is one.
        new_data: Go on with other training files than the run's.
        resume_from: Go on from this kept step. It implies `resume`.
        accept_worse: Use the result even if it is clearly worse.

    Returns:
        The metrics of the run's good model, and figures about the training.

    Raises:
        InputError: On bad input, or if training diverged or left the model clearly worse.
    """
    folder, how = RunFolder(Path(out)), Resume(new_data, resume_from, accept_worse)
    with folder.claimed():
        resuming = folder.start(how if resume or resume_from is not None else None) is not None
        return _train(folder, train_path, eval_path, config_file, overrides, how, resuming)


def _train(
    folder: RunFolder,
    train_path: Paths,
    eval_path: Paths | None,
    config_file: Path | None,
    overrides: Sequence[str],
    resume: Resume,
    resuming: bool,
) -> dict[str, Any]:
    given = Toml.read(Path(config_file)) if config_file else None
    layers = [folder.config_layer() if resuming else None, given]
    config = load_config(RankingConfig, [layer for layer in layers if layer], overrides)
    take_device(config.device)  # before any data is read

    if resuming:
        schema = read_schema(folder)
    else:
        schema = infer_schema(train_path, config.data)
        log.info("Columns:\n  %s", "\n  ".join(schema.describe()))
    train_data = Dataset(train_path, schema, config.data)
    check_model_fits(train_data, config)
    task = RankingTask(schema, config, trusted_class=named_class(given, overrides))
    if eval_path:
        eval_data = Dataset(eval_path, schema, config.data)
    else:
        train_data, eval_data = train_data.hold_out()
        log.info("No --eval: the last %g%% of the rows are held out", 100 * config.data.holdout)

    kept = {SCHEMA_FILE: schema.to_json()}
    return fit(task, config, train_data, eval_data, folder, files=kept, resume=resume)


def evaluate(
    run: Path, data_path: Paths, *, overrides: Sequence[str] = (), best: bool = False
) -> dict[str, Any]:
    """Measure a trained model on labelled data, as `embedloom eval` does. All ranks call this.

    Args:
        run: A run, one of its checkpoints, or an export.
        data_path: The labelled rows.
        overrides: `KEY=VALUE` settings. A user's class is imported only if `model.name` is one.
        best: Take the run's best checkpoint.

    Returns:
        The metrics by name.

    Raises:
        InputError: On bad input.
    """
    # A limit that kept evaluations short during training is not meant for other data.
    trained = open_trained(run, ["eval.batches=", *overrides], best=best)
    task = trained.new_task()
    data = Dataset(data_path, trained.schema, trained.config.data)
    with trained.load(task) as replica:
        return metrics.evaluate(task, replica, data, trained.config)
