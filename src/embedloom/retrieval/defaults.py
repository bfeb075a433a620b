"""The settings of a tree's model that follow its log, unless they are given."""

import logging
import math
from typing import Any, NamedTuple

import numpy as np

from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.datasets import Targets, TrainingEvents
from embedloom.retrieval.inputs import Interactions

log = logging.getLogger(__name__)

_SPARSE, _DENSE = 15, 200
"""Events per item at which the regularisation is strongest, and weakest."""
_EVENTS_FOR_LAYERS = 250_000, 750_000
_EVENTS_PER_USER_FOR_LAYERS = 10, 50
_EPOCHS = {"hstu": 6, "recurrent": 6, "window": 1}
_FEWEST_STEPS = 300
_MOST_EVENTS, _MOST_EPOCHS = 16_000_000, 48
"""Validation may make training this long."""
_FEWEST_VALIDATED, _MOST_VALIDATED = 500, 4096


class Validation(NamedTuple):
    """The events that decide the length of training, and the most steps that it may take."""

    targets: Targets
    most_steps: int


def with_defaults(config: RetrievalConfig, events: Interactions) -> RetrievalConfig:
    """Fill in the unset keys of a model that is about to be trained for the first time.

    With few events per item a network learns its log by heart, so it gets more dropout, and some
    of its sequences in a random order. More blocks pay only on many and long sequences.
    """
    lengths = np.maximum(np.diff(events.events.bounds) - config.data.holdout, 0)
    count = max(1, int(lengths.sum()))
    density = count / max(1, len(events.item_keys))
    sparsity = min(max(math.log(_DENSE / density) / math.log(_DENSE / _SPARSE), 0), 1)
    tiers = zip(_EVENTS_FOR_LAYERS, _EVENTS_PER_USER_FOR_LAYERS, strict=True)
    model: dict[str, Any] = {
        "layers": 1 + sum(count >= max(total, each * len(lengths)) for total, each in tiers),
        "dropout": round(0.2 + 0.3 * sparsity, 1),
        "times": events.timed,
    }
    train = {"reordered": round(0.35 * sparsity, 1)}
    if config.model.scorer == "window":
        model, train = {}, {}
    sections, chosen = {}, []
    for name, values in ("model", model), ("train", train):
        section = getattr(config, name)
        unset = {key: value for key, value in values.items() if getattr(section, key) is None}
        sections[name] = section.model_copy(update=unset)
        chosen += [f"{name}.{key}={str(value).lower()}" for key, value in unset.items()]
    if chosen:
        log.info("Chosen for this log: %s", ", ".join(chosen))
    return config.model_copy(update=sections)


def fixed_steps(config: RetrievalConfig, events: int) -> int:
    """Return the steps of all rounds, where no validation decides them."""
    train = config.train
    per_epoch = math.ceil(events / train.batch_size)
    limits = [limit for limit in (train.steps, (train.epochs or 0) * per_epoch) if limit]
    return min(limits, default=max(_FEWEST_STEPS, _EPOCHS[config.model.scorer] * per_epoch))


def plan_validation(config: RetrievalConfig, events: TrainingEvents) -> Validation | None:
    """Choose a new model's validation events, if it has any. They do not depend on the tree."""
    train, count = config.train, len(events.records)
    if train.steps or train.epochs or config.model.scorer == "window" or not count:
        return None
    most_steps = min(_MOST_EPOCHS, _MOST_EVENTS // count) * math.ceil(count / train.batch_size)
    targets = events.last_events(min(_MOST_VALIDATED, count // 10), config.seed)
    is_of_use = most_steps > fixed_steps(config, count) and len(targets.users) >= _FEWEST_VALIDATED
    return Validation(targets, most_steps) if is_of_use else None
