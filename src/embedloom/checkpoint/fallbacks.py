"""A fallback row is a table of its own, which only one of a model and a checkpoint may have."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from embedloom.tables import Table

_log = logging.getLogger(__name__)


def fallback_of(name: str) -> str:
    return f"{name}.fallback"


class Fallbacks:
    """Those that the model has gained or lost since a checkpoint with the tables `stored`."""

    def __init__(self, own: Mapping[str, Table], stored: Collection[str]) -> None:
        shared = [name for name in own if name in stored]
        self.gained = {
            name: row for name in shared if (row := own[name].fallback) and row.name not in stored
        }
        self.lost = {fallback_of(name) for name in shared} & {*stored} - {*own}
        for name in sorted(self.lost):
            _log.warning("The model has no fallback row, so %r is not loaded", name)

    def adapt(self, settings: dict[str, Any]) -> None:
        """Make a sparse optimizer's saved settings name the tables that it has now."""
        for group in settings["param_groups"]:
            gained = [self.gained[name].name for name in group["params"] if name in self.gained]
            group["params"] = [name for name in group["params"] if name not in self.lost] + gained
            settings["steps"] |= dict.fromkeys(gained, 0)

    def reset(self, own: Mapping[str, Table]) -> None:
        """A gained row starts at zeros, which is what its keys read at the save."""
        for name, row in self.gained.items():
            row.clear()
            row.clock = own[name].clock
