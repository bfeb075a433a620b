"""A table as the tensors of a `state_dict`. For a sharded table, these are this rank's keys."""

import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.tables import Table

_COUNTERS = ("key", "count", "last_seen")
REQUIRED = {*_COUNTERS, "weight", "clock"}
NAMES = (*_COUNTERS, "weight", "clock", "now", *(f"waiting_{name}" for name in _COUNTERS))


def read(table: Table) -> dict[str, Tensor]:
    with table.lock:
        state = table.store.read() | {"clock": torch.tensor(table.clock)}
        if table.limits.ttl_seconds:
            state["now"] = torch.tensor(table.now)
        if table.waiting is not None:
            state |= {f"waiting_{name}": part for name, part in table.waiting.read().items()}
    return state


def write(table: Table, state: dict[str, Tensor]) -> None:
    """Replace the table's rows. A sharded table takes the keys that it owns out of a whole one."""
    rows = _owned(table, {name: state[name] for name in (*_COUNTERS, "weight")})
    none = state["key"].new_empty(0)
    waiting = _owned(table, {name: state.get(f"waiting_{name}", none) for name in _COUNTERS})
    with table.lock:
        table.discard_gradients()
        table.store.write(rows)
        if table.waiting is not None:
            table.waiting.write(waiting)
        table.restore_clocks(int(state["clock"]), int(state["now"]) if "now" in state else None)


def _owned(table: Table, columns: dict[str, Tensor]) -> dict[str, Tensor]:
    keys = columns["key"]
    if keys.dtype != torch.int64 or keys.dim() != 1 or len(keys.unique()) != len(keys):
        raise InputError(f"table {table.name!r}: the keys must be distinct int64 in one dimension")
    for name, values in columns.items():
        shape = (len(keys), *table.store.columns[name].shape)
        if values.shape != shape:
            raise InputError(
                f"table {table.name!r}: {name} has shape {tuple(values.shape)}, expected {shape}"
            )
    if table.ranks.world == 1:
        return columns
    mine = table.owns(keys)
    return {name: values[mine] for name, values in columns.items()}
