"""Ranking models, and the runs that train and evaluate them."""

import importlib
from typing import TYPE_CHECKING, Any

from embedloom.models.dcn import DCNv2
from embedloom.models.dlrm import DLRM
from embedloom.models.features import Features
from embedloom.models.loom import Loom
from embedloom.ranking.config import RankingConfig

__all__ = ["DLRM", "DCNv2", "Features", "Loom", "RankingConfig", "evaluate", "follow", "train"]

# Loaded on first use, so that serving can open a model without importing the trainer.
if TYPE_CHECKING:
    from embedloom.ranking.following import follow
    from embedloom.ranking.runs import evaluate, train
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "following" if name == "follow" else "runs"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
