"""The `Kernels` protocol on the CPU: each function allocates results and runs Numba code.

The kernels of every step take tensors by their addresses, which costs less than making arrays.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, from_numpy

from embedloom.kernels.cpu import (
    arrays,
    dedup,
    eviction,
    gradients,
    hashing,
    index,
    memory,
    optimizers,
    pooling,
)
from embedloom.kernels.cpu import rows as storage
from embedloom.kernels.cpu.threads import team
from embedloom.kernels.plans import (
    KeySet,
    Plan,
    Screening,
    Selection,
    lengths_to_offsets,
    offsets_to_lengths,
)
from embedloom.kernels.transfers import Download

LEAVES_TOMBSTONES = False
MOST_COPIED_BYTES = 512 << 10  # Beyond it, a page takes memory only as it fills.

_NONE = from_numpy(np.empty(0, np.int32))
_NO_SCALES = np.empty(0, np.float32)


def _int64s(size: int) -> Tensor:
    return from_numpy(memory.empty_array(size, dtype=memory.INT64))


def _int32s(size: int) -> Tensor:
    return from_numpy(memory.empty_array(size, dtype=memory.INT32))


def _per_table(size: int) -> np.ndarray:
    return np.empty(size, memory.INT64)


def has_row(rows: Tensor) -> Tensor:
    size = rows.numel()
    mask = from_numpy(np.empty(size, bool))
    index.has_row(size, rows.data_ptr(), mask.data_ptr())
    return mask


def select(mask: Tensor, bounds: np.ndarray) -> Selection:
    return _selection(index.select, bounds, mask)


def select_new(wanted: KeySet, rows: Tensor) -> Selection:
    return _selection(index.select_new, wanted.bounds, rows, wanted.counts.data_ptr())


def _selection(
    kernel: Callable[..., None], bounds: np.ndarray, by: Tensor, *more: int
) -> Selection:
    places, cuts, sizes = _int64s(by.numel()), _per_table(len(bounds)), _per_table(len(bounds) - 1)
    kernel(bounds, by.data_ptr(), *more, places.data_ptr(), cuts, sizes)
    return Selection(places, None, Download(cuts), sizes)


def segmented_arange(
    firsts: np.ndarray, steps: np.ndarray | int, sizes: np.ndarray, device: torch.device
) -> Tensor:
    lines = np.empty((3, len(sizes)), np.int64)
    lines[0], lines[1], lines[2] = firsts, steps, sizes
    values = _int64s(sum(sizes.tolist()))
    arrays.segmented_arange(lines, values.data_ptr())
    return values


def group_by_owner(
    keys: KeySet, tables: np.ndarray, shape: tuple[int, ...], rows: Tensor | None
) -> tuple[Tensor, Download]:
    size, counts = keys.keys.numel(), _per_table(shape[0] * shape[1] + 1)
    order, room = _int64s(size), memory.empty_array(size + len(counts), dtype=memory.INT64)
    tensors = keys.keys.data_ptr(), 0 if rows is None else rows.data_ptr(), order.data_ptr()
    arrays.group_by_owner(keys.bounds, tables, shape[0], counts, room, *tensors)
    return order, Download(counts[:-1])


def hash_keys(keys: Tensor) -> Tensor:
    hashes = np.empty(len(keys), np.uint64)
    hashing.hash_keys(len(keys), keys, hashes)
    return from_numpy(hashes.view(np.int64))


def cross_columns(matrix: Tensor, columns: np.ndarray) -> Tensor:
    keys = memory.empty_array(matrix.shape[0], len(columns), dtype=memory.INT64)
    hashing.cross_columns(len(keys), matrix, columns, keys)
    return from_numpy(keys)


def find_buckets(keys: Tensor) -> Tensor:
    buckets = torch.empty_like(keys)
    hashing.find_buckets(len(keys), keys, buckets)
    return buckets


def lay_out_columns(matrix: Tensor, order: np.ndarray) -> Tensor:
    size = matrix.numel()
    ids = _int64s(size)
    pooling.transpose(team(), size // len(order), matrix.data_ptr(), order, ids.data_ptr())
    return ids


def concatenate(parts: Sequence[Tensor], bounds: np.ndarray) -> Tensor:
    ids = _int64s(int(bounds[-1]))  # torch's `cat` would copy them on one thread.
    sources = np.array([(part.data_ptr(), part.stride(0)) for part in parts], np.int64)
    pooling.concatenate(bounds, bounds, sources, ids.data_ptr())
    return ids


def deduplicate(ids: Tensor, bounds: np.ndarray, positions: bool, world: int) -> Plan:
    size, threads = ids.numel(), team()
    scratch = memory.empty_array(dedup.SCRATCH_PER_ID * size, dtype=memory.INT32)
    inverse, cuts = _int32s(size), _per_table(len(bounds))
    num_keys = dedup.number_ids(threads, bounds, ids.data_ptr(), scratch, inverse.data_ptr(), cuts)
    keys, counts, starts, places = _int64s(num_keys), _int64s(num_keys), _NONE, _NONE
    addresses = keys.data_ptr(), counts.data_ptr(), inverse.data_ptr()
    dedup.pack(threads, bounds, cuts, scratch, *addresses)
    if positions:
        starts, places = _int32s(num_keys + 1), _int32s(size)
        starts.numpy()[0] = 0
        dedup.list_positions(len(bounds) - 1, bounds, cuts, counts, inverse, starts, places)
    return Plan(ids, bounds, KeySet(keys, counts, cuts), inverse, starts, places)


def add_up_repeats(keys: Tensor, counts: Tensor, bounds: np.ndarray) -> tuple[KeySet, Tensor]:
    plan = deduplicate(keys, bounds, positions=False, world=1)
    totals = torch.zeros_like(plan.distinct.keys).index_add_(0, plan.inverse, counts)
    return KeySet(plan.distinct.keys, totals, plan.distinct.bounds), plan.inverse


def _columns(keys: KeySet) -> index.Columns:
    times = 0 if keys.times is None else keys.times.data_ptr()
    return keys.keys.data_ptr(), keys.counts.data_ptr(), times  # That of an empty tensor is 0.


def find(stores: np.ndarray, wanted: KeySet) -> Tensor:
    rows = _int64s(wanted.keys.numel())
    index.find(team(), wanted.bounds, stores, _columns(wanted), rows.data_ptr())
    return rows


def count_unknown(keys: KeySet, known: Tensor) -> Download:
    totals = _per_table(len(keys.bounds) - 1)
    index.count_unknown(keys.bounds, keys.counts.data_ptr(), known.data_ptr(), totals)
    return Download(totals)


def screen(stores: np.ndarray, thresholds: np.ndarray, wanted: KeySet, rows: Tensor) -> Screening:
    size = rows.numel()
    totals, places, verdicts = _int64s(size), _int64s(size), np.empty((3, size), bool)
    addresses = rows.data_ptr(), totals.data_ptr(), places.data_ptr()
    index.screen(team(), wanted.bounds, stores, thresholds, _columns(wanted), *addresses, verdicts)
    return Screening(totals, places, *map(from_numpy, verdicts))


def append(
    stores: np.ndarray, source: KeySet, new: Selection, rows: Tensor, draw_weights: bool
) -> None:
    keys = new.places.data_ptr(), _columns(source), rows.data_ptr()
    storage.create(team(), new.known_bounds.get(), stores, *keys, draw_weights)


def enter(store: int, size: int, device: torch.device) -> None:
    index.enter(size, store)


def remove(stores: np.ndarray, sizes: np.ndarray, rows: Tensor, bounds: np.ndarray) -> None:
    room = memory.empty_array(2, rows.numel(), dtype=memory.INT64)
    storage.remove(team(), bounds, stores, sizes, rows.data_ptr(), room)


def locate(stores: np.ndarray, rows: Tensor, bounds: np.ndarray) -> Tensor:
    addresses = _int64s(rows.numel())
    storage.locate(team(), bounds, stores, rows.data_ptr(), addresses.data_ptr())
    return addresses


def transfer(pages: int, offset: int, size: int, rows: Tensor, values: Tensor, write: bool) -> None:
    stride = values.stride(0) * values.itemsize
    storage.transfer(len(rows), pages, offset, size, rows, values.data_ptr(), stride, write)


def raise_to_one(pages: int, rows: Tensor) -> None:
    storage.raise_to_one(len(rows), pages, rows)


def check_offsets(features: np.ndarray, device: torch.device) -> Download:
    faulty = np.empty(len(features), bool)
    pooling.check_offsets(features, faulty)
    return Download(faulty)


def read_bags(features: np.ndarray, plan: Plan, addresses: Tensor, in_stores: bool) -> None:
    tensors = plan.ids.data_ptr(), plan.inverse.data_ptr(), addresses.data_ptr()
    pooling.read_bags(team(), features, _per_table(len(features) + 1), *tensors)


def needs_positions(id_bounds: np.ndarray) -> bool:
    # A thread that walks a table's bags does the work of several that gather by key.
    threads = torch.get_num_threads()
    return threads > 4 and bool(threads * offsets_to_lengths(id_bounds).max() > 4 * id_bounds[-1])


def sum_gradients(features: np.ndarray, plan: Plan, dims: np.ndarray, scaled: bool) -> Tensor:
    if plan.positions.numel():
        scales = memory.empty_array(len(plan.ids), dtype=memory.FLOAT32) if scaled else _NO_SCALES
        return _sum_by_key(plan, dims, _trace(features, plan, scales), scales)
    result, starts = _room_for_sums(plan, dims)
    key_bounds, (_, threads) = plan.distinct.bounds, team()
    if len(dims) >= 2 * threads and _is_large_matrix(features, dims):
        groups = threads * math.ceil(len(dims) / (threads * gradients.MOST_COLUMNS))
        tensors = plan.inverse.data_ptr(), result.data_ptr()
        gradients.sum_by_row(groups, groups, features, key_bounds, *tensors)
    else:
        bounds = _per_table(len(key_bounds)), plan.id_bounds, key_bounds, starts
        addresses = result.data_ptr(), plan.ids.data_ptr(), plan.inverse.data_ptr()
        gradients.sum_by_table(team(), features, *bounds, *addresses)
    return result


def _is_large_matrix(features: np.ndarray, dims: np.ndarray) -> bool:
    """Whether the gradients are long vectors, side by side in memory, each for its own table."""
    first = features[0]
    height, dim, stride = first["num_bags"], dims[0], first["stride"]
    return bool(
        height * stride > pooling.CACHE_BYTES
        and len(features) == len(dims)
        and 64 < 4 * dim < stride
        and ((features["num_bags"] == height) & (dims == dim) & (features["offsets"] == 0)).all()
    )


def sum_vectors(
    plan: Plan, dims: np.ndarray, addresses: Tensor, scales: np.ndarray | None
) -> Tensor:
    per_id = _NO_SCALES if scales is None else scales.repeat(offsets_to_lengths(plan.id_bounds))
    return _sum_by_key(plan, dims, addresses, per_id)


def _trace(features: np.ndarray, plan: Plan, scales: np.ndarray) -> Tensor:
    sources, bounds = _int64s(len(plan.ids)), lengths_to_offsets(features["num_bags"])
    gradients.trace_bags(bounds, features, bounds, plan.ids, sources, scales)
    return sources


def _sum_by_key(plan: Plan, dims: np.ndarray, sources: Tensor, scales: np.ndarray) -> Tensor:
    (result, starts), bounds = _room_for_sums(plan, dims), plan.distinct.bounds
    terms = plan.starts, plan.positions, sources, scales
    gradients.sum_by_key(bounds, bounds, dims, result.data_ptr() + 4 * starts, *terms)
    return result


def _room_for_sums(plan: Plan, dims: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """A vector for each key, and where each table's first starts."""
    starts = _per_table(len(dims))
    return memory.empty(gradients.lay_out_sums(plan.distinct.bounds, dims, starts)), starts


