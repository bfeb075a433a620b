"""What the trainer needs to know about a model, its data and its metrics."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

from torch import Tensor, nn

from embedloom.models.metrics import Metrics
from embedloom.nn.pipeline import Lookups
from embedloom.training.state import Evaluation


class Rows(Protocol):
    """A rank's share of a global batch, or a slice of that."""

    global_rows: int

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice) -> Self: ...
    def clone(self) -> Self: ...

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Return the rows with `change` applied to the tensors that go to the model's device."""


class Source(Protocol):
    """Global batches, which are the same on any number of ranks. `data.Dataset` is one."""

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
        """Open an iterator of `Rows`, from batch `start` to the end of the epoch."""

    def estimate_rows(self, training: bool = ...) -> int: ...
    def fingerprint(self) -> str: ...
    def matches(self, stored: str) -> bool: ...


class Feed(Protocol):
    """The rows of a stream, which only the first rank reads. `data.feed.Feed` is one."""

    read_events: int
    bad_events: int

    @property
    def lost_events(self) -> int: ...

    def take(self, least: int, most: int) -> Any:
        """Return the next `Rows` for all ranks, or None if too few have come after a short wait."""

    def share(self, rows: Any, share: Callable[[int], tuple[int, int]]) -> Any:
        """Return this rank's part of a global batch, as the task takes it."""

    def for_training(self, rows: Any, seed: Sequence[int]) -> Any:
        """Return those of a global batch's rows that are learned from."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any], *, may_differ: bool = ...) -> None: ...


class Task(Protocol):
    """A model with its loss and its metrics."""

    model: nn.Module
    objective: str
    """The metric that picks the best checkpoint."""
    higher_is_better: bool
    """The direction of `objective`."""
    knows_lookups: bool
    """Whether `lookups` can say exactly which ids `loss` will look up."""

    def begin_step(self, batch: Any) -> None:
        """Called once per training step on every rank, with its whole share on the host."""

    def lookups(self, batch: Any) -> Lookups:
        """Return the lookups that `loss` will make for the batch, if `knows_lookups`."""

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the loss summed over the batch's rows. The batch may be empty."""

    def new_metrics(self) -> Metrics:
        """Return empty metrics, at the start of an evaluation."""

    def eval_step(self, model: nn.Module, batch: Any, metrics: Any) -> None:
        """Score the batch and add it to `metrics`."""

    def label_sum(self, batch: Any) -> float:
        """Return the sum of the labels of a share on the host, or 0 if the task has none."""

    def find_fault(self, new: Evaluation, earlier: Evaluation | None) -> str | None:
        """Say why a model is clearly worse than an earlier one, or return None if it is not.

        With no `earlier` model, only one that has diverged is at fault.
        """

    def find_shift(self, before: Evaluation, after: Evaluation, factor: float) -> str | None:
        """Say why new rows contradict what a model has learned, or return None if they do not.

        Args:
            before: The model's evaluation on the rows that it knew.
            after: That on the new rows, before it has learned from them.
            factor: By how much a label's mean may move.
        """
