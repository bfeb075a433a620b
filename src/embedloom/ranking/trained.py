"""A trained ranking model on disk: a run, one of its checkpoints, or an export.

The folder may be someone else's, so its config decides neither what is imported nor where files
are written. Only the caller's overrides do.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from torch import nn

from embedloom.checkpoint.export import Checkpoint, Export, RowType, Weights, is_export
from embedloom.checkpoint.export.live import Publisher
from embedloom.checkpoint.export.publishing import Contents
from embedloom.checkpoint.history import fetched_run
from embedloom.data import Data, Schema
from embedloom.data.joining import given_tables, read_side_tables
from embedloom.data.sides import SideTables
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.models.config import TableSettings
from embedloom.ranking.config import RankingConfig, given_keys, named_class
from embedloom.ranking.task import RankingTask
from embedloom.storage import PathLike
from embedloom.training.devices import ON_THE_CPU, Replica, open_replica, take_device
from embedloom.training.run_folder import SCHEMA_FILE, RunFolder, SavedModel, open_model
from embedloom.training.settings import load_config

KIND = "ranking"

_EXPORTED_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["seed", "deterministic", "data", "model", "tables"], True),
    "train": {"batch_size", "precision", "slices"},
}
_NO_TIERS = dict.fromkeys(["disk_folder", "memory_budget", "gpu_budget"])


@dataclass(frozen=True)
class TrainedModel:
    """What `open_trained` found.

    Attributes:
        trusted_class: The `model.name` that the caller gave, if any.
        sides: The side tables that were stored with the weights, or the caller's newer ones.
    """

    config: RankingConfig
    schema: Schema
    weights: Weights
    trusted_class: str | None
    sides: SideTables

    def new_task(self) -> RankingTask:
        """Build the model, without its trained weights.

        Raises:
            InputError: If it is a user's class that the caller did not name.
        """
        return RankingTask(self.schema, self.config, trusted_class=self.trusted_class)

    @contextlib.contextmanager
    def load(self, task: RankingTask) -> Iterator[Replica]:
        """Yield the task's model on this rank's device, trained and in eval mode. Collective."""
        if isinstance(self.weights, Export) and world().rank == 0:
            self.weights.tables.verify()  # rather than fail near the end of a long job
        with open_replica(task.model, self.config) as replica:
            self.weights.load_into(task.model)
            replica.model.eval()
            yield replica

    def texts(self) -> dict[str, str | Iterable[Any]]:
        """Return the config, the schema and the side tables as an export holds them, by name."""
        return export_texts(self.config, self.sides)


def export_texts(config: RankingConfig, sides: SideTables) -> dict[str, str | Iterable[Any]]:
    """Return a model's config, schema and side tables as an export holds them, by name."""
    settings = _without_tiers(config).model_dump(
        mode="json", include=_EXPORTED_SETTINGS, exclude_none=True
    )
    texts = {"config.toml": tomli_w.dumps(settings), SCHEMA_FILE: sides.schema.to_json()}
    return {**texts, **sides.texts(), **sides.files()}


def open_publisher(
    store: PathLike,
    model: nn.Module,
    config: RankingConfig,
    sides: SideTables,
    run: Path,
    *,
    dtype: RowType | None = None,
) -> Publisher:
    """Return the `Publisher` of a model that is training in the folder `run`. Collective."""
    return Publisher(store, model, Contents(KIND, export_texts(config, sides)), run, dtype=dtype)


def open_trained(
    path: PathLike | Export,
    overrides: Sequence[str] = (),
    *,
    best: bool = False,
    users: Data | None = None,
    items: Data | None = None,
) -> TrainedModel:
    """Open a model without reading its rows or importing its class.

    Args:
        path: A run, one of its checkpoints, an export or a store. It may be an S3 URL.
        overrides: The caller's `KEY=VALUE` settings. The device is the CPU unless they set it.
        best: Take the run's best checkpoint.
        users: A newer table of users, in place of the stored one.
        items: The same for items.

    Raises:
        InputError: If `path` holds no ranking model or is damaged, or an override is wrong.
    """
    weights: Weights
    source: RunFolder | SavedModel
    if isinstance(path, Export) or is_export(path):
        if best:
            raise InputError(f"{path} is an export, which has one set of weights: drop --best")
        weights = path if isinstance(path, Export) else Export(path)
        _refuse_tree(weights.root, path)
        if weights.kind != KIND:
            raise InputError(f"{path} holds a {weights.kind!r} model, not a click model")
        source = RunFolder(weights.root)
    else:
        given, path = path, fetched_run(path)
        _refuse_tree(path, given)
        _refuse_tree(RunFolder.containing(path).path, given)
        source = open_model(path, best=best)
        weights = Checkpoint(source.checkpoint)
    config = load_config(RankingConfig, [source.config_layer()], [ON_THE_CPU, *overrides])
    take_device(config.device)  # to refuse a missing GPU before any data is read
    if isinstance(weights, Export):
        config = _without_tiers(config)
    else:
        config = _with_callers_disk_folder(config, overrides)
    schema = read_schema(source)
    sides = read_side_tables(
        schema, config.data, given_tables(users, items), stored_sides(source, schema)
    )
    return TrainedModel(config, schema, weights, named_class(None, overrides), sides)


def _without_tiers(config: RankingConfig) -> RankingConfig:
    """An export's rows stay in its own file."""
    return _with_tables(config, lambda _: _NO_TIERS)


def _with_callers_disk_folder(config: RankingConfig, overrides: Sequence[str]) -> RankingConfig:
    """Replace each disk folder that only the run names by the caller's, or the temporary one."""
    given = given_keys(None, overrides)
    chosen = {str(value) for key, value in given.items() if key.endswith(".disk_folder")}
    folder = str(given.get("tables.disk_folder") or tempfile.gettempdir())

    def change(table: TableSettings) -> dict[str, Any]:
        return {} if table.disk_folder in (None, *chosen) else {"disk_folder": folder}

    return _with_tables(config, change)


def _with_tables(
    config: RankingConfig, change: Callable[[TableSettings], dict[str, Any]]
) -> RankingConfig:
    """Apply `change` to the common table settings and to those by name."""
    tables = config.tables
    by_name = {name: own.model_copy(update=change(own)) for name, own in tables.by_name.items()}
    tables = tables.model_copy(update=change(tables) | {"by_name": by_name})
    return config.model_copy(update={"tables": tables})


def _refuse_tree(folder: Path, path: object) -> None:
    """Raise `InputError` if the folder of `path` is the run or the export of a retrieval model."""
    if (folder / "tree.parquet").exists():
        raise InputError(
            f"{path} holds a tree model, not a click model: use embedloom tree retrieve"
        )


def stored_sides(source: RunFolder | SavedModel, schema: Schema) -> SideTables:
    """Return the side tables of a run, an export or a checkpoint, or raise `InputError`."""
    folder = source.folder if isinstance(source, SavedModel) else source
    return SideTables.open(schema, folder.path, source.read_text)


def read_schema(source: RunFolder | SavedModel) -> Schema:
    """Return the schema of a run, an export or a checkpoint, or raise `InputError`."""
    text = source.read_text(SCHEMA_FILE)
    try:
        return Schema.from_json(text)
    except InputError as error:
        folder = source.folder if isinstance(source, SavedModel) else source
        raise InputError(f"{folder.path / SCHEMA_FILE}: {error}") from None