def sum_rows(matrix: Tensor, mask: Tensor) -> Tensor:
    # NumPy's order of summation does not depend on the thread count.
    return from_numpy(matrix.numpy()[mask.numpy()].sum(0))


def weight_gradients(feature: np.ndarray, plan: Plan, addresses: Tensor, result: Tensor) -> None:
    sources = _trace(feature, plan, _NO_SCALES)
    pooling.weight_gradients(
        len(result), feature, plan.ids, plan.inverse, addresses, sources, result
    )


def copy_vectors(
    addresses: Tensor,
    bounds: np.ndarray,
    dims: np.ndarray,
    encodings: np.ndarray,
    targets: np.ndarray,
) -> None:
    pooling.copy_vectors(bounds, bounds, dims, encodings, addresses, targets)


def square_norms(matrix: Tensor) -> Tensor:
    norms = memory.empty(len(matrix))
    optimizers.square_norms(len(matrix), matrix.data_ptr(), matrix.shape[1], norms)
    return norms


def update(rule: str, records: np.ndarray, bounds: np.ndarray, device: torch.device) -> None:
    getattr(optimizers, rule)(bounds, bounds, records)


def score_rows(store: int, size: int, by_count: bool, device: torch.device) -> Tensor:
    scores = _int64s(size)
    eviction.score_rows(size, store, by_count, scores)
    return scores


