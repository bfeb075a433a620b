"""Training a click model on files, and what such a run keeps in its folder."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from embedloom.data import Data, Dataset
from embedloom.data.feed import is_topic
from embedloom.data.id_texts import IdTextWriter
from embedloom.data.joining import given_tables
from embedloom.data.sides import SideTables
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.ranking.column_changes import ColumnChange
from embedloom.ranking.columns import open_columns, store_sides, warn_of_unused_sides
from embedloom.ranking.config import RankingConfig, check_model_fits, named_class
from embedloom.ranking.crosses import with_crosses
from embedloom.ranking.defaults import Settings
from embedloom.ranking.id_texts import KeptTexts
from embedloom.ranking.learned_rows import with_new_rows
from embedloom.ranking.report import write_page
from embedloom.ranking.report.findings import Measured
from embedloom.ranking.task import RankingTask
from embedloom.ranking.trained import open_trained
from embedloom.training import metrics
from embedloom.training.devices import Replica, take_device
from embedloom.training.learned_files import unfinished, unlearned
from embedloom.training.run_folder import SCHEMA_FILE, Resume, RunFolder, SavedModel
from embedloom.training.settings import Toml
from embedloom.training.state import Evaluation
from embedloom.training.trainer import fit

log = logging.getLogger(__name__)


def train(
    train_path: Data,
    eval_path: Data | None,
    out: Path,
    *,
    users: Data | None = None,
    items: Data | None = None,
    config_file: Path | None = None,
    overrides: Sequence[str] = (),
    resume: bool = False,
    new_data: bool = False,
    resume_from: int | None = None,
    accept_worse: bool = False,
) -> dict[str, Any]:
    """Train a ranking model on files, as `embedloom train` does. All ranks call this.

    Args:
        train_path: The training files, or a DataFrame or an Arrow table.
        eval_path: The evaluation files. With None, the latest training rows are held out, and
            trained on once they have been measured.
        out: The run's folder.
        users: A table with a row for each user, which is joined by key. A resumed run keeps its own
            unless a newer one is given.
        items: The same for items.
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
    if is_topic(train_path):
        raise InputError("a topic has no end to train up to: add --follow")
    folder, how = RunFolder(Path(out)), Resume(new_data, resume_from, accept_worse)
    with folder.claimed():
        start = folder.start(how if resume or resume_from is not None else None)
        given = eval_path, given_tables(users, items), config_file, overrides, how
        if start and new_data and resume_from is None:
            saved = SavedModel(folder, start)
            begun = unfinished(train_path, saved)
            if begun is not None and _counts_labels(Settings(None, (), saved).config):
                log.info("First finishing the files that the run stopped within")
                _train(folder, begun, *given, start)
                start = folder.start(how)
        return _train(folder, train_path, *given, start)


def _train(
    folder: RunFolder,
    train_path: Data,
    eval_path: Data | None,
    tables: Mapping[str, Data],
    config_file: Path | None,
    overrides: Sequence[str],
    resume: Resume,
    start: Path | None,
) -> dict[str, Any]:
    given = Toml.read(Path(config_file)) if config_file else None
    saved, trusted = SavedModel(folder, start) if start else None, named_class(given, overrides)
    settings = Settings(given, overrides, saved)
    config = settings.config
    take_device(config.device)  # before any data is read

    train_path, learned = unlearned(train_path, saved, skip=_counts_labels(config))
    texts = KeptTexts(folder, config.report.id_texts)
    sides = open_columns(
        folder, start, train_path, config.data, tables, texts.writer, resume.new_data
    )
    schema = sides.schema
    rows_of = functools.partial(_open_data, sides=sides, config=config, id_texts=texts.writer)
    train_data, eval_data = rows_of(train_path), None
    if config.data.shuffle:
        train_data.count_rows()
    has_eval = eval_path is not None and not (isinstance(eval_path, Sequence) and not eval_path)
    if eval_path is not None and has_eval:
        eval_data = rows_of(eval_path)
    elif config.data.holdout:
        train_data, eval_data = train_data.hold_out()
        learned.holds_out = True
    is_new = saved is None or (resume.new_data and not train_data.matches(saved.state.train_data))
    if is_new and _counts_labels(config):
        learned.rows = with_new_rows(learned.rows, train_data, saved.state.step if saved else 0)

    config, chosen = settings.for_data(train_data)
    config, change = (
        with_crosses(config, train_data),
        ColumnChange(saved, schema) if saved else None,
    )
    kept = {SCHEMA_FILE: schema.to_json(), **chosen, **sides.texts(), **learned.texts()}
    if change is not None:
        resume = change.allowed(resume, config)
    if change:
        config, kept = change.adapted(config, train_data), kept | folder.first_texts()
    check_model_fits(train_data, config)
    task = RankingTask(schema, config, trusted_class=trusted, held_out=not has_eval)
    page = functools.partial(write_page, folder, task, config, schema)

    def measured(replica: Replica, evaluation: Evaluation) -> None:
        texts.flush()
        assert eval_data is not None
        page(Measured(replica, evaluation, train_data, eval_data))

    result = fit(
        task,
        config,
        train_data,
        eval_data,
        folder,
        files=kept,
        resume=resume,
        prepare=functools.partial(store_sides, folder, sides),
        load=change.carrier(task, config, trusted).load if change else None,
        held_out=not has_eval,
        measured=measured if config.report.page else None,
        saving=texts.flush,
    )
    if config.report.page and eval_data is None:
        page()
    texts.finish(sides)
    warn_of_unused_sides(folder, sides)
    return result


def _counts_labels(config: RankingConfig) -> bool:
    return bool(getattr(config.model.architecture, "counts", False))


def _open_data(
    data: Data, sides: SideTables, config: RankingConfig, id_texts: IdTextWriter | None = None
) -> Dataset:
    # Which rows are scored together changes only the rounding, unless just some are scored.
    any_order = not config.deterministic and config.eval.batches is None
    return Dataset(
        data,
        sides.schema,
        config.data,
        id_texts=id_texts,
        sides=sides,
        group=world(),
        any_order=any_order,
    )


def evaluate(
    run: Path,
    data_path: Data,
    *,
    overrides: Sequence[str] = (),
    best: bool = False,
    users: Data | None = None,
    items: Data | None = None,
) -> dict[str, Any]:
    """Measure a trained model on labelled data, as `embedloom eval` does. All ranks call this.

    Args:
        run: A run, one of its checkpoints, or an export.
        data_path: The labelled rows.
        overrides: `KEY=VALUE` settings. A user's class is imported only if `model.name` is one.
        best: Take the run's best checkpoint.
        users: A newer table of users, in place of the stored one.
        items: The same for items.

    Returns:
        The metrics by name.

    Raises:
        InputError: On bad input.
    """
    # A limit that kept evaluations short during training is not meant for other data.
    trained = open_trained(run, ["eval.batches=", *overrides], best=best, users=users, items=items)
    task = trained.new_task()
    data = _open_data(data_path, trained.sides, trained.config)
    with trained.load(task) as replica:
        return metrics.evaluate(task, replica, data, trained.config)
