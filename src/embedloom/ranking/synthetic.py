"""A made-up click log, for the demo."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from embedloom.data import open_writer

_USERS, _ITEMS, _TASTES = 5000, 2000, 4


def write_click_log(path: Path, rows: int, seed: int) -> None:
    """Write `click_log(rows, seed)` to a file."""
    with open_writer(path) as writer:
        writer.write(click_log(rows, seed))


def click_log(rows: int, seed: int, users: int = _USERS) -> pa.Table:
    """Logs of different seeds share their users and items, so one can test what another taught."""
    world, log = np.random.default_rng(0), np.random.default_rng([1, seed])
    user_ids, item_ids = (world.integers(-(2**63), 2**63, count) for count in (users, _ITEMS))
    tastes, traits = (world.normal(size=(count, _TASTES)) for count in (users, _ITEMS))
    keenness, appeal = world.normal(size=users), world.normal(size=_ITEMS)
    prices = world.lognormal(3, 1, _ITEMS).round(2)

    user, item = ((count * log.random(rows) ** 3).astype(int) for count in (users, _ITEMS))
    on_phone = log.random(rows) < 0.6
    logit = keenness[user] + appeal[item] + 0.5 * (tastes[user] * traits[item]).sum(axis=1)
    logit += 0.4 * on_phone - 0.4 * np.log(prices[item])
    columns = {
        "click": (log.logistic(size=rows) < logit).astype(np.int8),
        "user_id": user_ids[user],
        "item_id": item_ids[item],
        "device": np.where(on_phone, "phone", "desktop"),
        "price": prices[item],
    }
    return pa.table(columns)
