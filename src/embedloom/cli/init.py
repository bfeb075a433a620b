from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.shared import DataPaths, Overrides
from embedloom.errors import InputError


def init(
    data: DataPaths,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it.")] = Path(
        "embedloom.toml"
    ),
    overrides: Overrides = None,
) -> None:
    """Write a commented config for your data, to edit and pass to `train --config`."""
    if out.exists():
        raise InputError(f"{out} already exists. Choose another --out")

    from embedloom.data import infer_schema
    from embedloom.ranking import RankingConfig
    from embedloom.ranking.template import commented_config
    from embedloom.training.settings import load_config

    config = load_config(RankingConfig, [], overrides or ())
    out.write_text(commented_config(config, infer_schema(data, config.data)), encoding="utf-8")
    print(f"Wrote {out}")
