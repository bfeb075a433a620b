"""Embedding tables: hash tables of rows, and the rules by which keys come and go."""

from embedloom.tables.backend import Backend, LocalBackend
from embedloom.tables.columns import PagedColumn
from embedloom.tables.gradients import ready_gradients
from embedloom.tables.group import TableGroup
from embedloom.tables.hash_table import HashTable
from embedloom.tables.keys import NUM_BUCKETS, as_keys, buckets_of, owned_buckets, owners_of
from embedloom.tables.rows import STALE, FetchedRows, addresses_in, copy_vectors
from embedloom.tables.state import Limits, Stats, TableState
from embedloom.tables.table import Table

__all__ = [
    "NUM_BUCKETS",
    "STALE",
    "Backend",
    "FetchedRows",
    "HashTable",
    "Limits",
    "LocalBackend",
    "PagedColumn",
    "Stats",
    "Table",
    "TableGroup",
    "TableState",
    "addresses_in",
    "as_keys",
    "buckets_of",
    "copy_vectors",
    "owned_buckets",
    "owners_of",
    "ready_gradients",
]
