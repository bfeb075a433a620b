"""Tables sharded by key: the exchange of keys, rows and gradients between ranks.

Work goes in rounds. A round opens with a header from each rank to each: what the sender is doing,
and how many keys of each table it has for the receiver. A rank that needs no rows still answers
those that do, so ranks may look up different tables, or none.

A message has one segment for each (rank, table), ranks first. `sizes[rank, table]` counts its keys.
"""

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
import xxhash
from torch import Tensor

from embedloom import kernels
from embedloom.distributed.collectives import Group
from embedloom.errors import InputError
from embedloom.kernels import memory
from embedloom.kernels.layout import FLOAT32, NO_ROW
from embedloom.kernels.plans import NO_COUNTS, KeySet, lengths_to_offsets, offsets_to_lengths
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
from embedloom.tables.lock import Lock

_BLOCK = 1 << 16
_WAITING, _NEW, _KNOWN = range(3)
"""What an owner says of a key, after the vectors of its answer."""
_NO_GRADIENT = -1


class _Intent(enum.IntEnum):
    FETCH = enum.auto()
    SYNCHRONIZE = enum.auto()
    DELIVER = enum.auto()


class ShardedBackend(Backend):
    """Routes the lookups and gradients of a model's tables, all through the same collectives.

    Args:
        tables: The tables, which must hold only this rank's keys. It becomes their backend.
        ranks: The ranks that share them.
        ordered: Sum gradients in order of (rank, backward pass) instead of averaging them. That
            gives the same bits however those passes are dealt to ranks.
    """

    def __init__(self, tables: Sequence[Table], ranks: Group, ordered: bool = False) -> None:
        self.tables, self.ordered, self._ranks = list(tables), ordered, ranks
        self.rank, self.world = ranks.rank, ranks.size
        self._group = TableGroup(tables)
        self._numbers: dict[TableState, int] = {table: n for n, table in enumerate(tables)}
        self._dims = np.array(self._group.dims, np.int64)
        # The ranks' gradients are averaged, but their counts of labels add up.
        self._shares = np.array([1 if t.counting else 1 / self.world for t in tables], np.float32)
        self._no_keys = np.zeros((self.world, len(tables)), np.int64)
        self._overflow_known = False
        self._lock = Lock()
        for table in tables:
            table.backend, table.lock, table.is_local = self, self._lock, False

    @property
    def bytes_sent(self) -> int:
        """The bytes sent to other ranks so far."""
        return self._ranks.bytes_sent

    @property
    def needs_whole_batch(self) -> bool:
        """Whether a batch must be looked up whole before it is cut into slices.

        Admission would depend on the slices' order, and `set_time` dates a whole batch's rows.
        """
        return self._group.has_admission or bool(self._group.timed)

    @property
    def _device(self) -> torch.device:
        return self.tables[0].device

    def synchronize(self) -> None:
        """Answer the other ranks' lookups until all of them have called this too."""
        with self._lock:
            self._await_others(_Intent.SYNCHRONIZE, self._no_keys)

    @contextmanager
    def replay(self) -> Iterator[None]:
        """In this block lookups neither count nor admit, since an earlier one had the same ids."""
        self.replaying = True
        try:
            yield
        finally:
            self.replaying = False

    def all_reduce(self, values: Tensor) -> Tensor:
        return self._ranks.all_reduce(values)

    def all_gather(self, values: Tensor) -> list[Tensor]:
        return self._ranks.all_gather(values)

    def contains(self, table: TableState, keys: Tensor) -> Tensor:
        asked = self.all_gather(keys.reshape(-1).cpu())
        found = self.all_reduce((table.store.find(torch.cat(asked)) != NO_ROW).int())
        own = found.split([len(part) for part in asked])[self.rank]
        return own.to(keys.device, torch.bool).view(keys.shape)

    def fetch(self, group: TableGroup, wanted: KeySet) -> FetchedRows:
        tables = group.tables
        numbers = np.array([self._numbers[table] for table in tables])
        route = _route_to_owners(wanted, numbers, self.world, len(self.tables))
        counts = wanted.counts if len(wanted.counts) else torch.zeros_like(wanted.keys)
        columns = [wanted.keys, counts]
        if self._group.timed:
            given = wanted.times
            columns += [
                group.present_times(wanted.bounds, self._device) if given is None else given
            ]
        request = torch.stack([column[route.order] for column in columns], dim=1)
        intents, asked = self._open_round(_Intent.FETCH, route.sizes)
        answer = self._serve(request, route.sizes, asked * (intents == _Intent.FETCH)[:, None])

        starts, states = self._lay_out_answer(answer, route.sizes)
        dims = np.tile(self._dims, self.world)
        addresses = addresses_in(starts, route.sizes.ravel(), dims, self._device)
        state = route.restore(torch.cat(states))
        return FetchedRows(
            addresses=route.restore(addresses),
            encodings=[FLOAT32] * len(tables),
            numbers=(state == _WAITING) * NO_ROW,
            versions=[STALE] * len(tables),
            known=state == _KNOWN,
            copy=answer,
        )

    def _open_round(self, intent: _Intent, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        header = self._ranks.all_to_all_rows(np.column_stack([np.full(self.world, intent), sizes]))
        return header[:, 0], header[:, 1:]

    def _await_others(self, intent: _Intent, sizes: np.ndarray) -> np.ndarray:
        while True:
            intents, theirs = self._open_round(intent, sizes)
            fetching = intents == _Intent.FETCH
            if fetching.any():
                columns = 3 if self._group.timed else 2
                nothing = torch.empty((0, columns), dtype=torch.int64, device=self._device)
                self._serve(nothing, self._no_keys, theirs * fetching[:, None])
            elif (intents == intent).all():
                return theirs
            else:
                behind = int((intents == _Intent.SYNCHRONIZE).argmax())
                raise RuntimeError(
                    f"the ranks are out of step: rank {behind} is in a forward pass while another "
                    "updates or clips. Every rank must call the model equally often, if need be "
                    "with an empty batch"
                )

    def _serve(self, request: Tensor, sent: np.ndarray, asked: np.ndarray) -> Tensor:
        """Send this rank's keys, counts and any times, answer all ranks, and return its answer."""
        self._overflow_known = False
        received = self._ranks.all_to_all(request, sent.sum(1), asked.sum(1))
        by_table = _route_by_table(asked, self._device)
        keys, counts, *times = received[by_table.order].t().contiguous()
        ops = kernels.on(self._device)
        wanted, inverse = ops.add_up_repeats(keys, counts, lengths_to_offsets(asked.sum(0)))
        if times:
            latest = torch.zeros_like(wanted.keys)
            wanted = replace(
                wanted, times=latest.scatter_reduce_(0, inverse.long(), times[0], "amax")
            )
        rows = self._group.look_up(wanted)

        places = by_table.restore(inverse)
        answer = memory.empty(int(self._answer_sizes(asked).sum()), device=self._device)
        starts, states = self._lay_out_answer(answer, asked)
        dims, encodings = self._dims.tolist() * self.world, rows.encodings * self.world
        copy_vectors(
            rows.addresses[places], lengths_to_offsets(asked.ravel()), dims, encodings, starts
        )
        state = ((rows.numbers != NO_ROW).float() + rows.known)[places]
        for target, part in zip(states, state.split(asked.sum(1).tolist()), strict=True):
            target.copy_(part)
        return self._ranks.all_to_all(answer, self._answer_sizes(asked), self._answer_sizes(sent))

    def _answer_sizes(self, sizes: np.ndarray) -> np.ndarray:
        return sizes @ (self._dims + 1)

    def _lay_out_answer(self, answer: Tensor, sizes: np.ndarray) -> tuple[np.ndarray, list[Tensor]]:
        """Return the address of each segment's vectors, and each rank's states."""
        lengths = np.column_stack([sizes * self._dims, sizes.sum(1)])
        starts = lengths_to_offsets(lengths.ravel())[:-1].reshape(lengths.shape)
        spans = zip(starts[:, -1].tolist(), lengths[:, -1].tolist(), strict=True)
        states = [answer[start : start + length] for start, length in spans]
        return answer.data_ptr() + 4 * starts[:, :-1].ravel(), states

    def deliver_gradients(self) -> None:
        pending, device = [table.pending for table in self.tables], self._device
        if not self.ordered:
            gradients.merge([table.store for table in self.tables], pending)
        keys, addresses, bounds = gradients.live_vectors(pending, device)
        numbers = np.arange(len(self.tables))
        route = _route_to_owners(KeySet(keys, NO_COUNTS, bounds), numbers, self.world, len(numbers))
        has_gradient = np.array([bool(parts) for parts in pending], bool)
        sent = route.sizes
        announced = self._await_others(_Intent.DELIVER, np.where(has_gradient, sent, _NO_GRADIENT))
        if (announced == _NO_GRADIENT).all():
            return

        dims, received = np.tile(self._dims, self.world), announced.clip(min=0)
        vectors = memory.empty(int((sent @ self._dims).sum()), device=device)
        starts = vectors.data_ptr() + 4 * lengths_to_offsets(sent.ravel() * dims)[:-1]
        bounds, encodings = lengths_to_offsets(sent.ravel()), [FLOAT32] * len(dims)
        copy_vectors(addresses[route.order], bounds, dims.tolist(), encodings, starts)
        keys = self._ranks.all_to_all(keys[route.order], sent.sum(1), received.sum(1))
        vectors = self._ranks.all_to_all(vectors, sent @ self._dims, received @ self._dims)

        starts = vectors.data_ptr() + 4 * lengths_to_offsets(received.ravel() * dims)[:-1]
        order = _route_by_table(received, device).order
        sums = gradients.sum_by_key(
            self._group.stores,
            keys[order],
            addresses_in(starts, received.ravel(), dims, device)[order],
            lengths_to_offsets(received.sum(0)),
            None if self.ordered else self._shares,
        )
        for table, total, most in zip(self.tables, sums, announced.max(0), strict=True):
            table.pending = []
            if most != _NO_GRADIENT:
                table.delivered.append(total)

    def share_overflow(self) -> None:
        if not self._overflow_known:
            self.deliver_gradients()
            finite = all(g.values.isfinite().all() for t in self.tables for g in t.delivered)
            self.overflowed = bool(self.all_reduce(torch.tensor([int(not finite)], device="cpu")))
            self._overflow_known = True


@dataclass(frozen=True, slots=True)
class Route:
    """The order in which keys travel, and how many there are in each segment."""

    order: Tensor
    sizes: np.ndarray

    def restore(self, travelled: Tensor) -> Tensor:
        """Put values that are in travelling order back in the keys' order."""
        return torch.empty_like(travelled).index_copy_(0, self.order, travelled)


def _route_to_owners(keys: KeySet, tables: np.ndarray, world: int, num_tables: int) -> Route:
    """Route the keys of the tables with the given numbers. Each segment keeps their order."""
    device, ops = keys.keys.device, kernels.on(keys.keys.device)
    segments = owners_of(keys.keys, world).mul_(num_tables)
    segments += ops.segmented_arange(tables, 0, offsets_to_lengths(keys.bounds), device)
    order, counted = ops.group(segments, world * num_tables)
    if keys.by_owner is None:
        return Route(order, counted.get().reshape(world, num_tables))
    sizes = np.zeros((world, num_tables), np.int64)
    sizes[:, tables] = keys.by_owner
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
    route = _route_to_owners(whole, np.array([0]), ranks.size, 1)
    sent, received = route.sizes[:, 0], ranks.all_to_all_rows(route.sizes)[:, 0]
    return {
        name: ranks.all_to_all(column.gather(rows[route.order]), sent, received)
        for name, column in store.columns.items()
    }
