"""Tables sharded by key: the exchange of keys, rows and gradients between ranks.

Work goes in rounds. A round is one message from each rank to each, which says what the sender is
doing, and has its keys or its gradients. If some rank has asked for rows, the owners' answers
follow. A rank that needs no rows still answers those that do, so ranks may look up different
tables, or none.
"""

import enum
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.distributed.collectives import Group
from embedloom.distributed.exchange import Exchange, Part
from embedloom.distributed.segments import Segments, route_to_owners
from embedloom.kernels.layout import FLOAT32, GRADIENT, NO_ROW
from embedloom.kernels.plans import (
    NO_COUNTS,
    KeySet,
    Route,
    lengths_to_offsets,
    offsets_to_lengths,
)
from embedloom.tables import (
    STALE,
    Backend,
    FetchedRows,
    Table,
    TableGroup,
    TableState,
    addresses_in,
    gradients,
)
from embedloom.tables.gradients import Gradient, GroupGradient
from embedloom.tables.lock import Lock

_WAITING, _NEW, _KNOWN = range(3)
"""What an owner says of a key, after the vectors of its answer."""
_MOST_GATHERED = 1 << 12
_NO_GRADIENT = -1
_NO_TABLE = -1

Wanted = tuple[TableGroup, KeySet]
"""The tables and the distinct keys of one lookup."""


class _Intent(enum.IntEnum):
    FETCH = enum.auto()
    SYNCHRONIZE = enum.auto()
    DELIVER = enum.auto()


class _Message(NamedTuple):
    header: Part
    """The intent, then the sizes of `request`, then those of `keys`."""
    request: Part
    """For each key that is asked for: the key, its count and, if tables have them, its time."""
    keys: Part
    vectors: Part
    """The gradient of each of `keys`."""
    dense: Part
    notes: Part


class Order:
    """The rows that a rank needs for some lookups. `ShardedBackend.order` makes one.

    Attributes:
        lookups: What was ordered.
        route: That of all their keys, end to end.
        request: What the owners are sent.
        asked: Once all ranks have sent theirs: what they ask of this one, and its sizes.
    """

    def __init__(self, lookups: Sequence[Wanted], route: Route, request: Part) -> None:
        self.lookups, self.route, self.request = lookups, route, request
        self.asked: tuple[Tensor, np.ndarray] | None = None


