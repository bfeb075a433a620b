"""The train step: forward and backward over a global batch, and how gradients come together."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedloom.distributed.dense import DenseGradients
from embedloom.distributed.exchange import Part
from embedloom.kernels.transfers import request
from embedloom.nn.anchors import dense_weights
from embedloom.nn.pipeline import PlannedLookups, can_plan
from embedloom.training.config import RunConfig
from embedloom.training.devices import Replica, open_replica
from embedloom.training.optimizers import Optimizers
from embedloom.training.task import Rows, Task

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """What all ranks know after a backward pass."""

    loss: float
    """The mean loss of the global batch."""
    notes: list[list[float]]
    """For each of the notes, every rank's."""


class TrainStep:
    """The step of a lone rank, which computes the batch in one piece."""

    def __init__(self, task: Task, replica: Replica, seed: int) -> None:
        self.replica = replica
        self._task, self._seed = task, seed

    def backward(
        self,
        batch: Rows,
        step: int,
        weight: float = 1.0,
        *,
        notes: Callable[[], Sequence[float]] = list,
        following: Callable[[], Rows] | None = None,
    ) -> Outcome:
        """Compute the gradients of the global batch's mean loss. This is collective.

        Args:
            batch: This rank's share, on the device.
            step: The number of steps taken so far.
            weight: A factor on the gradients.
            notes: Called afterwards, for numbers that all ranks should learn.
            following: Returns the next step's `batch`, if all ranks know theirs already.
        """
        loss = _run_backward(self._loss(batch, step, 0) * (1 / batch.global_rows), weight)
        return Outcome(loss(), [[note] for note in notes()])

    def update(self, optimizers: Optimizers, step: int, annealing: float, rows: int) -> None:
        """Apply the gradients, with the arguments of `Optimizers.step`."""
        optimizers.step(step, annealing, rows)

    def _loss(self, rows: Rows, step: int, index: int) -> Tensor:
        # Seeding each step makes dropout the same in a resumed run.
        seed, replica = hash((self._seed, step, index)), self.replica
        torch.default_generator.manual_seed(seed)
        if replica.device.type != "cpu":
            torch.get_device_module(replica.device).manual_seed(seed)
        with replica.autocast():
            return self._task.loss(replica.model, rows)


def _run_backward(loss: Tensor, weight: float) -> Callable[[], float]:
    """Returns how to read the loss, which on a GPU does not wait for the backward pass."""
    value = request(loss.detach())
    (loss if weight == 1 else weight * loss).backward()
    return lambda: value().item()


class _Prepared(NamedTuple):
    batch: Rows
    slices: list[tuple[int, Rows]]
    lookups: PlannedLookups | None


class ShardedStep(TrainStep):
    """The step of several ranks, each of which computes its slices of the batch.

    One message has the rows' gradients, the dense ones, the loss, the notes and, if the task knows
    its lookups, the next batch's keys. That batch then needs only the owners' answer.

    Under `deterministic` it gives the same bits on any number of ranks. A batch is always cut into
    the same slices, each is computed by one thread, and their gradients are added up from first to
    last. Ranks differ only in which slices they compute.
    """

    def __init__(self, task: Task, replica: Replica, seed: int) -> None:
        super().__init__(task, replica, seed)
        assert replica.backend is not None
        self._backend = backend = replica.backend
        weights = [own for own in dense_weights(replica.model) if own.requires_grad]
        terms = math.ceil(replica.num_slices / backend.world)
        self._dense = DenseGradients(weights, backend.ranks, replica.device, terms)
        self._plans = task.knows_lookups and can_plan(backend)
        self._following: _Prepared | None = None
        if replica.num_slices < backend.world:
            log.warning(
                "Only %d of the %d ranks compute, since a batch has so many slices. "
                "Raise train.slices or train.batch_size to use the others too",
                replica.num_slices,
                backend.world,
            )
        # Unless they are ordered, the ranks' gradients are averaged.
        self._scale = 1 if backend.ordered else backend.world

    def backward(
        self,
        batch: Rows,
        step: int,
        weight: float = 1.0,
        *,
        notes: Callable[[], Sequence[float]] = list,
        following: Callable[[], Rows] | None = None,
    ) -> Outcome:
        prepared, self._following = self._following, None
        if prepared is None or prepared.batch is not batch:
            prepared = self._prepare(batch)
        self.replica.share_buffers()

        def prepare_following() -> None:
            self._following = None if following is None else self._prepare(following())

        losses, planned = [], prepared.lookups
        with planned.fetched(prepare_following) if planned else self._unplanned(batch, step):
            for index, rows in prepared.slices:
                loss = self._loss(rows, step, index) * self._scale / batch.global_rows
                losses.append(_run_backward(loss, weight))
                # Only the first slices' sum is a step on the way to that of all.
                self._dense.take(onto_last=self.replica.own_slices.start == 0)
        return self._deliver(notes(), [loss() for loss in losses])

    def update(self, optimizers: Optimizers, step: int, annealing: float, rows: int) -> None:
        with self._backend.all_delivered():
            optimizers.step(step, annealing, rows, await_dense=self._dense.wait)

    def _prepare(self, batch: Rows) -> _Prepared:
        slices = list(self.replica.slices(batch))
        if not self._plans:
            return _Prepared(batch, slices, None)
        lookups = [lookup for _, rows in slices for lookup in self._task.lookups(rows)]
        return _Prepared(batch, slices, PlannedLookups(self._backend, lookups))

    @contextlib.contextmanager
    def _unplanned(self, batch: Rows, step: int) -> Iterator[None]:
        """Each lookup is a round of its own, and ranks may differ in their number of slices."""
        with self._admitted(batch, step):
            yield
        if self._backend.ordered:
            self._backend.synchronize()

    def _admitted(self, batch: Rows, step: int) -> AbstractContextManager[None]:
        """Count and date the whole batch's ids first, if the slices' order would matter."""
        if not (self._backend.ordered and self._backend.needs_whole_batch):
            return contextlib.nullcontext()
        with torch.no_grad():
            self._loss(batch, step, 0)
        self._backend.synchronize()
        return self._backend.replay()

    def _deliver(self, notes: Sequence[float], losses: list[float]) -> Outcome:
        backend, used = self._backend, self._dense.used
        lookups = None if self._following is None else self._following.lookups
        ahead = None if lookups is None else lookups.order
        own = Part.of_rows(np.array([[*notes, *used, *losses]] * backend.world, np.float64))
        shards, gathered = backend.deliver(self._dense.shards(), own, ahead)

        numbers, fixed = iter(gathered.values.tolist()), len(notes) + len(used)
        by_rank = [list(itertools.islice(numbers, size)) for size in gathered.sizes]
        columns = [list(column) for column in zip(*(own[:fixed] for own in by_rank), strict=True)]
        self._dense.add_up(shards.values, list(map(any, columns[len(notes) :])), 1 / self._scale)
        terms = np.array([term for own in by_rank for term in own[fixed:]], np.float32)
        loss = float(np.add.accumulate(terms)[-1]) / self._scale
        return Outcome(loss, columns[: len(notes)])


@contextlib.contextmanager
def open_step(task: Task, config: RunConfig) -> Iterator[TrainStep]:
    """Put the task's model on this rank's device, and yield the step that the config asks for."""
    with open_replica(task.model, config) as replica:
        yield (TrainStep if replica.backend is None else ShardedStep)(task, replica, config.seed)
