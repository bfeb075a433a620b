"""Forward and backward over a global batch: how it is shared, and how gradients come together."""

import contextlib
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.kernels.transfers import request, send
from embedloom.training.config import RunConfig
from embedloom.training.devices import explained_memory, reproducibly, take_device
from embedloom.training.task import Metrics, Rows, Task


def _part(total: int, index: int, parts: int) -> tuple[int, int]:
    return total * index // parts, total * (index + 1) // parts


class Passes:
    """Each rank takes an equal share of the rows, in one piece."""

    def __init__(self, task: Task, config: RunConfig) -> None:
        self._task, self._config = task, config
        self._rank, self._ranks = world().rank, world().size
        self.device = take_device(config.device)
        self.model = self._distribute(task.model.to(self.device))

    def share(self, global_rows: int) -> tuple[int, int]:
        return _part(global_rows, self._rank, self._ranks)

    def backward(self, batch: Rows, step: int) -> float:
        """Leave the gradients of the batch's mean loss, and return this rank's term of it."""
        # Gradients are averaged over ranks, and shares may differ in size.
        loss = self._loss(batch, step, self._rank) * (self._ranks / batch.global_rows)
        value = request(loss.detach())  # A GPU is still busy with backward when it is read.
        loss.backward()
        return value().item() / self._ranks

    def measure(self, batch: Rows, metrics: Metrics) -> None:
        """`batch` is on the host."""
        batch = batch.map(lambda tensor: send(tensor, self.device))
        with torch.no_grad(), self._precision():
            self._task.measure(self.model, batch, metrics)

    def _distribute(self, model: nn.Module) -> nn.Module:
        if self._ranks == 1:
            return model
        from embedloom.nn.parallel import parallelize

        return parallelize(model)

    def _loss(self, piece: Rows, step: int, index: int) -> Tensor:
        # Dropout and the like then depend on nothing that a resumed run could lack.
        seed = hash((self._config.seed, step, index))
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)
        with self._precision():
            return self._task.loss(self.model, piece)

    def _precision(self) -> AbstractContextManager[object]:
        if self._config.train.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16)


class OrderedPasses(Passes):
    """The same bits on any number of ranks.

    A batch is always cut into the same slices, each is computed by one thread, and their gradients
    are added up from first to last. Ranks differ only in which slices they compute.
    """

    def share(self, global_rows: int) -> tuple[int, int]:
        bounds = self._bounds(global_rows)
        return bounds[0], bounds[-1]

    def backward(self, batch: Rows, step: int) -> float:
        terms = []
        with self._admitted(batch, step):
            for index, piece in self._slices(batch):
                loss = self._loss(piece, step, index) / batch.global_rows
                loss.backward()
                terms.append([loss.detach(), *(weight.grad for weight in self._weights)])
                for weight in self._weights:
                    weight.grad = None
        self._exchange.settle()
        loss, *gradients = self._sum_in_order(terms)
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient
        return loss.item() if self._rank == 0 else 0.0

    def measure(self, batch: Rows, metrics: Metrics) -> None:
        for _, piece in self._slices(batch):
            super().measure(piece, metrics)
        self._exchange.settle()

    def _distribute(self, model: nn.Module) -> nn.Module:
        from embedloom.nn.parallel import shard_tables

        for name, module in model.named_modules():
            if getattr(module, "track_running_stats", False):
                raise InputError(
                    f"deterministic = true cannot train {name} ({type(module).__name__}): its "
                    "running statistics depend on which rank sees which rows. Use LayerNorm"
                )
        self._weights = [w for w in model.parameters() if w.requires_grad and w.numel()]
        self._exchange = shard_tables(model, ordered=True)
        return model

    def _admitted(self, batch: Rows, step: int) -> AbstractContextManager[None]:
        """Count the whole batch's ids first, or a key's admission would depend on slice order."""
        if all(table.waiting is None for table in self._exchange.tables):
            return contextlib.nullcontext()
        with torch.no_grad():
            self._loss(batch, step, 0)
        self._exchange.settle()
        return self._exchange.counted()

    def _own_slices(self) -> range:
        return range(*_part(self._config.train.slices, self._rank, self._ranks))

    def _bounds(self, global_rows: int) -> list[int]:
        own, slices = self._own_slices(), self._config.train.slices
        return [global_rows * index // slices for index in range(own.start, own.stop + 1)]

    def _slices(self, batch: Rows) -> Iterator[tuple[int, Rows]]:
        bounds = self._bounds(batch.global_rows)
        for index, (low, high) in zip(self._own_slices(), itertools.pairwise(bounds), strict=True):
            if low < high:
                # Copied, since vector kernels round differently at different alignments.
                yield index, batch[low - bounds[0] : high - bounds[0]].clone()

    def _sum_in_order(self, terms: list[list[Tensor | None]]) -> list[Tensor]:
        """A running total goes from rank to rank, and the last hands it to all."""
        sizes = [1, *(weight.numel() for weight in self._weights)]
        total = torch.zeros(sum(sizes), device=self.device)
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
def open_passes(task: Task, config: RunConfig) -> Iterator[Passes]:
    with explained_memory("Lower train.batch_size, or set tables.gpu_budget"):
        if not config.deterministic:
            yield Passes(task, config)
            return
        with reproducibly(take_device(config.device)):
            yield OrderedPasses(task, config)
