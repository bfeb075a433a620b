"""Lookups and gradients between ranks.

Work goes in rounds. A round opens with a header from each rank to each: what the sender is doing,
and how many keys of each table it has for the receiver. A rank that needs no rows still answers
those that do, so ranks may look up different tables, or none.
"""

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.distributed.collectives import Group
from embedloom.distributed.routes import route_by_table, route_to_owners
from embedloom.kernels import memory
from embedloom.kernels.layout import FLOAT32, NO_ROW
from embedloom.kernels.plans import NO_COUNTS, KeySet, bounds_of
from embedloom.tables import Table, gradients
from embedloom.tables.lock import Lock
from embedloom.tables.lookup import STALE, Rows, addresses_in, copy_vectors, look_up
from embedloom.tables.ranks import Ranks

_WAITING, _NEW, _KNOWN = range(3)
"""What an owner says of a key, after the vectors of its answer."""
_NO_GRADIENT = -1


class _Intent(enum.IntEnum):
    FETCH = enum.auto()
    SETTLE = enum.auto()
    DELIVER = enum.auto()


class Exchange(Ranks):
    """Routes the lookups and gradients of a model's tables, all through the same collectives.

    Gradients are averaged over the ranks. With `ordered` they are summed instead, in order of
    (rank, backward pass), which gives the same bits however those passes are dealt to ranks.
    """

    def __init__(self, tables: Sequence[Table], group: Group, ordered: bool = False) -> None:
        self.tables, self.ordered, self._group = list(tables), ordered, group
        self.rank, self.world = group.rank, group.size
        self.sum, self.gather = group.all_reduce, group.all_gather  # type: ignore[method-assign]
        self._numbers = {table: number for number, table in enumerate(tables)}
        self._dims = np.array([table.dim for table in tables], np.int64)
        self._no_keys = np.zeros((self.world, len(tables)), np.int64)
        self._overflow_known = False
        self._lock = Lock()
        for table in tables:
            table.ranks, table.lock, table.is_local = self, self._lock, False

    @property
    def bytes_sent(self) -> int:
        """To other ranks, so far."""
        return self._group.bytes_sent

    @property
    def _device(self) -> torch.device:
        return self.tables[0].device

    def settle(self) -> None:
        """Answer the other ranks' lookups until all of them have called this too."""
        with self._lock:
            self._await_others(_Intent.SETTLE, self._no_keys)

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Within this, lookups neither insert nor count: an earlier one has, for the same ids."""
        self.replaying = True
        try:
            yield
        finally:
            self.replaying = False

    def fetch(self, tables: Sequence[Table], wanted: KeySet) -> Rows:
        numbers = np.array([self._numbers[table] for table in tables])
        route = route_to_owners(wanted, numbers, self.world, len(self.tables))
        counts = wanted.counts if len(wanted.counts) else torch.zeros_like(wanted.keys)
        question = torch.stack([wanted.keys[route.order], counts[route.order]], dim=1)
        intents, asked = self._open_round(_Intent.FETCH, route.sizes)
        answer = self._serve(question, route.sizes, asked * (intents == _Intent.FETCH)[:, None])

        starts, states = self._lay_out_answer(answer, route.sizes)
        dims = np.tile(self._dims, self.world)
        addresses = addresses_in(starts, route.sizes.ravel(), dims, self._device)
        state = route.restore(torch.cat(states))
        return Rows(
            addresses=route.restore(addresses),
            encodings=[FLOAT32] * len(tables),
            numbers=(state == _WAITING) * NO_ROW,
            versions=[STALE] * len(tables),
            known=state == _KNOWN,
            copy=answer,
        )

    def _open_round(self, intent: _Intent, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        header = self._group.all_to_all_rows(np.column_stack([np.full(self.world, intent), sizes]))
        return header[:, 0], header[:, 1:]

    def _await_others(self, intent: _Intent, sizes: np.ndarray) -> np.ndarray:
        while True:
            intents, theirs = self._open_round(intent, sizes)
            fetching = intents == _Intent.FETCH
            if fetching.any():
                nothing = torch.empty((0, 2), dtype=torch.int64, device=self._device)
                self._serve(nothing, self._no_keys, theirs * fetching[:, None])
            elif (intents == intent).all():
                return theirs
            else:
                raise RuntimeError(
                    f"the ranks are out of step: rank {int((intents == _Intent.SETTLE).argmax())} "
                    "is in a forward pass while another updates or clips. Every rank must call "
                    "the model equally often, if need be with an empty batch"
                )

    def _serve(self, question: Tensor, sent: np.ndarray, asked: np.ndarray) -> Tensor:
        """Send this rank's (key, count) pairs, answer everyone's, and return its own answer."""
        self._overflow_known = False
        pairs = self._group.all_to_all(question, sent.sum(1), asked.sum(1))
        by_table = route_by_table(asked, self._device)
        keys, counts = pairs[by_table.order].t().contiguous()
        ops = kernels.on(self._device)
        wanted, inverse = ops.add_up_repeats(keys, counts, bounds_of(asked.sum(0)))
        rows = look_up(self.tables, wanted)

        places = by_table.restore(inverse)
        answer = memory.empty(int(self._answer_sizes(asked).sum()), device=self._device)
        starts, states = self._lay_out_answer(answer, asked)
        dims, encodings = self._dims.tolist() * self.world, rows.encodings * self.world
        copy_vectors(rows.addresses[places], bounds_of(asked.ravel()), dims, encodings, starts)
        state = ((rows.numbers != NO_ROW).float() + rows.known)[places]
        for target, part in zip(states, state.split(asked.sum(1).tolist()), strict=True):
            target.copy_(part)
        return self._group.all_to_all(answer, self._answer_sizes(asked), self._answer_sizes(sent))

    def _answer_sizes(self, sizes: np.ndarray) -> np.ndarray:
        return sizes @ (self._dims + 1)

    def _lay_out_answer(self, answer: Tensor, sizes: np.ndarray) -> tuple[np.ndarray, list[Tensor]]:
        """The address of each segment's vectors, and each rank's states."""
        lengths = np.column_stack([sizes * self._dims, sizes.sum(1)])
        starts = bounds_of(lengths.ravel())[:-1].reshape(lengths.shape)
        spans = zip(starts[:, -1].tolist(), lengths[:, -1].tolist(), strict=True)
        states = [answer[start : start + length] for start, length in spans]
        return answer.data_ptr() + 4 * starts[:, :-1].ravel(), states

    def deliver_gradients(self) -> None:
        pending, device = [table.pending for table in self.tables], self._device
        if not self.ordered:
            gradients.merge(pending, self._dims.tolist())
        keys, addresses, bounds = gradients.live_vectors(pending, self._dims.tolist(), device)
        numbers = np.arange(len(self.tables))
        route = route_to_owners(KeySet(keys, NO_COUNTS, bounds), numbers, self.world, len(numbers))
        has_gradient = np.array([bool(parts) for parts in pending], bool)
        sent = route.sizes
        announced = self._await_others(_Intent.DELIVER, np.where(has_gradient, sent, _NO_GRADIENT))
        if (announced == _NO_GRADIENT).all():
            return

        dims, received = np.tile(self._dims, self.world), announced.clip(min=0)
        vectors = memory.empty(int((sent @ self._dims).sum()), device=device)
        starts = vectors.data_ptr() + 4 * bounds_of(sent.ravel() * dims)[:-1]
        bounds, encodings = bounds_of(sent.ravel()), [FLOAT32] * len(dims)
        copy_vectors(addresses[route.order], bounds, dims.tolist(), encodings, starts)
        keys = self._group.all_to_all(keys[route.order], sent.sum(1), received.sum(1))
        vectors = self._group.all_to_all(vectors, sent @ self._dims, received @ self._dims)

        starts = vectors.data_ptr() + 4 * bounds_of(received.ravel() * dims)[:-1]
        order = route_by_table(received, device).order
        sums = gradients.combine(
            keys[order],
            addresses_in(starts, received.ravel(), dims, device)[order],
            bounds_of(received.sum(0)),
            self._dims.tolist(),
            scale=1 if self.ordered else 1 / self.world,
        )
        for table, total, most in zip(self.tables, sums, announced.max(0), strict=True):
            table.pending = []
            if most != _NO_GRADIENT:
                table.delivered.append(total)

    def share_overflow(self) -> None:
        if not self._overflow_known:
            self.deliver_gradients()
            finite = all(g.values.isfinite().all() for t in self.tables for g in t.delivered)
            self.overflowed = bool(self.sum(torch.tensor([int(not finite)], device="cpu")))
            self._overflow_known = True
