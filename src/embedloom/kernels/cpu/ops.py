"""The `Kernels` protocol on the CPU: each function allocates results and runs Numba code."""

import functools

import numpy as np
import torch
from torch import Tensor, from_numpy

from embedloom.kernels.cpu import (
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
from embedloom.kernels.layout import NO_ROW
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

_CACHE_BYTES = 8 << 20
"""An output larger than this is written past the cache, which it would only flush."""
_NONE = from_numpy(np.empty(0, np.int32))
_NO_TIMES = np.empty(0, np.int64)
_NO_SCALES = np.empty(0, np.float32)


def _int64s(size: int) -> np.ndarray:
    return memory.empty_array(size, dtype=memory.INT64)


def _int32s(size: int) -> np.ndarray:
    return memory.empty_array(size, dtype=memory.INT32)


def has_row(rows: Tensor) -> Tensor:
    return from_numpy(rows.numpy() != NO_ROW)  # torch compares int64 several times slower.


def wants_row(rows: Tensor, counts: Tensor) -> Tensor:
    return from_numpy((rows.numpy() == NO_ROW) & (counts.numpy() != 0))


def select(mask: Tensor, bounds: np.ndarray) -> Selection:
    places = mask.numpy().nonzero()[0]
    cuts = places.searchsorted(bounds)
    return Selection(from_numpy(places), from_numpy(cuts), Download(cuts), offsets_to_lengths(cuts))


def segmented_arange(
    firsts: np.ndarray, steps: np.ndarray | int, sizes: np.ndarray, device: torch.device
) -> Tensor:
    bounds = lengths_to_offsets(sizes)
    slopes = steps if isinstance(steps, int) else steps.repeat(sizes)
    origins = (firsts - steps * bounds[:-1]).repeat(sizes)
    return from_numpy(origins + slopes * np.arange(bounds[-1]))


def group(labels: Tensor, num_labels: int) -> tuple[Tensor, Download]:
    order = _stable_order(labels.numpy(), num_labels)
    return from_numpy(order), Download(np.bincount(labels.numpy(), minlength=num_labels))


def _stable_order(values: np.ndarray, highest: int) -> np.ndarray:
    # NumPy sorts 16-bit integers by radix, in linear time.
    return values.astype(np.min_scalar_type(highest)).argsort(kind="stable")


def hash_keys(keys: Tensor) -> Tensor:
    hashes = np.empty(len(keys), np.uint64)
    hashing.hash_keys(len(keys), keys, hashes)
    return from_numpy(hashes.view(np.int64))


def find_buckets(keys: Tensor) -> Tensor:
    buckets = torch.empty_like(keys)
    hashing.find_buckets(len(keys), keys, buckets)
    return buckets


def lay_out_columns(matrix: Tensor, order: np.ndarray) -> Tensor:
    ids = _int64s(matrix.numel())
    pooling.transpose(matrix.shape[0], matrix.numpy().reshape(-1), order, ids)
    return from_numpy(ids)


def deduplicate(ids: Tensor, bounds: np.ndarray, positions: bool, world: int) -> Plan:
    size, num_tables = ids.numel(), len(bounds) - 1
    scratch, loose_keys = _int32s(dedup.SLOTS_PER_ID * size), _int64s(size)
    loose_counts, inverse, sizes = _int32s(size), _int32s(size), np.empty(num_tables, np.int64)
    dedup.number_ids(num_tables, bounds, ids, scratch, loose_keys, loose_counts, inverse, sizes)

    cuts = lengths_to_offsets(sizes)
    num_keys = int(cuts[-1])
    keys, counts = _int64s(num_keys), _int64s(num_keys)
    dedup.pack(num_tables, bounds, cuts, loose_keys, loose_counts, keys, counts, inverse)
    found, starts, places = KeySet(from_numpy(keys), from_numpy(counts), cuts), _NONE, _NONE
    if positions:
        starts, places = from_numpy(_int32s(num_keys + 1)), from_numpy(_int32s(size))
        starts.numpy()[0] = 0
        dedup.list_positions(num_tables, bounds, cuts, counts, inverse, starts, places)
    return Plan(ids, bounds, found, from_numpy(inverse), starts, places)


def add_up_repeats(keys: Tensor, counts: Tensor, bounds: np.ndarray) -> tuple[KeySet, Tensor]:
    plan = deduplicate(keys, bounds, positions=False, world=1)
    totals = torch.zeros_like(plan.distinct.keys).index_add_(0, plan.inverse, counts)
    return KeySet(plan.distinct.keys, totals, plan.distinct.bounds), plan.inverse


def _columns(keys: KeySet) -> tuple[Tensor, Tensor, Tensor | np.ndarray]:
    return keys.keys, keys.counts, _NO_TIMES if keys.times is None else keys.times


def find(stores: np.ndarray, wanted: KeySet) -> Tensor:
    rows = _int64s(wanted.keys.numel())
    index.find(wanted.bounds, stores, *_columns(wanted), rows)
    return from_numpy(rows)


def count_unknown(keys: KeySet, known: Tensor) -> Download:
    totals = np.empty(len(keys.bounds) - 1, np.int64)
    index.count_unknown(keys.bounds, keys.counts.numpy(), known.numpy(), totals)
    return Download(totals)


def screen(stores: np.ndarray, thresholds: np.ndarray, wanted: KeySet, rows: Tensor) -> Screening:
    size = len(rows)
    totals, places, verdicts = _int64s(size), _int64s(size), np.empty((3, size), bool)
    results = totals, places, _int64s(size), verdicts
    index.screen(wanted.bounds, stores, thresholds, *_columns(wanted), rows, *results)
    return Screening(*map(from_numpy, (totals, places, *verdicts)))


def append(
    stores: np.ndarray,
    sizes: np.ndarray,
    source: KeySet,
    new: Selection,
    rows: Tensor,
    draw_weights: bool,
) -> None:
    bounds = new.known_bounds.get()
    shifts = sizes - bounds[:-1]
    storage.create(bounds, stores, shifts, new.places, *_columns(source), rows, draw_weights)
    index.enter(bounds, stores, shifts)


def enter(store: int, size: int, device: torch.device) -> None:
    index.enter(size, np.array([store], np.int64), np.zeros(1, np.int64))


def remove(stores: np.ndarray, sizes: np.ndarray, rows: Tensor, bounds: np.ndarray) -> None:
    sources, targets = _int64s(bounds[-1].item()), _int64s(bounds[-1].item())
    index.erase(len(stores), bounds, stores, sizes, rows, sources, targets)
    storage.move(bounds, stores, sources, targets)


def locate(stores: np.ndarray, rows: Tensor, bounds: np.ndarray) -> Tensor:
    addresses = _int64s(rows.numel())
    storage.locate(bounds, stores, rows, addresses)
    return from_numpy(addresses)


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
    bounds = lengths_to_offsets(features["num_bags"])
    is_large = bool(4 * features["num_bags"].dot(features["dim"]) > _CACHE_BYTES)
    pooling.read_bags(bounds, features, bounds, plan.ids, plan.inverse, addresses, is_large)


def needs_positions(id_bounds: np.ndarray) -> bool:
    # A thread that walks a table's bags does the work of several that gather by key.
    threads = torch.get_num_threads()
    return threads > 4 and bool(threads * offsets_to_lengths(id_bounds).max() > 4 * id_bounds[-1])


def sum_gradients(features: np.ndarray, plan: Plan, dims: np.ndarray, scaled: bool) -> Tensor:
    if plan.positions.numel():
        scales = memory.empty_array(len(plan.ids), dtype=memory.FLOAT32) if scaled else _NO_SCALES
        return _sum_by_key(plan, dims, _trace(features, plan, scales), scales)
    result, outputs = _room_for_sums(plan, dims)
    nothing, threads = _minus_zeros(int(dims.max())), torch.get_num_threads()
    key_bounds, address = plan.distinct.bounds, nothing.ctypes.data
    if len(dims) >= 2 * threads and _is_large_matrix(features, dims):
        cuts = np.arange(threads + 1) * len(features) // threads
        unseen = np.empty((threads, len(key_bounds) + 8), np.int64)  # A cache line apart.
        unseen[:, : len(key_bounds)] = key_bounds
        gradients.sum_by_row(
            threads, cuts, features, plan.inverse, unseen, result.data_ptr(), address
        )
    else:
        parts, firsts = -(-threads // len(dims)), features["first_id"].searchsorted(plan.id_bounds)
        arguments = features, firsts, key_bounds, outputs, plan.ids, plan.inverse, address
        gradients.sum_by_table(parts * len(dims), parts, *arguments)
    return result


def _is_large_matrix(features: np.ndarray, dims: np.ndarray) -> bool:
    """Whether the gradients are long vectors, side by side in memory, each for its own table."""
    height, dim, stride = features[0]["num_bags"], dims[0], features[0]["stride"]
    return bool(
        len(features) == len(dims)
        and 64 < 4 * dim < stride
        and height * stride > _CACHE_BYTES
        and ((features["num_bags"] == height) & (dims == dim) & (features["offsets"] == 0)).all()
    )


def sum_vectors(
    plan: Plan, dims: np.ndarray, addresses: Tensor, scales: np.ndarray | None
) -> Tensor:
    per_id = _NO_SCALES if scales is None else scales.repeat(offsets_to_lengths(plan.id_bounds))
    return _sum_by_key(plan, dims, addresses.numpy(), per_id)


def _trace(features: np.ndarray, plan: Plan, scales: np.ndarray) -> np.ndarray:
    sources, bounds = _int64s(len(plan.ids)), lengths_to_offsets(features["num_bags"])
    gradients.trace_bags(bounds, features, bounds, plan.ids, sources, scales)
    return sources


def _sum_by_key(plan: Plan, dims: np.ndarray, sources: np.ndarray, scales: np.ndarray) -> Tensor:
    result, outputs = _room_for_sums(plan, dims)
    bounds, nothing = plan.distinct.bounds, _minus_zeros(int(dims.max(initial=0)))
    terms = plan.starts, plan.positions, sources, scales, nothing.ctypes.data
    gradients.sum_by_key(bounds, bounds, dims, outputs, *terms)
    return result


def _room_for_sums(plan: Plan, dims: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """A vector for each key, and the address of each table's first."""
    firsts = lengths_to_offsets(offsets_to_lengths(plan.distinct.bounds) * dims)
    result = memory.empty(int(firsts[-1]))
    return result, result.data_ptr() + 4 * firsts


@functools.cache
def _minus_zeros(dim: int) -> np.ndarray:
    return np.full(dim, -0.0, np.float32)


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
    return from_numpy(scores)


def nth_lowest(scores: Tensor, number: int) -> int:
    return int(np.partition(scores.numpy(), number)[number])


def order_victims(scores: Tensor, keys: Tensor) -> Tensor:
    order = hash_keys(keys).numpy().view(np.uint64).argsort()
    above_lowest = scores.numpy()[order]
    above_lowest -= above_lowest.min(initial=np.iinfo(np.int64).max)
    return from_numpy(order[_stable_order(above_lowest, above_lowest.max(initial=0))])


def take_candidates(queues: np.ndarray, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    firsts, taken = lengths_to_offsets(queues["wanted"]), np.empty(len(queues), np.int64)
    rows, places = _int64s(int(firsts[-1])), _int64s(int(firsts[-1]))
    eviction.take_candidates(len(queues), queues, firsts, rows, places, taken)
    spans = map(slice, firsts.tolist(), (firsts[:-1] + taken).tolist())
    return [(from_numpy(rows[span]), from_numpy(places[span])) for span in spans]
