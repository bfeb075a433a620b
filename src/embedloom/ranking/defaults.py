"""The settings that the default model takes from its data's size, unless the user sets them."""

import logging
import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tomli_w

from embedloom.data import Dataset
from embedloom.distributed.collectives import world
from embedloom.models.registry import is_adaptive
from embedloom.ranking.config import RankingConfig, given_keys
from embedloom.training.config import OPTIMIZER_KEYS
from embedloom.training.run_folder import RunFolder, SavedModel
from embedloom.training.settings import Toml, flatten, load_config, read_toml, unflatten

log = logging.getLogger(__name__)

CHOSEN_FILE = "chosen.toml"

_BATCH_SIZES = 16, 8192
_ENOUGH_STEPS = 1200
_MOST_EPOCHS = 12
_OPTIMIZER_OPTIONS = {"optimizer", *(key for keys in OPTIMIZER_KEYS.values() for key in keys)}
# A checkpoint's weights and optimizer state rest on the others, which are chosen only once.
_FOLLOWING_THE_DATA = ("train.", "dense.lr", "sparse.lr")


def settings_for(rows: int) -> dict[str, Any]:
    """Return the default model's settings for so many training rows, by dotted key.

    The batch grows with the square root of the rows, and so does the number of steps. Data that is
    too small for the dense layers to settle in one pass may be passed over again.

    >>> [settings_for(rows)["train.batch_size"] for rows in (400, 200_000, 400_000_000)]
    [16, 256, 8192]
    """
    least, most = _BATCH_SIZES
    batch_size = min(max(2 ** round(math.log2(max(rows, 1) / 3) / 2), least), most)
    epochs = round(_ENOUGH_STEPS * batch_size / max(rows, 1))
    return {
        "train.batch_size": batch_size,
        "train.max_epochs": min(max(epochs, 1), _MOST_EPOCHS),
        "train.rewind_tables": True,
        "dense.optimizer": "adam",
        "dense.lr": 0.002,
        "dense.anneal": True,
        "sparse.optimizer": "adagrad",
        "sparse.lr": 0.15,
        "sparse.damping": 0.05,
    }


@dataclass(frozen=True)
class Choice:
    """The settings that were chosen for a run, and the rows that they were chosen for."""

    rows: int
    settings: Mapping[str, Any]

    @classmethod
    def read(cls, source: RunFolder | SavedModel) -> "Choice | None":
        """Return what a run's latest command chose, or the command that saved a checkpoint."""
        texts = source.texts if isinstance(source, SavedModel) else source.index().texts
        if CHOSEN_FILE not in texts:
            return None
        settings = flatten(tomllib.loads(texts[CHOSEN_FILE]))
        return cls(settings.pop("rows"), settings)

    def to_toml(self) -> str:
        """Return the text of `chosen.toml`."""
        return tomli_w.dumps({"rows": self.rows, **unflatten(self.settings)})

    def describe(self) -> str:
        """Return the choice as one sentence."""
        listed = ", ".join(f"{key}={str(value).lower()}" for key, value in self.settings.items())
        return f"Chosen for {self.rows:,} rows: {listed}"


class Settings:
    """All that the user has set, in this command and in the run's earlier ones.

    Args:
        given: The caller's config file.
        overrides: The caller's `KEY=VALUE` settings.
        start: The checkpoint that the run goes on from, if any.

    Attributes:
        config: The config before the rows are counted. It serves to read the data.

    Raises:
        InputError: A key is unknown or a value invalid.
    """

    def __init__(
        self, given: Toml | None, overrides: Sequence[str], start: SavedModel | None = None
    ) -> None:
        self._layers, self._overrides = [given] if given else [], overrides
        self._earlier = None if start is None else Choice.read(start)
        self._set = given_keys(given, overrides)
        if start is not None:
            source = start.latest_settings()
            stored, latest = source.config_layer(), Choice.read(source)
            own = read_toml(stored)
            for key in latest.settings if latest else ():
                section, _, name = key.partition(".")
                own[section].pop(name, None)
            self._layers.insert(0, Toml(tomli_w.dumps(own), stored.origin))
            self._set = flatten(own) | self._set
        self._adapts = is_adaptive(self._set)
        self.config = self._with(self._choose(0).settings if self._adapts else {})

    def for_data(self, data: Dataset) -> tuple[RankingConfig, dict[str, str]]:
        """Return the config for these training rows, and the texts that record what was chosen.

        A run's choice changes only when it meets more rows than it was made for. Collective.
        """
        if not self._adapts:
            return self.config, {}
        return self.for_rows(world().run_on_first(lambda: data.estimate_rows(training=True)))

    def batch_size(self, rows: int) -> int:
        """Return the batch size for a stream that has had so many events."""
        chosen = self._choose(rows).settings if self._adapts else {}
        return int(chosen.get("train.batch_size", self.config.train.batch_size))

    def for_rows(self, rows: int) -> tuple[RankingConfig, dict[str, str]]:
        """As `for_data`, given the number of rows."""
        if not self._adapts:
            return self.config, {}
        choice = self._choose(rows)
        if choice != self._earlier and choice.settings:
            log.info("%s", choice.describe())
        return self._with(choice.settings), {CHOSEN_FILE: choice.to_toml()}

    def _with(self, chosen: Mapping[str, Any]) -> RankingConfig:
        layer = Toml(tomli_w.dumps(unflatten(chosen)), "the defaults")
        return load_config(RankingConfig, [layer, *self._layers], self._overrides)

    def _choose(self, rows: int) -> Choice:
        settings, earlier = settings_for(rows), self._earlier
        if earlier is not None:
            anew = {k: v for k, v in settings.items() if k.startswith(_FOLLOWING_THE_DATA)}
            settings = {**earlier.settings, **(anew if rows > earlier.rows else {})}
            rows = max(rows, earlier.rows)
        return Choice(rows, {key: value for key, value in settings.items() if self._is_open(key)})

    def _is_open(self, key: str) -> bool:
        """Whether the user has left a key unset, and has set nothing that it would contradict."""
        section, _, name = key.partition(".")
        if key in self._set:
            return False
        if key == "train.max_epochs":
            return not (self._set.get("train.epochs") or self._set.get("train.steps"))
        if section not in ("dense", "sparse"):
            return True
        if name == "anneal":
            return not self._set.get(f"{section}.decay_steps")
        # A rate and options are those of one optimizer.
        ours = settings_for(0)[f"{section}.optimizer"]
        if self._earlier is not None:
            ours = self._earlier.settings.get(f"{section}.optimizer", ours)
        options = [
            own for own in _OPTIMIZER_OPTIONS if self._set.get(f"{section}.{own}") is not None
        ]
        fitting = all(own == "optimizer" or own in OPTIMIZER_KEYS[ours] for own in options)
        return fitting and self._set.get(f"{section}.optimizer", ours) == ours
