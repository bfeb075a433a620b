"""The settings of a tree's model that follow its log, unless they are given."""

import logging
import math
from typing import Any

import numpy as np

from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.inputs import Interactions

log = logging.getLogger(__name__)

_SPARSE, _DENSE = 15, 200
"""Events per item at which the regularisation is strongest, and weakest."""
_EVENTS_FOR_LAYERS = 250_000, 750_000
_EVENTS_PER_USER_FOR_LAYERS = 10, 50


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
