"""Interactions, feature tables and requests, read through `embedloom.data`."""

from embedloom.retrieval.inputs.features import (
    NO_COLUMNS,
    FeatureTable,
    read_feature_table,
    read_item_list,
    read_new_items,
)
from embedloom.retrieval.inputs.interactions import Interactions, read_interactions
from embedloom.retrieval.inputs.requests import RequestReader, Requests
from embedloom.retrieval.inputs.table import (
    InputTable,
    InteractionsConfig,
    keys_of,
    original_ids,
    refuse_duplicates,
    seconds_of,
)

__all__ = [
    "NO_COLUMNS",
    "FeatureTable",
    "InputTable",
    "Interactions",
    "InteractionsConfig",
    "RequestReader",
    "Requests",
    "keys_of",
    "original_ids",
    "read_feature_table",
    "read_interactions",
    "read_item_list",
    "read_new_items",
    "refuse_duplicates",
    "seconds_of",
]
