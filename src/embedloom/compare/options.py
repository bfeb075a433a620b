"""What to compare, and how closely."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

from embedloom.compare.steps import IntRanges
from embedloom.errors import InputError, listed

STAGES = ("start", "input", "lookup", "loss", "gradient", "update")
"""In causal order."""

_DEFAULTS = {
    torch.float64: (1e-9, 1e-8),
    torch.float32: (1e-5, 1e-4),
    torch.float16: (2e-3, 2e-4),
    torch.bfloat16: (2e-2, 1e-3),
}
_SMALL, _LARGE = 0.01, 10.0
"""Outside this range of scales, `atol` is proportional, so that small gradients are checked."""


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """The tolerances and filters of `compare`, which documents them."""

    rtol: float | None = None
    atol: float | None = None
    exact: bool = False
    any_dtype: bool = False
    steps: IntRanges | None = None
    ranks: IntRanges | None = None
    tables: Collection[str] | None = None
    stages: Collection[str] | None = None

    def __post_init__(self) -> None:
        for name, value in ("rtol", self.rtol), ("atol", self.atol):
            if value is not None and self.exact:
                raise InputError(f"an exact comparison takes no {name}")
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be finite and not negative, not {value}")
        for stage in self.stages or ():
            if stage not in STAGES:
                raise InputError(f"there is no stage {stage!r}; the stages are: {listed(STAGES)}")

    def tolerance(self, dtype: torch.dtype, scale: float) -> tuple[float, float]:
        """`rtol` and `atol` for an array, whose `scale` is usually its largest golden value."""
        if self.exact:
            return 0.0, 0.0
        rtol, atol = _DEFAULTS.get(dtype) or (2 * torch.finfo(dtype).eps, 0.0)
        atol *= min(1.0, scale / _SMALL) * max(1.0, scale / _LARGE)
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol

    def wants_step(self, step: int) -> bool:
        return self.steps is None or step in self.steps

    def wants_rank(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks

    def wants(self, stage: str, table: str | None = None) -> bool:
        """Whether to compare this table at this stage or, without a table, what belongs to none."""
        return self.wants_stage(stage) and self.wants_table(table)

    def wants_stage(self, stage: str) -> bool:
        return self.stages is None or stage in self.stages

    def wants_table(self, table: str | None) -> bool:
        return self.tables is None or table in self.tables

    def check_tables(self, known: Iterable[str]) -> None:
        """Raise `InputError` if the filter names a table that is not among these."""
        names = list(dict.fromkeys(known))
        for table in self.tables or ():
            if table not in names:
                raise InputError(f"neither run has a table {table!r}; they have: {listed(names)}")

    def __str__(self) -> str:
        given = [
            f"{name} {value:g}" if value is not None else f"default {name}"
            for name, value in (("rtol", self.rtol), ("atol", self.atol))
        ]
        both_default = self.rtol is None and self.atol is None
        words = ["exact"] if self.exact else ["default tolerances"] if both_default else given
        words += ["any dtype"] if self.any_dtype else []
        words += [f"steps {self.steps}"] if self.steps is not None else []
        words += [f"ranks {self.ranks}"] if self.ranks is not None else []
        words += [f"tables {listed(self.tables)}"] if self.tables is not None else []
        words += [f"stages {listed(self.stages)}"] if self.stages is not None else []
        return "; ".join(words)