class ShardedBackend(Backend):
    """Routes the lookups and gradients of a model's tables, all through the same messages.

    Args:
        tables: The tables, which must hold only this rank's keys. It becomes their backend.
        ranks: The ranks that share them, over a group of their own.
        ordered: Sum gradients in order of (rank, backward pass) instead of averaging them. That
            gives the same bits however those passes are dealt to ranks.
    """

    def __init__(self, tables: Sequence[Table], ranks: Group, ordered: bool = False) -> None:
        self.tables, self.ordered, self.ranks = list(tables), ordered, ranks
        self.rank, self.world = ranks.rank, ranks.size
        self._exchange, self._gathering = Exchange(ranks), Exchange(ranks)
        self._group = TableGroup(tables)
        self._numbers: dict[TableState, int] = {table: n for n, table in enumerate(tables)}
        self._numbers_in = weakref.WeakKeyDictionary[TableGroup, np.ndarray]()
        self._dims = np.array(self._group.dims, np.int64)
        self._segment_dims = np.tile(self._dims, self.world)
        self._columns = 3 if self._group.timed else 2
        # The ranks' gradients are averaged, but their counts of labels add up.
        self._shares = np.array([1 if t.counting else 1 / self.world for t in tables], np.float32)
        self._no_keys = np.zeros((self.world, len(tables)), np.int64)
        self._blanks: dict[torch.device, _Message] = {}
        self._overflow_known = self._all_delivered = False
        self._lock = Lock()
        for table in tables:
            table.backend, table.lock, table.is_local = self, self._lock, False

    @property
    def needs_whole_batch(self) -> bool:
        """Whether a batch must be looked up whole before it is cut into slices.

        Admission would depend on the slices' order, and `set_time` dates a whole batch's rows.
        """
        return self._group.has_admission or bool(self._group.timed)

    @property
    def _device(self) -> torch.device:
        return self.tables[0].device if self.tables else kernels.CPU

    def synchronize(self) -> None:
        """Answer the other ranks' lookups until all of them have called this too."""
        with self._lock:
            self._await_others(_Intent.SYNCHRONIZE, self._no_keys, self._no_keys)

    @contextmanager
    def replay(self) -> Iterator[None]:
        """In this block lookups neither count nor admit, since an earlier one had the same ids."""
        self.replaying = True
        try:
            yield
        finally:
            self.replaying = False

    @contextmanager
    def all_delivered(self) -> Iterator[None]:
        """In this block no rank has a gradient to deliver, so none has to ask the others."""
        self._all_delivered = True
        try:
            yield
        finally:
            self._all_delivered = False

    def all_reduce(self, values: Tensor) -> Tensor:
        if not values.is_cpu or values.numel() > _MOST_GATHERED:
            return self.ranks.all_reduce(values)
        # Limits need a few sums in every step, and gloo's ring takes two hops for each rank.
        return torch.cat(self.all_gather(values[None])).sum(0, dtype=values.dtype)

    def all_gather(self, values: Tensor) -> list[Tensor]:
        with self._lock:
            return self._gathering.all_gather(values)

    def contains(self, table: TableState, keys: Tensor) -> Tensor:
        asked = self.all_gather(keys.reshape(-1).cpu())
        found = self.all_reduce((table.store.find(torch.cat(asked)) != NO_ROW).int())
        own = found.split([len(part) for part in asked])[self.rank]
        return own.to(keys.device, torch.bool).view(keys.shape)

    def route(self, group: TableGroup, keys: KeySet) -> Route:
        return route_to_owners(keys, self._numbers_of(group), self._no_keys.shape)

    def _numbers_of(self, group: TableGroup) -> np.ndarray:
        if group not in self._numbers_in:
            self._numbers_in[group] = np.array([self._numbers[table] for table in group.tables])
        return self._numbers_in[group]

    def fetch(self, group: TableGroup, wanted: KeySet) -> FetchedRows:
        return self.fetch_order(self.order([(group, wanted)]))[0]

    def order(self, lookups: Sequence[Wanted]) -> Order:
        """Route the keys of some lookups, to be fetched together. It involves no other rank."""
        if not lookups:
            route = Route(self._blank.keys.values, self._no_keys)
            return Order(lookups, route, self._blank.request)
        by_lookup = [self._request_columns(*lookup) for lookup in lookups]
        if len(lookups) == 1:
            route, columns = lookups[0][1].route or self.route(*lookups[0]), by_lookup[0]
        else:
            columns = [torch.cat(column) for column in zip(*by_lookup, strict=True)]
            numbers = np.concatenate([self._numbers_of(group) for group, _ in lookups])
            keys = _joined([wanted for _, wanted in lookups], columns[0])
            route = route_to_owners(keys, numbers, self._no_keys.shape)
        request = torch.stack(columns, dim=1).index_select(0, route.order).view(-1)
        return Order(lookups, route, Part(request, (route.sizes.sum(1) * self._columns).tolist()))

    def _request_columns(self, group: TableGroup, wanted: KeySet) -> list[Tensor]:
        counts = wanted.counts if wanted.counts.numel() else torch.zeros_like(wanted.keys)
        if not self._group.timed:
            return [wanted.keys, counts]
        if (times := wanted.times) is None:
            times = group.present_times(wanted.bounds, self._device)
        return [wanted.keys, counts, times]

    def fetch_order(
        self, order: Order, meanwhile: Callable[[], None] | None = None
    ) -> list[FetchedRows]:
        """Return the rows of each lookup. If `deliver` sent the keys, all ranks call this now.

        Args:
            order: The lookups.
            meanwhile: Work to do while the rows travel. It must involve no other rank.
        """
        sent = order.route.sizes
        with self._lock:
            if order.asked is None:
                message = self._round(_Intent.FETCH, sent, self._no_keys, request=order.request)
                order.asked = self._requests_in(message, _Intent.FETCH)
            answer = self._answer(*order.asked, meanwhile)

        segments = Segments(sent, self._segment_dims, trailer=True)
        addresses = order.route.restore(segments.addresses(answer))
        state = order.route.restore(torch.cat(segments.trailers(answer)))
        columns = addresses, torch.where(state == _WAITING, NO_ROW, 0), state == _KNOWN
        sizes = [wanted.keys.numel() for _, wanted in order.lookups]
        by_lookup = zip(order.lookups, *(own.split_with_sizes(sizes) for own in columns))  # noqa: B905
        return [
            FetchedRows(at, [FLOAT32] * len(g.tables), rows, [STALE] * len(g.tables), known, answer)
            for (g, _), at, rows, known in by_lookup
        ]

    @property
    def _blank(self) -> _Message:
        """A message with nothing in it."""
        if (device := self._device) not in self._blanks:
            keys = Part(torch.empty(0, dtype=torch.int64, device=device), [0] * self.world)
            floats = Part(torch.empty(0, dtype=torch.float32, device=device), keys.sizes)
            notes = Part.of_rows(np.empty((self.world, 0)))
            self._blanks[device] = _Message(notes, keys, keys, floats, floats, notes)
        return self._blanks[device]

    def _round(
        self, intent: _Intent, requested: np.ndarray, delivered: np.ndarray, **parts: Part
    ) -> _Message:
        header = np.concatenate([np.full((self.world, 1), int(intent)), requested, delivered], 1)
        return _Message(
            *self._exchange(*self._blank._replace(header=Part.of_rows(header), **parts))
        )

    def _requests_in(self, message: _Message, intent: _Intent) -> tuple[Tensor, np.ndarray]:
        """What the ranks with this intent ask for, and its sizes."""
        header, request = message.header.rows(), message.request.values
        chosen, asked = header[:, 0] == intent, header[:, 1 : 1 + len(self.tables)]
        if not chosen.all():  # The others' keys are for the next step, and will be sent again.
            pieces = zip(request.split(list(message.request.sizes)), chosen, strict=True)
            request = torch.cat([request[:0], *(piece for piece, is_chosen in pieces if is_chosen)])
        return request.view(-1, self._columns), asked * chosen[:, None]

    def _await_others(
        self, intent: _Intent, requested: np.ndarray, delivered: np.ndarray, **parts: Part
    ) -> _Message:
        """Send a message until every rank sends one with its intent, and answer lookups."""
        while True:
            message = self._round(intent, requested, delivered, **parts)
            intents = message.header.rows()[:, 0].tolist()
            if _Intent.FETCH in intents:
                self._answer(*self._requests_in(message, _Intent.FETCH))
            elif set(intents) == {intent}:
                return message
            else:
                raise RuntimeError(
                    f"the ranks are out of step: rank {intents.index(_Intent.SYNCHRONIZE)} is in a "
                    "forward pass while another updates or clips. Every rank must call the model "
                    "equally often, if need be with an empty batch"
                )

    def _answer(
        self, request: Tensor, asked: np.ndarray, meanwhile: Callable[[], None] | None = None
    ) -> Tensor:
        """Look up what all ranks ask of this one and send it. Returns the answers to this one."""
        self._overflow_known = False
        segments, ops = (
            Segments(asked, self._segment_dims, trailer=True),
            kernels.on(request.device),
        )
        by_table = Route(segments.by_table(request.device), asked.T)
        keys, counts, *times = request.index_select(0, by_table.order).t().contiguous().unbind()
        wanted, inverse = ops.add_up_repeats(keys, counts, segments.table_bounds)
        if times:
            latest = torch.zeros_like(wanted.keys)
            wanted = replace(
                wanted, times=latest.scatter_reduce_(0, inverse.long(), times[0], "amax")
            )
        rows = self._group.look_up(wanted)

        places = by_table.restore(inverse)
        answer = segments.pack(rows.addresses.index_select(0, places), rows.encodings * self.world)
        state = ops.has_row(rows.numbers).float().add_(rows.known)
        pairs = zip(places.split_with_sizes(segments.keys), segments.trailers(answer), strict=True)
        for own, trailer in pairs:
            torch.index_select(state, 0, own, out=trailer)
        return self._exchange(Part(answer, segments.floats), meanwhile=meanwhile)[0].values

    def deliver_gradients(self) -> None:
        if not self._all_delivered:
            self.deliver(self._blank.dense, self._blank.notes)

    def deliver(self, dense: Part, notes: Part, ahead: Order | None = None) -> tuple[Part, Part]:
        """Move every collected gradient to the owner of its key, and more in the same message.

        Args:
            dense: Any float32 values, on the tables' device.
            notes: Any float64 values, on the CPU.
            ahead: An order whose keys should travel now. All ranks give one, or none does. No table
                changes until it is fetched, and it need never be.

        Returns:
            What the ranks' `dense` and `notes` had for this one.
        """
        with self._lock:
            sent, keys, vectors = self._outgoing_gradients()
            requested = self._no_keys if ahead is None else ahead.route.sizes
            request = self._blank.request if ahead is None else ahead.request
            parts = {"keys": keys, "vectors": vectors, "dense": dense, "notes": notes}
            message = self._await_others(_Intent.DELIVER, requested, sent, request=request, **parts)
            if ahead is not None:
                ahead.asked = self._requests_in(message, _Intent.DELIVER)
            self._take_gradients(message)
        return message.dense, message.notes

    def _outgoing_gradients(self) -> tuple[np.ndarray, Part, Part]:
        """The sizes, with `_NO_GRADIENT` for a table that has none, the keys and the vectors."""
        pending = [table.pending for table in self.tables]
        if not any(lengths := list(map(len, pending))):
            return self._no_keys + _NO_GRADIENT, self._blank.keys, self._blank.vectors
        if not self.ordered and max(lengths) > 1:
            gradients.merge([table.store for table in self.tables], pending)
        keys, addresses, route = self._route_gradients(pending)
        segments, encodings = (
            Segments(route.sizes, self._segment_dims),
            [FLOAT32] * route.sizes.size,
        )
        vectors = segments.pack(addresses.index_select(0, route.order), encodings)
        return (
            route.sizes if all(lengths) else np.where(lengths, route.sizes, _NO_GRADIENT),
            Part(keys.index_select(0, route.order), segments.keys),
            Part(vectors, segments.floats),
        )

    def _route_gradients(self, pending: list[list[Gradient]]) -> tuple[Tensor, Tensor, Route]:
        """The keys, their vectors' addresses, and the route of those that take an update."""
        tables: dict[GroupGradient, list[int]] = {}
        for number, parts in enumerate(pending):
            for whole, part in parts:
                if whole not in tables:
                    tables[whole] = [_NO_TABLE] * len(whole.parts)
                tables[whole][part] = number
        wholes = sorted(tables, key=lambda whole: whole.serial)
        records = np.concatenate([whole.parts for whole in wholes], dtype=GRADIENT)
        dims = np.concatenate([whole.stores.dim_array for whole in wholes])
        addresses = addresses_in(records["values"], records["size"], dims, self._device)
        keys, rows = (torch.cat(own) for own in zip(*((w.keys, w.rows) for w in wholes)))  # noqa: B905
        route = route_to_owners(
            KeySet(keys, NO_COUNTS, lengths_to_offsets(records["size"])),
            np.concatenate([tables[whole] for whole in wholes]),
            self._no_keys.shape,
            rows,
        )
        return keys, addresses, route

    def _take_gradients(self, message: _Message) -> None:
        announced = message.header.rows()[:, 1 + len(self.tables) :]
        if not any(has_gradient := (announced.max(0) != _NO_GRADIENT).tolist()):
            return
        segments = Segments(np.ascontiguousarray(announced), self._segment_dims)
        order = segments.by_table(self._device)
        sums = gradients.sum_by_key(
            self._group.stores,
            message.keys.values.index_select(0, order),
            segments.addresses(message.vectors.values).index_select(0, order),
            segments.table_bounds,
            None if self.ordered else self._shares,
        )
        for table, total, is_given in zip(self.tables, sums, has_gradient, strict=True):
            table.pending = []
            if is_given:
                table.delivered.append(total)

    def share_overflow(self) -> None:
        if not self._overflow_known:
            self.deliver_gradients()
            finite = all(g.values.isfinite().all() for t in self.tables for g in t.delivered)
            self.overflowed = bool(self.all_reduce(torch.tensor([int(not finite)], device="cpu")))
            self._overflow_known = True


def _joined(sets: Sequence[KeySet], keys: Tensor) -> KeySet:
    """Several sets as one, with their tables after one another. `keys` are theirs, end to end."""
    bounds = lengths_to_offsets(np.concatenate([offsets_to_lengths(own.bounds) for own in sets]))
    by_owner = [own.by_owner for own in sets if own.by_owner is not None]
    return KeySet(keys, NO_COUNTS, bounds, np.hstack(by_owner) if by_owner else None)
