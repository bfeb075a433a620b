"""Exports: a model's weights for inference only, read in place. See docs/reference/formats.md.

Nothing here knows what kind of model an export holds.
"""

from embedloom.checkpoint.export.folder import Checkpoint, Export, Weights, is_export, write_export
from embedloom.checkpoint.export.layout import RowType, TableSource
from embedloom.checkpoint.export.store import Store, is_store
from embedloom.checkpoint.export.tables import ExportedTables

__all__ = [
    "Checkpoint",
    "Export",
    "ExportedTables",
    "RowType",
    "Store",
    "TableSource",
    "Weights",
    "is_export",
    "is_store",
    "write_export",
]
