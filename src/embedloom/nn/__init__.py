"""The tables as `torch.nn` modules."""

from embedloom.nn.anchors import table_behind
from embedloom.nn.clock import set_time
from embedloom.nn.counts import LabelCounts
from embedloom.nn.embedding import Embedding, EmbeddingBag, EmbeddingCollection
from embedloom.nn.module import (
    TableModule,
    TableOptions,
    dense_state_dict,
    load_dense_state_dict,
    tables_of,
)
from embedloom.nn.parallel import is_parallel

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "LabelCounts",
    "TableModule",
    "TableOptions",
    "dense_state_dict",
    "is_parallel",
    "load_dense_state_dict",
    "set_time",
    "table_behind",
    "tables_of",
]
