"""The few collectives that the loop needs. On one rank they cost nothing."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(values: Sequence[float]) -> list[list[float]]:
    """For each of the values, every rank's, in order of rank."""
    if count() == 1:
        return [[value] for value in values]
    gathered = torch.empty(count(), len(values), dtype=torch.float64)
    sent = torch.tensor(values, dtype=torch.float64).repeat(count(), 1)
    dist.all_to_all_single(gathered, sent)  # one hop, where gloo's all_gather goes round a ring
    return gathered.T.tolist()


def total(values: Sequence[float]) -> list[float]:
    return [sum(column) for column in gather(values)]


def from_rank(source: int, value: T) -> T:
    if count() == 1:
        return value
    box: list[Any] = [value]
    dist.broadcast_object_list(box, source)
    return box[0]


def from_each(value: T) -> Iterator[T]:
    """Every rank's value, one at a time. All ranks must read to the end."""
    return (from_rank(source, value) for source in range(count()))


def barrier() -> None:
    if count() > 1:
        dist.barrier()
