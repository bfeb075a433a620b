"""A run's checkpoints: where it starts from, and what it keeps."""

import logging
from pathlib import Path

from torch import nn

from embedloom import checkpoint
from embedloom.distributed.collectives import world
from embedloom.training.config import TrainConfig
from embedloom.training.optimizers import Optimizers
from embedloom.training.run_folder import RunFolder, refuse_export
from embedloom.training.state import RunState

log = logging.getLogger(__name__)


class Saver:
    def __init__(
        self, folder: RunFolder, config: TrainConfig, model: nn.Module, optimizers: Optimizers
    ) -> None:
        self._folder, self._config = folder, config
        self._model, self._optimizers = model, optimizers.both
        self._history = checkpoint.History(folder.checkpoints)
        self._saved: dict[str, object] | None = None

    def restore(self, state: RunState) -> None:
        """Bring the model and the optimizers to `state`."""
        if state.step:
            path = self._history.path(state.step)
            self._saved = checkpoint.load(path, self._model, self._optimizers, rng=False)
            log.info("Resuming from %s", path)
        elif source := self._config.warm_start:
            refuse_export(Path(source))
            pairs = [entry.partition("=") for entry in self._config.warm_tables or ()]
            tables = {ours: theirs or ours for ours, _, theirs in pairs} or None
            taken = checkpoint.warm_start(source, self._model, self._optimizers, tables=tables)
            log.info("Took from %s the tables %s", source, ", ".join(taken))

    def save(self, state: RunState) -> None:
        values = state.model_dump()
        if values == self._saved:
            return
        path = self._history.path(state.step)
        since = self._history.base_for(state.step, self._config.checkpoint_deltas)
        # The loop seeds every step, so there is no random state worth keeping.
        checkpoint.save(path, self._model, self._optimizers, state=values, rng=False, since=since)
        self._saved = values
        if world().rank == 0:
            self._folder.mark_saved()
            best = [state.best_step] if self._config.keep_best and state.best_step else []
            self._history.prune(self._config.keep_last, best, self._config.keep_every_hours)
