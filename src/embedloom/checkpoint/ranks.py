"""Steps of a save or load that succeed on every rank, or fail on every rank."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from embedloom.checkpoint.files import explained
from embedloom.errors import InputError
from embedloom.nn import is_parallel

Result = TypeVar("Result")


class Ranks:
    """Those that share a model. One that was not parallelized is this process's alone."""

    def __init__(self, model: nn.Module, action: str) -> None:
        shared = dist.is_initialized() and is_parallel(model)
        self.rank = dist.get_rank() if shared else 0
        self.count = dist.get_world_size() if shared else 1
        self._action = action

    def each(self, step: Callable[[], Result]) -> Result:
        """Run a step on every rank, and keep the result here."""
        results: list[Result] = []
        self.gather(lambda: results.append(step()))
        return results[0]

    def first(self, step: Callable[[], Result]) -> Result:
        """Run a step on rank 0, and give all ranks the result."""
        results: list[Any] = self.gather(step if self.rank == 0 else lambda: None)
        return results[0]

    def gather(self, step: Callable[[], Result]) -> list[Result]:
        """Run a step on every rank, and give all ranks all results."""
        try:
            with explained(self._action):
                result = step()
        except Exception as error:
            known = isinstance(error, InputError)
            self._exchange(InputError(str(error)) if known else RuntimeError(repr(error)))
            raise
        outcomes = self._exchange(result)
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, Exception):
                raise type(outcome)(f"{outcome} (on rank {rank})")
        return outcomes

    def _exchange(self, outcome: Any) -> list[Any]:
        outcomes = [outcome] * self.count
        if self.count > 1:
            dist.all_gather_object(outcomes, outcome)
        return outcomes
