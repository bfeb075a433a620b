"""Tree retrieval (TDM): from a log to each user's top items. docs/retrieval.md is the manual."""

from embedloom.retrieval.retriever import Result, Retriever
from embedloom.retrieval.training import fit

__all__ = ["Result", "Retriever", "fit"]
