"""From files and tables to batches of numbers and keys, and from results back to files."""

from embedloom.data.batch import Batch
from embedloom.data.config import ColumnConfig, DataConfig, LabelConfig, ReadConfig
from embedloom.data.inference import infer_schema
from embedloom.data.loader import Dataset
from embedloom.data.requests import to_batch
from embedloom.data.schema import Column, Feature, Label, Schema
from embedloom.data.sources import Data, DataSource, Paths, find_files, open_source
from embedloom.data.writers import open_writer

__all__ = [
    "Batch",
    "Column",
    "ColumnConfig",
    "Data",
    "DataConfig",
    "DataSource",
    "Dataset",
    "Feature",
    "Label",
    "LabelConfig",
    "Paths",
    "ReadConfig",
    "Schema",
    "find_files",
    "infer_schema",
    "open_source",
    "open_writer",
    "to_batch",
]
