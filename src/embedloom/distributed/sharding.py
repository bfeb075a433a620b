"""Tables sharded by key: the exchange of keys, rows and gradients between ranks.

Work goes in rounds. A round is one message from each rank to each, which says what the sender is
doing, and has its keys or its gradients. If some rank has asked for rows, the owners' answers
follow. A rank that needs no rows still answers those that do, so ranks may look up different
tables, or none.

Keys and vectors have one segment for each (rank, table), ranks first. `sizes[rank, table]` counts
a segment's keys.
"""

import enum
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from embedloom import kernels
from embedloom.distributed.collectives import Group
from embedloom.distributed.exchange import Exchange, Part
from embedloom.errors import InputError
from embedloom.kernels import memory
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
    HashTable,
    Table,
    TableGroup,
    TableState,
    addresses_in,
    copy_vectors,
    gradients,
    owners_of,
)
from embedloom.tables.gradients import Gradient, GroupGradient
from embedloom.tables.lock import Lock

_BLOCK = 1 << 16
_WAITING, _NEW, _KNOWN = range(3)
"""What an owner says of a key, after the vectors of its answer."""
_NO_GRADIENT = -1
_NO_TABLE = 1 << 40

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
        self._exchange = Exchange(ranks)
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
        return self.ranks.all_reduce(values)

    def all_gather(self, values: Tensor) -> list[Tensor]:
        return self.ranks.all_gather(values)

    def contains(self, table: TableState, keys: Tensor) -> Tensor:
        asked = self.all_gather(keys.reshape(-1).cpu())
        found = self.all_reduce((table.store.find(torch.cat(asked)) != NO_ROW).int())
        own = found.split([len(part) for part in asked])[self.rank]
        return own.to(keys.device, torch.bool).view(keys.shape)

    def route(self, group: TableGroup, keys: KeySet) -> Route:
        return _route_to_owners(keys, self._numbers_of(group), self._no_keys.shape)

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
            route = _route_to_owners(keys, numbers, self._no_keys.shape)
        request = torch.stack(columns, dim=1).index_select(0, route.order).view(-1)
        return Order(lookups, route, Part(request, (route.sizes.sum(1) * self._columns).tolist()))

    def _request_columns(self, group: TableGroup, wanted: KeySet) -> list[Tensor]:
        counts = wanted.counts if wanted.counts.numel() else torch.zeros_like(wanted.keys)
        if not self._group.timed:
            return [wanted.keys, counts]
        if (times := wanted.times) is None:
            times = group.present_times(wanted.bounds, self._device)
        return [wanted.keys, counts, times]

    def fetch_order(self, order: Order) -> list[FetchedRows]:
        """Return the rows of each lookup. If `deliver` sent the keys, all ranks call this now."""
        sent = order.route.sizes
        with self._lock:
            if order.asked is None:
                message = self._round(_Intent.FETCH, sent, self._no_keys, request=order.request)
                order.asked = self._requests_in(message, _Intent.FETCH)
            answer = self._answer(*order.asked)

        starts, states = self._lay_out_answer(answer, sent)
        addresses = addresses_in(starts, sent.ravel(), self._segment_dims, self._device)
        addresses, state = order.route.restore(addresses), order.route.restore(torch.cat(states))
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
        if asked[~chosen].any():  # Those are for the next step, and will be sent again.
            pieces = zip(request.split(list(message.request.sizes)), chosen, strict=True)
            request = torch.cat([piece for piece, is_chosen in pieces if is_chosen])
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

    def _answer(self, request: Tensor, asked: np.ndarray) -> Tensor:
        """Look up what all ranks ask of this one and send it. Returns the answers to this one."""
        self._overflow_known = False
        by_table = _route_by_table(asked, self._device)
        keys, counts, *times = request.index_select(0, by_table.order).t().contiguous()
        ops = kernels.on(self._device)
        wanted, inverse = ops.add_up_repeats(keys, counts, lengths_to_offsets(asked.sum(0)))
        if times:
            latest = torch.zeros_like(wanted.keys)
            wanted = replace(
                wanted, times=latest.scatter_reduce_(0, inverse.long(), times[0], "amax")
            )
        rows = self._group.look_up(wanted)

        places, sizes = by_table.restore(inverse), (asked @ (self._dims + 1)).tolist()
        answer = memory.empty(sum(sizes), device=self._device)
        starts, states = self._lay_out_answer(answer, asked)
        addresses, bounds = (
            rows.addresses.index_select(0, places),
            lengths_to_offsets(asked.ravel()),
        )
        copy_vectors(addresses, bounds, self._segment_dims, rows.encodings * self.world, starts)
        state = ops.has_row(rows.numbers).float().add_(rows.known).index_select(0, places)
        for target, own in zip(states, state.split_with_sizes(asked.sum(1).tolist()), strict=True):
            target.copy_(own)
        return self._exchange(Part(answer, sizes))[0].values

    def _lay_out_answer(self, answer: Tensor, sizes: np.ndarray) -> tuple[np.ndarray, list[Tensor]]:
        """Return the address of each segment's vectors, and each rank's states."""
        lengths = np.concatenate([sizes * self._dims, sizes.sum(1, keepdims=True)], 1)
        starts = lengths_to_offsets(lengths.ravel())[:-1].reshape(lengths.shape)
        spans = zip(starts[:, -1].tolist(), lengths[:, -1].tolist(), strict=True)
        states = [answer[start : start + length] for start, length in spans]
        return answer.data_ptr() + 4 * starts[:, :-1].ravel(), states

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
        pending, device = [table.pending for table in self.tables], self._device
        lengths = np.fromiter(map(len, pending), np.int64, len(pending))
        if not lengths.any():
            return self._no_keys + _NO_GRADIENT, self._blank.keys, self._blank.vectors
        if not self.ordered and lengths.max() > 1:
            gradients.merge([table.store for table in self.tables], pending)
        keys, addresses, route = self._route_gradients(pending)
        sent, dims = route.sizes, self._segment_dims
        sizes = (sent @ self._dims).tolist()
        vectors = memory.empty(sum(sizes), device=device)
        starts = vectors.data_ptr() + 4 * lengths_to_offsets(sent.ravel() * dims)[:-1]
        addresses, bounds = addresses.index_select(0, route.order), lengths_to_offsets(sent.ravel())
        copy_vectors(addresses, bounds, dims, [FLOAT32] * len(dims), starts)
        routed = Part(keys.index_select(0, route.order), sent.sum(1).tolist())
        return np.where(lengths, sent, _NO_GRADIENT), routed, Part(vectors, sizes)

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
        route = _route_to_owners(
            KeySet(keys, NO_COUNTS, lengths_to_offsets(records["size"])),
            np.concatenate([tables[whole] for whole in wholes]),
            self._no_keys.shape,
            rows == NO_ROW,
        )
        return keys, addresses, route

    def _take_gradients(self, message: _Message) -> None:
        announced = message.header.rows()[:, 1 + len(self.tables) :]
        if not any(has_gradient := (announced.max(0) != _NO_GRADIENT).tolist()):
            return
        received, dims, device = np.maximum(announced, 0), self._segment_dims, self._device
        first = message.vectors.values.data_ptr()
        starts = first + 4 * lengths_to_offsets(received.ravel() * dims)[:-1]
        order = _route_by_table(received, device).order
        sums = gradients.sum_by_key(
            self._group.stores,
            message.keys.values.index_select(0, order),
            addresses_in(starts, received.ravel(), dims, device).index_select(0, order),
            lengths_to_offsets(received.sum(0)),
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


def _route_to_owners(
    keys: KeySet, tables: np.ndarray, shape: tuple[int, ...], skipped: Tensor | None = None
) -> Route:
    """Route keys. Each segment keeps their order.

    Args:
        keys: What to route.
        tables: The number of each of the set's tables. One may be there several times.
        shape: The numbers of ranks and of all tables.
        skipped: If given, the keys where it is true are left out, and so are those of `_NO_TABLE`.
    """
    (world, num_tables), device = shape, keys.keys.device
    ops, end = kernels.on(device), world * num_tables
    segments = ops.segmented_arange(tables, 0, offsets_to_lengths(keys.bounds), device)
    segments.add_(owners_of(keys.keys, world), alpha=num_tables)
    if skipped is not None:
        segments.clamp_(max=end).masked_fill_(skipped, end)
    order, counted = ops.group(segments, end + 1)
    if keys.by_owner is None:
        sizes = counted.get()[:end].reshape(shape)
        return Route(order if skipped is None else order[: int(sizes.sum())], sizes)
    sizes = np.zeros(shape, np.int64)
    np.add.at(sizes.T, tables, keys.by_owner.T)  # Several lookups may have one table.
    return Route(order, sizes)


def _route_by_table(sizes: np.ndarray, device: torch.device) -> Route:
    """Regroup a message that has arrived: tables first, and ranks in order within each."""
    starts = lengths_to_offsets(sizes.ravel())[:-1].reshape(sizes.shape).T.ravel()
    return Route(kernels.on(device).segmented_arange(starts, 1, sizes.T.ravel(), device), sizes.T)


def check_same_tables(tables: Sequence[Table], ranks: Group) -> None:
    """Raise `InputError` on every rank unless all have the same tables. Collective."""
    description = repr(
        [(t.name, t.dim, t.seed, t.dtype, t.padding_idx, t.limits, t.device.type) for t in tables]
    )
    digests = torch.cat(
        ranks.all_gather(torch.tensor([xxhash.xxh32_intdigest(description.encode())]))
    )
    if len(digests.unique()) > 1:
        other = int((digests != digests[0]).int().argmax())
        raise InputError(
            f"ranks 0 and {other} have different tables: names, order, dims, seeds, dtypes, "
            "limits and kinds of device must be the same on every rank"
        )


def reshard(stores: Sequence[HashTable], ranks: Group) -> None:
    """Move every row to the rank that owns its key. Collective.

    Where several ranks hold a key, the lowest rank's row wins, as DDP starts from rank 0's weights.
    """
    sizes = torch.stack(ranks.all_gather(torch.tensor([len(store) for store in stores])), dim=1)
    for store, store_sizes in zip(stores, sizes.tolist(), strict=True):
        if any(store_sizes):
            _reshard(store, store_sizes, ranks)


def _reshard(store: HashTable, sizes: list[int], ranks: Group) -> None:
    # Rows that arrive are appended, so only the rank's first rows can be claimed by a lower rank.
    replaceable = torch.ones(sizes[ranks.rank] + 1, dtype=torch.bool)
    replaceable[-1] = False
    for source, size in enumerate(sizes):
        if source == ranks.rank:
            replaceable[:] = False
        for start in range(0, size, _BLOCK):
            stop = min(start + _BLOCK, size) if source == ranks.rank else start
            columns = _send_to_owners(store, torch.arange(start, stop), ranks)
            known = len(store)
            rows = store.find_or_append(columns["key"])
            place = rows.clamp(max=len(replaceable) - 1)
            wins = (rows >= known) | replaceable[place]
            replaceable[place] = False
            for name, values in columns.items():
                store.columns[name].scatter(rows[wins], values[wins])
    owners = owners_of(store.columns["key"].read(0, len(store)), ranks.size)
    store.remove((owners != ranks.rank).nonzero()[:, 0])


def _send_to_owners(store: HashTable, rows: Tensor, ranks: Group) -> dict[str, Tensor]:
    keys = store.columns["key"].gather(rows)
    whole = KeySet(keys, NO_COUNTS, np.array([0, len(keys)]))
    route = _route_to_owners(whole, np.array([0]), (ranks.size, 1))
    sent, received = (
        own[:, 0].tolist() for own in (route.sizes, ranks.all_to_all_rows(route.sizes))
    )
    return {
        name: ranks.all_to_all(column.gather(rows[route.order]), sent, received)
        for name, column in store.columns.items()
    }
