"""Notices when a copy of a model is averaged over `parameters()`, which hold no rows.

That is so for a table that was not converted. Its copy would go on reading the rows that it was
copied with, beside dense weights that have moved on.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.nn.anchors import RAW_TENSOR
from embedloom.tables import Table

HOW_TO_AVERAGE = (
    "To average a model, keep average = copy.deepcopy(model) and call "
    "el.update_average(average, model, share). To copy one, use load_state_dict()"
)


class Original(weakref.ref[Table]):
    """A weak reference to a table. A deep copy keeps it, and a saved file leaves it out."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Original":
        return self


class _CopiedAnchor(torch.nn.Parameter):
    """An empty parameter whose version also counts the changes that go through `data`."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.dtype, value.device) == (self.dtype, self.device):  # Not a cast or a move.
            torch.autograd.graph.increment_version(self)
        RAW_TENSOR.data.__set__(self, value)


class CopiedTable:
    """A deep copy of a table that has no `weight`, and how far it had come at the time."""

    def __init__(self, table: Table, original: Original) -> None:
        table.anchor.__class__ = _CopiedAnchor
        self.table, self.original = table, original
        self.version, self.progress = table.anchor._version, (table.clock, table.assignments)

    def check(self) -> None:
        """Raise `InputError` if its parameter was changed, and only its original's rows were."""
        table = self.table
        if table.anchor._version == self.version or table.optimizers:
            return
        original = self.original()
        if original is None or original.clock == table.clock or not original.anchor.requires_grad:
            return
        if (table.clock, table.assignments) == self.progress:
            raise InputError(
                f"table {table.name!r} is a copy whose rows are not in parameters(), so copying or "
                f"averaging those has skipped them. {HOW_TO_AVERAGE}"
            )
