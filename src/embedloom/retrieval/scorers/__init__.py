"""Networks that score nodes for a user."""

from embedloom.retrieval.config import ModelConfig
from embedloom.retrieval.scorers.base import Candidates, Scorer
from embedloom.retrieval.scorers.recurrent import RecurrentScorer
from embedloom.retrieval.scorers.window import WindowScorer

__all__ = ["Candidates", "Scorer", "build_scorer"]


def build_scorer(config: ModelConfig, dim: int, attributes: int, features: int) -> Scorer:
    """`attributes` and `features` are the widths of what describes an item and a user."""
    kind = RecurrentScorer if config.scorer == "recurrent" else WindowScorer
    return kind(config, dim, attributes, features)
