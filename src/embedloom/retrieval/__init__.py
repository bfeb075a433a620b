"""Retrieval: from a log of interactions to each user's top items. See docs/retrieval.md."""

from typing import TYPE_CHECKING, Any

from embedloom.retrieval.retriever import Result, Retriever

__all__ = ["Result", "Retriever", "fit"]

if TYPE_CHECKING:
    from embedloom.retrieval.training import fit
else:

    def __getattr__(name: str) -> Any:
        """Import `fit` on first use, so that serving loads no trainer."""
        if name != "fit":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from embedloom.retrieval.training import fit

        return fit
