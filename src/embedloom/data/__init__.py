"""From files as users have them to batches of numbers and keys, and back to files."""

from embedloom.data.batch import Batch
from embedloom.data.config import ColumnConfig, DataConfig
from embedloom.data.dataset import Dataset
from embedloom.data.files import Paths, find_files
from embedloom.data.infer import infer_schema
from embedloom.data.memory import to_batch
from embedloom.data.schema import Column, Feature, Schema
from embedloom.data.writers import open_writer

__all__ = [
    "Batch",
    "Column",
    "ColumnConfig",
    "DataConfig",
    "Dataset",
    "Feature",
    "Paths",
    "Schema",
    "find_files",
    "infer_schema",
    "open_writer",
    "to_batch",
]
