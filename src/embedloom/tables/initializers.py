"""How new rows are drawn. A row depends only on the table's seed and name and on its key."""

import abc
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from embedloom.errors import InputError
from embedloom.kernels import layout

_WITHIN_TWO_SIGMA = 0.9544997361036416
_STD_WITHIN_TWO_SIGMA = 0.8796256610342398


class Distribution(NamedTuple):
    """`center + scale * x`, where x is uniform in (-1, 1) or the middle of a standard normal."""

    distribution: int
    center: float
    scale: float
    coverage: float = 1.0


class Initializer(abc.ABC):
    """The base of the classes in `embedloom.init`."""

    @abc.abstractmethod
    def draw(self, dim: int) -> Distribution:
        """Return the distribution of the elements of a row of this dim."""

    def __post_init__(self) -> None:
        draw = self.draw(1)
        if not (math.isfinite(draw.center) and 0 <= draw.scale < math.inf):
            raise InputError(f"{self} needs finite values and a spread that is not negative")


@dataclass(frozen=True, kw_only=True)
class Normal(Initializer):
    """The normal distribution with this mean and standard deviation."""

    mean: float = 0.0
    std: float = 0.01

    def draw(self, dim: int) -> Distribution:
        return Distribution(layout.NORMAL, self.mean, self.std)


@dataclass(frozen=True, kw_only=True)
class TruncatedNormal(Initializer):
    """The part of `Normal(mean, std)` that lies within two `std` of the mean."""

    mean: float = 0.0
    std: float = 0.01

    def draw(self, dim: int) -> Distribution:
        # The quantile is approximate, so stop just short of the bound that it must not cross.
        return Distribution(layout.NORMAL, self.mean, self.std, _WITHIN_TWO_SIGMA - 1e-4)


@dataclass(frozen=True)
class Uniform(Initializer):
    """The uniform distribution from `low` to `high`."""

    low: float = -0.01
    high: float = 0.01

    def draw(self, dim: int) -> Distribution:
        return Distribution(layout.UNIFORM, (self.low + self.high) / 2, (self.high - self.low) / 2)


@dataclass(frozen=True)
class Constant(Initializer):
    """Every element is `value`."""

    value: float = 0.0

    def draw(self, dim: int) -> Distribution:
        return Distribution(layout.UNIFORM, self.value, 0.0)


@dataclass(frozen=True)
class VarianceScaling(Initializer):
    """Variance `scale / dim`. A table has no row count, so its fan in and fan out are both dim."""

    scale: float = 1.0
    distribution: Literal["normal", "truncated_normal", "uniform"] = "normal"

    def draw(self, dim: int) -> Distribution:
        if not self.scale >= 0:
            raise InputError(f"{self} needs a scale that is not negative")
        std = math.sqrt(self.scale / dim)
        match self.distribution:
            case "normal":
                return Normal(std=std).draw(dim)
            case "truncated_normal":
                return TruncatedNormal(std=std / _STD_WITHIN_TWO_SIGMA).draw(dim)
            case "uniform":
                return Uniform(-std * math.sqrt(3), std * math.sqrt(3)).draw(dim)
        raise InputError(f"{self}: distribution must be normal, truncated_normal or uniform")
