"""From the `[tables]` section of a config to the arguments of each table."""

from collections.abc import Iterable
from typing import Any

import torch

from embedloom import init
from embedloom.nn.module import TableOptions
from embedloom.training.config import TablesConfig, TableSettings

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def table_options(config: TablesConfig, names: Iterable[str], seed: int) -> dict[str, TableOptions]:
    """What `EmbeddingCollection` takes under this name."""
    start = init.Normal(std=0.01) if config.init == "normal" else init.VarianceScaling()
    defaults = TableSettings().model_dump()
    options: dict[str, Any] = {}
    for name, settings in config.by_table(dict.fromkeys(names)).items():
        chosen = {key: value for key, value in settings.items() if value != defaults[key]}
        options[name] = chosen | {"seed": seed, "init": start, "dtype": _DTYPES[settings["dtype"]]}
    return options
