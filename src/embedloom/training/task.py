"""What the loop needs to know about the thing that it trains."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

from torch import Tensor, nn


class Rows(Protocol):
    """A rank's share of a global batch, or a slice of that."""

    global_rows: int

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice) -> Self: ...
    def clone(self) -> Self: ...

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """With `change` applied to the tensors that belong on the model's device."""


class Source(Protocol):
    """Global batches, which do not depend on who shares them. `embedloom.data.Dataset` is one."""

    @property
    def skipped_rows(self) -> int: ...

    def batches(
        self,
        batch_size: int,
        *,
        epoch: int = ...,
        seed: int = ...,
        start: int = ...,
        training: bool = ...,
        share: Callable[[int], tuple[int, int]] = ...,
    ) -> AbstractContextManager[Any]:
        """An iterator of `Rows`, from batch `start` to the epoch's end."""

    def estimate_rows(self, training: bool = ...) -> int: ...
    def fingerprint(self) -> str: ...


class Metrics(Protocol):
    def merge(self, other: Self) -> None: ...
    def compute(self) -> dict[str, Any]: ...


class Task(Protocol):
    """The methods are handed `model` as it must be called: on several ranks, wrapped."""

    model: nn.Module
    objective: str
    """The metric that picks the best checkpoint. More is better."""

    def begin_step(self, batch: Any) -> None:
        """Called once in each step on every rank, with its whole share on the host."""

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The sum over the batch's rows, of which there may be none."""

    def new_metrics(self) -> Metrics: ...

    def measure(self, model: nn.Module, batch: Any, metrics: Any) -> None:
        """Add the batch to `metrics`."""