def nth_lowest(scores: Tensor, number: int) -> int:
    size = scores.numel()
    spare = memory.empty_array(size, dtype=memory.INT64)
    return eviction.nth_lowest(size, scores.data_ptr(), number, spare)


def find_victims(
    limits: np.ndarray, most_scanned: int, smallest: int
) -> tuple[Tensor, np.ndarray, bool]:
    """Find the rows that each `LIMIT` has too many, where one pass over its store is worth it.

    That is where it has at most `smallest` rows, or `most_scanned` for each one that must go.
    Only the CPU has this.

    Returns:
        The rows, their bounds, and whether a store that is over its limit was passed over.
    """
    bounds, starts = _per_table(len(limits) + 1), _per_table(len(limits) + 1)
    is_left = eviction.count_victims(limits, most_scanned, smallest, bounds, starts)
    victims = memory.empty_array(bounds.item(-1), dtype=memory.INT64)
    if len(victims):
        room = memory.empty_array(starts.item(-1), dtype=memory.INT64)
        eviction.find_victims(team(), limits, bounds, starts, room, victims)
    return from_numpy(victims), bounds, is_left


def order_victims(scores: Tensor, keys: Tensor) -> Tensor:
    size = keys.numel()
    order, room = _int64s(size), memory.empty_array(3, size + 1, dtype=memory.INT64)
    if size:
        starts = np.empty(eviction.DIGITS, np.int64)
        eviction.order_by_hash(keys.numpy(), room.view(np.uint64), order.numpy())
        eviction.order_by_score(scores.numpy(), order.numpy(), room[0, :size], starts)
    return order


def take_candidates(queues: np.ndarray, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    firsts, taken = lengths_to_offsets(queues["wanted"]), np.empty(len(queues), np.int64)
    rows, places = memory.empty_array(2, int(firsts[-1]), dtype=memory.INT64)
    eviction.take_candidates(len(queues), queues, firsts, rows, places, taken)
    spans = map(slice, firsts.tolist(), (firsts[:-1] + taken).tolist())
    return [(from_numpy(rows[span]), from_numpy(places[span])) for span in spans]
