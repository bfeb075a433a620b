"""Initializers for a table's `init` argument."""

from embedloom.tables.initializers import (
    Constant,
    Normal,
    TruncatedNormal,
    Uniform,
    VarianceScaling,
)

__all__ = ["Constant", "Normal", "TruncatedNormal", "Uniform", "VarianceScaling"]
