"""The tables as `torch.nn` modules."""

from embedloom.nn.collection import EmbeddingCollection
from embedloom.nn.embedding import Embedding, EmbeddingBag
from embedloom.nn.module import TableModule
from embedloom.nn.parallel import is_parallel
from embedloom.nn.traversal import dense_state_dict, load_dense_state_dict, tables_of

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "TableModule",
    "dense_state_dict",
    "is_parallel",
    "load_dense_state_dict",
    "tables_of",
]
