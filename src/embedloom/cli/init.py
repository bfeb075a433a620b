from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.shared import PATH_HELP, Overrides
from embedloom.errors import InputError

_RECIPES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("recipes/*.toml"))}


def init(
    data: Annotated[list[str] | None, typer.Option(metavar="PATH", help=PATH_HELP)] = None,
    recipe: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Start from one of: {', '.join(_RECIPES)}.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it.")] = Path(
        "embedloom.toml"
    ),
    overrides: Overrides = None,
) -> None:
    """Write a config to edit and pass to `train --config`.

    With --data, every key is explained and your columns are filled in.
    """
    if recipe is not None and recipe not in _RECIPES:
        raise InputError(f"there is no recipe {recipe!r}. There are: {', '.join(_RECIPES)}")
    recipes = [_RECIPES[recipe]] if recipe else []
    if not data and (overrides or not recipes):
        raise InputError("--set goes with --data" if recipes else "init needs --data or --recipe")

    from embedloom import storage

    with storage.atomic_file(out) as staged:
        if out.exists():
            raise InputError(f"{out} already exists. Choose another --out")
        text = (
            _config_for(data, recipes, overrides or []) if data else recipes[0].read_text("utf-8")
        )
        with storage.explained(f"write {out}"):
            staged.write_text(text, encoding="utf-8")
    print(f"Wrote {out}")


def _config_for(data: list[str], recipes: list[Path], overrides: list[str]) -> str:
    from embedloom.data import infer_schema
    from embedloom.ranking.config import RankingConfig, commented_config
    from embedloom.training.settings import load_config

    config = load_config(RankingConfig, recipes, overrides)
    return commented_config(config, infer_schema(data, config.data))
