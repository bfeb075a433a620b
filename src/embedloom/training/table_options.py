"""From the `[tables]` section of a config to the arguments of each table."""

from collections.abc import Iterable
from typing import Any

import torch

from embedloom import init
from embedloom.nn.module import TableOptions
from embedloom.training.config import TablesConfig

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def table_options(config: TablesConfig, names: Iterable[str], seed: int) -> dict[str, TableOptions]:
    """What `EmbeddingCollection` takes under this name."""
    start = init.Normal(std=0.01) if config.init == "normal" else init.VarianceScaling()
    options: dict[str, Any] = config.by_table(dict.fromkeys(names))
    for own in options.values():
        own.update(seed=seed, init=start, dtype=_DTYPES[own["dtype"]])
    return options
