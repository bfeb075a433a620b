"""From a config to a model."""

import importlib
import inspect
import sys
from typing import Any

import torch
from torch import nn

from embedloom.data import Schema
from embedloom.errors import InputError
from embedloom.ranking.config import RankingConfig
from embedloom.ranking.dcn import DCNv2
from embedloom.ranking.dlrm import DLRM
from embedloom.ranking.features import Features


def build_model(schema: Schema, config: RankingConfig) -> nn.Module:
    """A module from a `Batch` to one logit per row. The seed decides its starting weights."""
    model = config.model
    features = Features(schema, config.tables, config.seed)
    torch.default_generator.manual_seed(config.seed)
    if model.name == "dlrm":
        return DLRM(features, bottom=model.bottom, top=model.top)
    if model.name == "dcn":
        return DCNv2(
            features, cross_layers=model.cross_layers, cross_rank=model.cross_rank, top=model.top
        )
    own_class = _import_class(model.name)
    try:
        inspect.signature(own_class).bind(features, **model.options)
    except TypeError as error:
        raise InputError(f"{model.name} must take (features, **model.options): {error}") from None
    return own_class(features, **model.options)


def _import_class(path: str) -> Any:
    module_name, _, class_name = path.partition(":")
    if "" not in sys.path:
        sys.path.append("")  # the current folder, after everything that is installed
    try:
        found = getattr(importlib.import_module(module_name), class_name, None)
    except ImportError as error:
        raise InputError(f"model.name: cannot import {module_name}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"model.name: {module_name} has no torch.nn.Module class {class_name}")
    return found
