"""A new run chooses which columns and pairs its model counts, and keeps that in its config."""

import dataclasses
import logging
from typing import Any

from embedloom.data import Batch, Dataset, Schema
from embedloom.data.batch import concatenate
from embedloom.distributed.collectives import world
from embedloom.models.crosses import choose_crosses, find_balanced, sample_rows
from embedloom.models.loom import LoomConfig
from embedloom.ranking.config import RankingConfig
from embedloom.training.devices import equal_share

log = logging.getLogger(__name__)


def with_crosses(config: RankingConfig, data: Dataset) -> RankingConfig:
    """Fill in `model.crosses` and `model.uncounted`, and show the choice. All ranks call this.

    Args:
        config: The run's config. It stays as it is if both are set, or the model has no counts.
        data: The training rows, without any that are held out.
    """
    model, schema = config.model.architecture, data.schema
    if not isinstance(model, LoomConfig) or not model.counts:
        return config
    if model.crosses is not None and model.uncounted is not None:
        return config
    rows = sample_rows(schema)
    with data.batches(rows, seed=config.seed, stop=1, training=True, share=equal_share) as own:
        shares = world().run_and_gather(lambda: _without_lists(next(own, None)))
    if shares[0] is None:  # Training will refuse data without rows.
        return config
    chosen = world().run_on_first(lambda: _choose(model, concatenate(shares), schema))
    return config.model_copy(update={"model": config.model.model_copy(update=chosen)})


def _choose(model: LoomConfig, sample: Batch, schema: Schema) -> dict[str, Any]:
    crosses, uncounted = model.crosses, model.uncounted
    if unknown := [name for name in uncounted or () if name not in schema.batch_names.ids]:
        log.warning("model.uncounted names %s, which is no id column", ", ".join(unknown))
    if crosses is None and model.max_crosses:
        crosses = choose_crosses(sample, schema, model.max_crosses)
        shown = ", ".join(map(":".join, crosses)) or "none, since none adds to its two columns"
        log.info("Pairs of columns to count (model.crosses): %s", shown)
    if uncounted is None and (uncounted := find_balanced(sample, schema)):
        why = "since sampling has given all their ids the same rate"
        log.info("Not counted, %s (model.uncounted): %s", why, ", ".join(uncounted))
    return {"crosses": crosses or [], "uncounted": uncounted}


def _without_lists(batch: Batch | None) -> Any:
    """Only ids are counted, so the lists need not be sent to the other ranks."""
    return None if batch is None else dataclasses.replace(batch, lists={}, list_weights={}).clone()
