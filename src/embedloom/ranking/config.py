"""The config of a run that trains a click model."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from embedloom.data import DataConfig
from embedloom.training.config import RunConfig, Section

Width = Annotated[int, Field(gt=0, le=65536)]


class ModelConfig(Section):
    """The network above the tables."""

    name: str = "dlrm"
    """dlrm, dcn (DCN-v2), or your own class as package.module:Class."""
    bottom: list[Width] = Field(default=[64])
    """DLRM: the hidden layers that the numbers go through, before a last one of `tables.dim`."""
    top: list[Width] = Field(default=[256, 128])
    """The hidden layers before the output."""
    cross_layers: Annotated[int, Field(gt=0, le=64)] = 2
    """DCN-v2: the number of cross layers."""
    cross_rank: Width = 64
    """DCN-v2: the rank of a cross layer's matrix."""
    options: dict[str, Any] = Field(default={})
    """Keyword arguments for your own class."""

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(r"dlrm|dcn|\w+(\.\w+)*:\w+", name):
            raise ValueError("it should be dlrm, dcn, or a class as package.module:Class")
        return name

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.options and ":" not in self.name:
            raise ValueError(f"options are for a class of your own, not for {self.name}")
        return self


class RankingConfig(RunConfig):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
