"""Networks that score nodes for a user."""

from embedloom.retrieval.config import ScorerConfig
from embedloom.retrieval.scorers.base import Candidates, Scorer
from embedloom.retrieval.scorers.hstu import HSTUScorer
from embedloom.retrieval.scorers.recurrent import RecurrentScorer
from embedloom.retrieval.scorers.window import WindowScorer

__all__ = ["Candidates", "Scorer", "build_scorer"]

_SCORERS = {"hstu": HSTUScorer, "recurrent": RecurrentScorer, "window": WindowScorer}


def build_scorer(config: ScorerConfig, dim: int, attributes: int, features: int) -> Scorer:
    """Make the scorer that the config names.

    Args:
        config: The `[model]` section.
        dim: The length of a node's table row.
        attributes: The width of an item's encoded attributes.
        features: The width of a user's encoded features.
    """
    return _SCORERS[config.scorer](config, dim, attributes, features)
