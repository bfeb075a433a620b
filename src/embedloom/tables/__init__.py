"""Tables: a key index, named columns, and the rules by which keys come and go."""

from embedloom.tables.buckets import NUM_BUCKETS, buckets_of, owned_buckets
from embedloom.tables.columns import Column
from embedloom.tables.store import Store
from embedloom.tables.table import Table

__all__ = ["NUM_BUCKETS", "Column", "Store", "Table", "buckets_of", "owned_buckets"]
