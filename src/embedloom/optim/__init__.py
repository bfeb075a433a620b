"""Optimizers for tables. Each updates only the rows that have a gradient."""

from embedloom.optim.base import SparseOptimizer
from embedloom.optim.combined import combine
from embedloom.optim.rules import FTRL, SGD, Adagrad, Adam, AdamW, RowWiseAdagrad

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "RowWiseAdagrad",
    "SparseOptimizer",
    "combine",
]
