"""The train step: forward and backward over a global batch, and how gradients come together."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor

from embedloom.distributed.collectives import world
from embedloom.kernels.transfers import request
from embedloom.training.config import RunConfig
from embedloom.training.devices import Replica, open_replica
from embedloom.training.task import Rows, Task


class TrainStep:
    """Each rank computes its share of the batch in one piece, and DDP averages the gradients."""

    def __init__(self, task: Task, replica: Replica, seed: int) -> None:
        self.replica = replica
        self._task, self._seed = task, seed
        self._rank, self._ranks = world().rank, world().size

    def backward(self, batch: Rows, step: int, weight: float = 1.0) -> float:
        """Compute the gradients of the global batch's mean loss.

        Args:
            batch: This rank's share, on the device.
            step: The number of steps taken so far.
            weight: A factor on the gradients.

        Returns:
            This rank's term of the mean loss. The ranks' terms add up to it.
        """
        # Gradients are averaged over ranks, and shares may differ in size.
        loss = self._loss(batch, step, self._rank) * (self._ranks / batch.global_rows)
        value = request(loss.detach())  # A GPU is still busy with backward when it is read.
        (loss if weight == 1 else weight * loss).backward()
        return value().item() / self._ranks

    def _loss(self, rows: Rows, step: int, index: int) -> Tensor:
        # Seeding each step makes dropout the same in a resumed run.
        seed, replica = hash((self._seed, step, index)), self.replica
        torch.default_generator.manual_seed(seed)
        if replica.device.type != "cpu":
            torch.get_device_module(replica.device).manual_seed(seed)
        with replica.autocast():
            return self._task.loss(replica.model, rows)


class DeterministicStep(TrainStep):
    """A step that gives the same bits on any number of ranks.

    A batch is always cut into the same slices, each is computed by one thread, and their gradients
    are added up from first to last. Ranks differ only in which slices they compute.
    """

    def __init__(self, task: Task, replica: Replica, seed: int) -> None:
        super().__init__(task, replica, seed)
        assert replica.backend is not None
        self._backend = replica.backend
        self._weights = [w for w in replica.model.parameters() if w.requires_grad and w.numel()]

    def backward(self, batch: Rows, step: int, weight: float = 1.0) -> float:
        terms = []
        with self._admitted(batch, step):
            for index, rows in self.replica.slices(batch):
                loss = self._loss(rows, step, index) / batch.global_rows
                (loss if weight == 1 else weight * loss).backward()
                terms.append([loss.detach(), *(own.grad for own in self._weights)])
                for own in self._weights:
                    own.grad = None
        self._backend.synchronize()
        loss, *gradients = self._sum_in_order(terms)
        for own, gradient in zip(self._weights, gradients, strict=True):
            own.grad = gradient
        return loss.item() if self._rank == 0 else 0.0

    def _admitted(self, batch: Rows, step: int) -> AbstractContextManager[None]:
        """Count and date the whole batch's ids first, if the tables' limits depend on that."""
        if not self._backend.needs_whole_batch:
            return contextlib.nullcontext()
        with torch.no_grad():
            self._loss(batch, step, 0)
        self._backend.synchronize()
        return self._backend.replay()

    def _sum_in_order(self, terms: list[list[Tensor | None]]) -> list[Tensor]:
        """Pass a running total from rank to rank. The last rank broadcasts it."""
        sizes = [1, *(weight.numel() for weight in self._weights)]
        total = torch.zeros(sum(sizes), device=self.replica.device)
        shapes = [(), *(weight.shape for weight in self._weights)]
        sums = [part.view(shape) for part, shape in zip(total.split(sizes), shapes, strict=True)]
        last = self._ranks - 1
        if self._rank > 0:
            dist.recv(total, self._rank - 1)
        for tensors in terms:
            for running, tensor in zip(sums, tensors, strict=True):
                if tensor is not None:
                    running.add_(tensor)
        if self._rank < last:
            dist.send(total, self._rank + 1)
        if last:
            dist.broadcast(total, last)
        return sums


@contextlib.contextmanager
def open_step(task: Task, config: RunConfig) -> Iterator[TrainStep]:
    """Put the task's model on this rank's device, and yield the step that the config asks for."""
    with open_replica(task.model, config) as replica:
        yield (DeterministicStep if config.deterministic else TrainStep)(task, replica, config.seed)
