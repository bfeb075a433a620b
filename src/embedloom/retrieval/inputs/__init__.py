"""Interactions, feature tables and requests, read through `embedloom.data`."""

from collections.abc import Sequence

from embedloom.data import Paths
from embedloom.retrieval.inputs.config import InteractionsConfig
from embedloom.retrieval.inputs.described import NO_COLUMNS, read_new_items, refuse_duplicates
from embedloom.retrieval.inputs.described import Described as FeatureTable
from embedloom.retrieval.inputs.described import read_described as read_feature_table
from embedloom.retrieval.inputs.files import Files as InputTable
from embedloom.retrieval.inputs.files import keys_of
from embedloom.retrieval.inputs.files import own_ids as original_ids
from embedloom.retrieval.inputs.log import Log as Interactions
from embedloom.retrieval.inputs.log import read_log
from embedloom.retrieval.inputs.requests import RequestReader, Requests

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
    "read_new_items",
    "refuse_duplicates",
]


def read_interactions(
    data: Paths, config: InteractionsConfig, keep: Sequence[str] = ()
) -> Interactions:
    return read_log(InputTable(data, config), keep)
