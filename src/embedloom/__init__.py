"""Embedding tables for PyTorch that take any int64, never collide and need no size."""

import importlib
from typing import TYPE_CHECKING, Any

from embedloom import forking  # noqa: F401  (registers a hook)

__version__ = "0.2.0"

# Loaded on first use, so that the command can answer `--help` without importing torch.
_HOMES = {
    "Embedding": "nn",
    "EmbeddingBag": "nn",
    "EmbeddingCollection": "nn",
    "InputError": "errors",
    "LabelCounts": "nn",
    "Predictor": "serving.predictor",
    "Ranker": "estimator",
    "async_save": "checkpoint",
    "clip_grad_norm_": "optim.clipping",
    "convert": "nn.conversion",
    "load": "checkpoint",
    "parallelize": "nn.parallel",
    "prefetch": "nn.prefetching",
    "read_table": "serving.export",
    "record": "compare",
    "revert": "nn.reverting",
    "save": "checkpoint",
    "set_time": "nn.clock",
    "to_keys": "keys",
    "update_average": "nn.averaging",
    "warm_start": "checkpoint",
}
_MODULES = ("init", "nn", "optim")
__all__ = sorted([*_HOMES, *_MODULES])

if TYPE_CHECKING:
    from embedloom import init as init
    from embedloom import nn as nn
    from embedloom import optim as optim
    from embedloom.checkpoint import async_save as async_save
    from embedloom.checkpoint import load as load
    from embedloom.checkpoint import save as save
    from embedloom.checkpoint import warm_start as warm_start
    from embedloom.compare import record as record
    from embedloom.errors import InputError as InputError
    from embedloom.estimator import Ranker as Ranker
    from embedloom.keys import to_keys as to_keys
    from embedloom.nn import Embedding as Embedding
    from embedloom.nn import EmbeddingBag as EmbeddingBag
    from embedloom.nn import EmbeddingCollection as EmbeddingCollection
    from embedloom.nn import LabelCounts as LabelCounts
    from embedloom.nn.averaging import update_average as update_average
    from embedloom.nn.clock import set_time as set_time
    from embedloom.nn.conversion import convert as convert
    from embedloom.nn.parallel import parallelize as parallelize
    from embedloom.nn.prefetching import prefetch as prefetch
    from embedloom.nn.reverting import revert as revert
    from embedloom.optim.clipping import clip_grad_norm_ as clip_grad_norm_
    from embedloom.serving.export import read_table as read_table
    from embedloom.serving.predictor import Predictor as Predictor
else:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"embedloom.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'embedloom' has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"embedloom.{_HOMES[name]}"), name
        )
        return value

    def __dir__() -> list[str]:
        return __all__
