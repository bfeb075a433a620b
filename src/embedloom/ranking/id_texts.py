"""Keeping the texts of a run's ids for as long as its checkpoints have rows for them."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embedloom.checkpoint.export import Checkpoint
from embedloom.data.id_texts import IdTextWriter, compact, list_parts
from embedloom.data.sides import SideTables
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.training.run_folder import RunFolder

log = logging.getLogger(__name__)

_SAVES_BETWEEN_COMPACTIONS = 64


class KeptTexts:
    """The texts of a run that is training. Its methods are collective.

    Args:
        folder: The run.
        wanted: Whether to keep any new text.

    Attributes:
        writer: What the datasets give their texts to, or None.
    """

    def __init__(self, folder: RunFolder, wanted: bool) -> None:
        self._folder = folder
        self._older = world().run_on_first(lambda: list_parts(folder.path))
        # Or a run that is often restarted would never compact.
        self._saves = len(self._older)
        self.writer = IdTextWriter(folder.path) if wanted else None

    def flush(self) -> None:
        """Write the texts read so far. Before a checkpoint, so that a resume lacks none."""
        if self.writer is not None:
            world().run(self.writer.flush)

    def flush_and_trim(self, sides: SideTables) -> None:
        """As `flush`, for training without an end: now and then it compacts the older parts."""
        self.flush()
        self._saves += 1
        if self.writer is None or self._saves < _SAVES_BETWEEN_COMPACTIONS:
            return
        # The latest chunk has ids that no table holds yet. If it was read since the last time,
        # their texts are all in newer parts.
        if world().broadcast(self.writer.has_read):
            self._saves = 0
            self.writer.forget()
            world().run_on_first(lambda: self._compact(sides, self._older))

    def finish(self, sides: SideTables) -> None:
        """Merge all parts, and drop the texts of ids that were evicted or never admitted."""
        self.flush()
        world().run_on_first(lambda: self._compact(sides, None))

    def _compact(self, sides: SideTables, files: list[Path] | None) -> None:
        try:
            compact(self._folder.path, self._keys_in_use(sides), files)
        except InputError as error:  # Damage to an old checkpoint is no reason to stop training.
            log.warning("The texts of ids were not compacted: %s", error)
        self._older = list_parts(self._folder.path)

    def _keys_in_use(self, sides: SideTables) -> Iterator[np.ndarray]:
        tables = {c.feature.table for c in sides.schema.of_kind("id", "number", "list")}
        index = self._folder.index()
        for name in index.kept():
            saved = Checkpoint(index.path(name))
            for table in tables.intersection(saved.sources):
                yield from (keys.numpy() for keys in saved.keys(table))
        for side in sides.tables.values():  # A resume does not read their files again.
            yield from side.rows.ids.numpy().T
            yield from (keys.numpy() for keys, _ in side.rows.lists.values())
