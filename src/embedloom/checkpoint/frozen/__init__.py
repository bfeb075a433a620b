"""Exports: a model's weights for inference only, read in place. docs/serving.md has the format.

Nothing here knows what kind of model it holds.
"""

from embedloom.checkpoint.frozen.folder import Export, is_export, write_export
from embedloom.checkpoint.frozen.layout import RowType
from embedloom.checkpoint.frozen.sources import Checkpoint, Weights
from embedloom.checkpoint.frozen.tables import FrozenTables

__all__ = [
    "Checkpoint",
    "Export",
    "FrozenTables",
    "RowType",
    "Weights",
    "is_export",
    "write_export",
]
