"""A resumed run whose new files have gained or lost columns: its config, and how it is restored."""

import dataclasses
import glob
import logging
from fnmatch import fnmatchcase
from typing import Any

from embedloom.data import Dataset, Schema, names
from embedloom.data.schema import INPUTS
from embedloom.errors import listed
from embedloom.ranking.carrying import Carrier
from embedloom.ranking.config import RankingConfig
from embedloom.ranking.crosses import with_crosses
from embedloom.ranking.task import RankingTask, build_model
from embedloom.ranking.trained import read_schema
from embedloom.training.run_folder import Resume, SavedModel
from embedloom.training.settings import load_config

log = logging.getLogger(__name__)


class ColumnChange:
    """How the columns of a command differ from those of the checkpoint that it goes on from.

    Attributes:
        gained: The inputs that only the new schema has.
        lost: Those that only the checkpoint's has.
    """

    def __init__(self, saved: SavedModel, schema: Schema) -> None:
        self._saved, self._old, self._new = saved, read_schema(saved), schema
        old, new = ({c.name for c in own.of_kind(*INPUTS)} for own in (self._old, schema))
        self.gained, self.lost, self._kept = sorted(new - old), sorted(old - new), old & new

    def __bool__(self) -> bool:
        return bool(self.gained or self.lost)

    def allowed(self, resume: Resume, config: RankingConfig) -> Resume:
        """Return `resume` with the config keys that may change along with the columns."""
        kept = names.match(self._kept, list(config.data.columns)).values()
        others = {c.name for c in self._new.columns} - self._kept | config.data.columns.keys() - {
            *kept
        }
        free = [f"data.columns.{glob.escape(key)}.*" for key in others] if resume.new_data else []
        free += ["model.crosses", "tables.by_name.*"] if self else []
        return dataclasses.replace(resume, free_keys=tuple(free), new_columns=bool(self))

    def adapted(self, config: RankingConfig, data: Dataset) -> RankingConfig:
        """Return the config for the new columns, and show the change. Collective."""
        if gained := [column for column in self._new.columns if column.name in self.gained]:
            log.info("New columns:\n  %s", "\n  ".join(Schema(columns=tuple(gained)).describe()))
        if self.lost:
            log.warning("The model goes on without %s, and drops their rows", listed(self.lost))
        if _crosses(config) is not None:
            old, new = ({own.name for own in s.id_features} for s in (self._old, self._new))
            chosen = with_crosses(_with(config, None), data) if new - old else config
            more = [pair for pair in _crosses(chosen) or () if not old.issuperset(pair)]
            pairs = [pair for pair in (*(_crosses(config) or ()), *more) if new.issuperset(pair)]
            config = _with(config, [*dict.fromkeys(pairs)])
        by_name = {key: own for key, own in config.tables.by_name.items() if not self._is_gone(key)}
        return _with(config, _crosses(config), by_name)

    def carrier(
        self, task: RankingTask, config: RankingConfig, trusted_class: str | None
    ) -> Carrier:
        """Return what loads the checkpoint into the task's model, which has the adapted config."""
        before = load_config(RankingConfig, [self._saved.config_layer()])
        columns = {column.name: column for column in self._new.columns}
        columns |= {column.name: column for column in self._old.of_kind(*INPUTS)}
        pairs = [*dict.fromkeys(pair for own in (before, config) for pair in _crosses(own) or ())]
        old = build_model(self._old, before, trusted_class=trusted_class)
        both = build_model(
            self._new.model_copy(update={"columns": tuple(columns.values())}),
            _with(config, pairs, before.tables.by_name | config.tables.by_name),
            trusted_class=trusted_class,
        )
        return Carrier(old, both, task.model)

    def _is_gone(self, key: str) -> bool:
        """Whether a key of `tables.by_name` names only tables that the model loses."""
        old, new = (
            {name for own in s.id_features + s.list_features for name in own}
            for s in (self._old, self._new)
        )
        parts = key.removesuffix(".counts").split(":") if key.endswith(".counts") else [key]
        return any(
            any(fnmatchcase(name, part) or name == part for name in old)
            and not any(fnmatchcase(name, part) or name == part for name in new)
            for part in parts
        )


def _crosses(config: RankingConfig) -> list[tuple[str, str]] | None:
    return getattr(config.model.architecture, "crosses", None)


def _with(config: RankingConfig, crosses: Any, by_name: Any = None) -> RankingConfig:
    """Replace `model.crosses` if the model has them, and `tables.by_name` if it is given."""
    changes: dict[str, Any] = {}
    if _crosses(config) is not None:
        changes["model"] = config.model.model_copy(update={"crosses": crosses})
    if by_name is not None:
        changes["tables"] = config.tables.model_copy(update={"by_name": by_name})
    return config.model_copy(update=changes)
