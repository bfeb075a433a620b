"""What each input of a layer stands for, so that its weights can follow a change of columns."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from torch import nn

from embedloom.models.features import Features
from embedloom.models.histories import SUMMARY_WIDTH

Layout = list[tuple[str, Hashable, int]]
"""For each place along an axis: the kind of input that it is part of, its name, and which part."""

SMALL = "vector", "dot"
"""The kinds of input that are near 0 for a new column, since its rows start small."""


def places(kind: str, widths: Mapping[Any, int] | Iterable[Hashable], width: int = 1) -> Layout:
    """Return the layout of some things end to end, each with its own width or all with `width`."""
    sizes = widths if isinstance(widths, Mapping) else dict.fromkeys(widths, width)
    return [(kind, name, part) for name, size in sizes.items() for part in range(size)]


def numbers(features: Features) -> Layout:
    """Return the layout of `batch.numbers`."""
    return places("number", features.schema.batch_names.numbers)


def flat(features: Features) -> Layout:
    """Return the layout of `features.flat`."""
    return numbers(features) + places("vector", features.dims)


def summaries(features: Features) -> Layout:
    """Return the layout of the summaries that `attend` gives."""
    return places("summary", list(features.histories), SUMMARY_WIDTH)


def layouts_of(model: nn.Module) -> list[Layout]:
    """Return the layouts that a model's weights may have along an axis.

    These are the usual ways to put features end to end. A model that has others returns them from
    a method `layouts`.
    """
    layouts: list[Layout] = getattr(model, "layouts", list)()
    for features in (module for module in model.modules() if isinstance(module, Features)):
        stacked = places("vector", features.names, features.dim)
        layouts += [flat(features) + summaries(features), flat(features), numbers(features)]
        layouts += [stacked, places("feature", features.names)]
    return layouts
