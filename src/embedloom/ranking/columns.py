"""The columns that a training command works with: the schema, and the side tables behind it."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path

from embedloom.checkpoint import attachments
from embedloom.data import Data, DataConfig
from embedloom.data.id_texts import IdTextWriter
from embedloom.data.joining import check_keys, infer_joined_schema, read_side_tables
from embedloom.data.revision import revise_schema
from embedloom.data.sides import SideTables
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.ranking.trained import read_schema, stored_sides
from embedloom.training import progress
from embedloom.training.run_folder import RunFolder, SavedModel, open_model

log = logging.getLogger(__name__)


def open_columns(
    folder: RunFolder,
    start: Path | None,
    data: Data | None,
    config: DataConfig,
    tables: Mapping[str, Data],
    id_texts: IdTextWriter | None = None,
    revise: bool = False,
) -> SideTables:
    """Infer and show a new run's columns, or take those of a resumed one. All ranks call this.

    Args:
        folder: The run.
        start: The checkpoint that it resumes from, if any.
        data: The training rows. A resumed run may have none yet.
        config: How to read them.
        tables: The side tables that the caller gave, by name. They replace the run's.
        id_texts: Is given the text of each hashed id in those tables.
        revise: Let a resumed run gain and lose columns with these rows.

    Returns:
        The side tables, with the schema.

    Raises:
        InputError: On bad input.
    """
    if start is None:
        assert data is not None
        schema, kept = world().run_on_first(lambda: infer_joined_schema(data, config, tables)), None
        with progress.shown(progress.is_shown()):
            log.info("Columns:\n  %s", "\n  ".join(schema.describe()))
    else:
        schema = read_schema(saved := SavedModel(folder, start))
        if revise and data is not None:
            schema = world().run_on_first(functools.partial(revise_schema, schema, data, config))
        kept = stored_sides(saved, schema)
    sides = read_side_tables(schema, config, tables, kept, id_texts)
    if schema.joins and world().broadcast(sides.texts()) != sides.texts():
        raise InputError("its side tables differ from rank 0's. Every rank needs the same")
    if data is not None:
        world().run_on_first(lambda: check_keys(data, sides, config))
    return sides


def store_sides(folder: RunFolder, sides: SideTables) -> None:
    """Write the side tables to the run, and drop those that no checkpoint needs. Collective."""

    def store() -> None:
        attachments.remove_unused(folder.path)
        for table in sides.tables.values():
            table.stored.write(folder.path)

    world().run_on_first(store)


def warn_of_unused_sides(folder: RunFolder, sides: SideTables) -> None:
    """Say so if training has left the run's model with older side tables than it was given."""
    if sides.tables and world().rank == 0:
        in_use = attachments.attached_to(open_model(folder.path).checkpoint)
        for name, table in sides.tables.items():
            if table.stored.file not in in_use:
                log.warning(
                    "The run's model is from before this --%s table, and keeps its own. To score "
                    "with the new one, give it to export, eval or predict",
                    name,
                )
