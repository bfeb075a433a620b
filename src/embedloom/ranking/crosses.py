"""A new run chooses the pairs of columns that its model counts, and keeps them in its config."""

import dataclasses
import logging

from embedloom.data import Batch, Dataset
from embedloom.data.batch import concatenate
from embedloom.distributed.collectives import world
from embedloom.models.crosses import choose_crosses, sample_rows
from embedloom.models.loom import LoomConfig
from embedloom.ranking.config import RankingConfig
from embedloom.training.devices import equal_share

log = logging.getLogger(__name__)


def with_crosses(config: RankingConfig, data: Dataset) -> RankingConfig:
    """Fill in `model.crosses` and show the choice, if the model needs one. All ranks call this.

    Args:
        config: The run's config.
        data: The training rows, without any that are held out.
    """
    model = config.model.architecture
    if not isinstance(model, LoomConfig) or not model.counts or model.crosses is not None:
        return config
    crosses = []
    if model.max_crosses and len(data.schema.id_features) > 1:
        rows = sample_rows(data.schema)
        with data.batches(rows, seed=config.seed, stop=1, training=True, share=equal_share) as own:
            shares = world().run_and_gather(lambda: _without_lists(next(own, None)))
        if shares[0] is not None:
            sample = concatenate([share for share in shares if share is not None])
            crosses = world().run_on_first(
                lambda: choose_crosses(sample, data.schema, model.max_crosses)
            )
        shown = ", ".join(map(":".join, crosses)) or "none, since no pair adds to its two columns"
        log.info("Pairs of columns to count (model.crosses): %s", shown)
    return config.model_copy(update={"model": config.model.model_copy(update={"crosses": crosses})})


def _without_lists(batch: Batch | None) -> Batch | None:
    """Only ids are paired, so the lists need not be sent to the other ranks."""
    return None if batch is None else dataclasses.replace(batch, lists={}, list_weights={}).clone()
