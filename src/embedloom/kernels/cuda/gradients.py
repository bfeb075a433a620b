"""The backward pass: sums the gradients of bags into one gradient per distinct key.

It uses no atomics, so every run gives the same bits. A key's vectors are added in the order of
their positions, as on the CPU. Those of a hot key are first added in pieces, by one program each.
Pieces are cut by the key's own count alone, and none is shorter than `_HOT`. So each covers a
multiple of `_HOT` among the sorted positions, and the first such multiple identifies its program
and the place of its sum.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embedloom.kernels.cuda import vectors
from embedloom.kernels.cuda.arrays import segmented_arange
from embedloom.kernels.cuda.launching import (
    LANES,
    alignment_of,
    block_of,
    constant,
    grid_for,
    kernel,
    launch,
    segment_of,
    tile_for,
)
from embedloom.kernels.cuda.pooling import (
    DIM,
    ENCODING,
    FIRST_ID,
    MEAN,
    NUM_BAGS,
    NUM_IDS,
    OFFSETS,
    bag_ranges,
    bag_vectors,
    is_member,
    own_feature,
    weights_at,
)
from embedloom.kernels.plans import Plan, lengths_to_offsets, offsets_to_lengths

_HOT = tl.constexpr(32)
_PIECE = tl.constexpr(16 * 32)


def needs_positions(id_bounds: np.ndarray) -> bool:
    return True


def sum_gradients(features: np.ndarray, plan: Plan, dims: np.ndarray, scaled: bool) -> Tensor:
    align = alignment_of(features["dim"], features["vectors"], features["stride"])
    return _sum(plan, dims, *trace_bags(features, plan.ids, scaled), align)


def sum_vectors(
    plan: Plan, dims: np.ndarray, addresses: Tensor, scales: np.ndarray | None
) -> Tensor:
    per_id = None
    if scales is not None:
        bits, sizes = scales.view(np.int32).astype(np.int64), offsets_to_lengths(plan.id_bounds)
        per_id = segmented_arange(bits, 0, sizes, addresses.device).int().view(torch.float32)
    return _sum(plan, dims, addresses, per_id, align=1)


def _sum(
    plan: Plan, dims: np.ndarray, sources: Tensor, scales: Tensor | None, align: int
) -> Tensor:
    device, tile, sizes = (
        sources.device,
        tile_for(dims, align),
        offsets_to_lengths(plan.distinct.bounds),
    )
    firsts = lengths_to_offsets(sizes * dims)
    sums = sources.new_empty(int(firsts[-1]), dtype=torch.float32)
    pieces = sums.new_empty((len(sources) // _HOT.value + 1) * tile["width"])
    terms = sources[plan.positions], None if scales is None else scales[plan.positions]
    shared = constant(dims, device), plan.starts, *terms, pieces.data_ptr()

    grid = grid_for(offsets_to_lengths(plan.id_bounds), _HOT.value)
    own = constant(plan.id_bounds, device), plan.positions, plan.inverse
    launch(_sum_pieces, device, grid, *shared, *own, **tile, align=align)
    outputs = constant(plan.distinct.bounds, device), constant(firsts, device), sums.data_ptr()
    launch(
        _sum_keys, device, grid_for(sizes, tile["height"]), *shared, *outputs, **tile, align=align
    )
    return sums


@triton.jit
def _last_piece(counts: tl.tensor) -> tl.tensor:
    return (counts - _HOT) // _PIECE


@kernel
def _sum_pieces(
    dims: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    pieces: tl.int64,
    id_bounds: tl.tensor,
    positions: tl.tensor,
    inverse: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    align: tl.constexpr,
) -> None:
    first_id, num_ids = segment_of(id_bounds)
    place = tl.cdiv(first_id, _HOT) + tl.program_id(0)
    if place * _HOT < first_id + num_ids:
        key = tl.load(inverse + tl.load(positions + place * _HOT))
        start, stop = tl.load(starts + key), tl.load(starts + key + 1)
        last = _last_piece(stop - start)
        piece = tl.minimum((place * _HOT - start) // _PIECE, last)
        at = start + piece * _PIECE
        if (stop - start >= _HOT) & (place * _HOT - at < _HOT):
            end, dim = tl.where(piece == last, stop, at + _PIECE), tl.load(dims + tl.program_id(1))
            sums = tl.zeros([height, width], tl.float32)
            while at < end:
                k = at + tl.arange(0, height)
                mask = vectors.tile_mask(k < end, dim, width, align)
                terms = vectors.load(tl.load(sources + k, mask=k < end, other=0), mask, align)
                if scales is not None:
                    terms *= tl.load(scales + k, mask=k < end, other=0.0)[:, None]
                sums += terms
                at += height
            target = (pieces + 4 * width * place).to(tl.pointer_type(tl.float32))
            tl.store(target + tl.arange(0, width), tl.sum(sums, axis=0))


@kernel
def _sum_keys(
    dims: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    pieces: tl.int64,
    bounds: tl.tensor,
    firsts: tl.tensor,
    outputs: tl.int64,
    height: tl.constexpr,
    width: tl.constexpr,
    align: tl.constexpr,
) -> None:
    dim = tl.load(dims + tl.program_id(1))
    first, size = segment_of(bounds)
    i, active = block_of(size, height)
    start = tl.load(starts + first + i, mask=active, other=0)
    counts = tl.load(starts + first + i + 1, mask=active, other=0) - start
    is_hot = counts >= _HOT
    lengths = tl.where(is_hot, _last_piece(counts) + 1, counts)
    first_piece = pieces + 4 * width * tl.cdiv(start, _HOT)
    sums, longest = tl.zeros([height, width], tl.float32), tl.max(lengths, axis=0)
    k = longest * 0
    while k < longest:
        is_plain = (k < lengths) & ~is_hot
        plain = tl.load(sources + start + k, mask=is_plain, other=0)
        addresses = tl.where(is_hot, first_piece + k * (_PIECE // _HOT) * 4 * width, plain)
        terms = vectors.load(addresses, vectors.tile_mask(k < lengths, dim, width, align), align)
        if scales is not None:
            terms *= tl.load(scales + start + k, mask=is_plain, other=1.0)[:, None]
        sums += terms
        k += 1
    targets = outputs + 4 * (tl.load(firsts + tl.program_id(1)) + dim * i)
    vectors.store(targets, sums, vectors.tile_mask(active, dim, width, align), align)


def trace_bags(features: np.ndarray, ids: Tensor, scaled: bool) -> tuple[Tensor, Tensor | None]:
    """For each id, where its bag's gradient is and, if `scaled`, what it counts for."""
    device, sources = ids.device, torch.empty_like(ids)
    scales = torch.empty_like(ids, dtype=torch.float32) if scaled else None
    grid = grid_for(features["num_bags"])
    launch(_trace_bags, device, grid, constant(features, device), ids, sources, scales)
    return sources, scales


@kernel
def _trace_bags(features: tl.tensor, ids: tl.tensor, sources: tl.tensor, scales: tl.tensor) -> None:
    feature = own_feature(features)
    bags, active = block_of(tl.load(feature + NUM_BAGS))
    starts, lengths = tl.load(feature + FIRST_ID) + bags, active.to(tl.int64)
    if tl.load(feature + OFFSETS) != 0:
        starts, lengths = bag_ranges(feature, bags, active)
    longest = tl.max(lengths, axis=0)
    k, members = longest * 0, tl.zeros([LANES], tl.int32)
    while k < longest:
        tl.store(sources + starts + k, bag_vectors(feature, bags), mask=k < lengths)
        members += is_member(feature, ids, starts + k, k < lengths).to(tl.int32)
        k += 1
    if scales is not None:
        divisors = tl.where(tl.load(feature + MEAN) != 0, tl.maximum(members, 1), 1)
        shares = tl.div_rn(tl.full([LANES], 1.0, tl.float32), divisors.to(tl.float32))
        while k > 0:
            k -= 1
            weights = weights_at(feature, starts + k, k < lengths)
            tl.store(scales + starts + k, weights * shares, mask=k < lengths)


def weight_gradients(feature: np.ndarray, plan: Plan, addresses: Tensor, result: Tensor) -> None:
    device, tile = result.device, tile_for(feature["dim"])
    sources, _ = trace_bags(feature, plan.ids, scaled=False)
    launch(
        _weight_gradients,
        device,
        grid_for(len(result), tile["height"]),
        *(constant(feature, device), plan.ids, plan.inverse, addresses, sources, result),
        **tile,
        narrow=bool(feature["encoding"].any()),
    )


@kernel
def _weight_gradients(
    feature: tl.tensor,
    ids: tl.tensor,
    inverse: tl.tensor,
    addresses: tl.tensor,
    sources: tl.tensor,
    result: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    narrow: tl.constexpr,
) -> None:
    i, active = block_of(tl.load(feature + NUM_IDS), height)
    positions = tl.load(feature + FIRST_ID) + i
    counts = is_member(feature, ids, positions, active)
    numbers = tl.load(inverse + positions, mask=counts, other=0)
    rows = tl.load(addresses + numbers, mask=counts, other=0)
    mask = vectors.tile_mask(counts, tl.load(feature + DIM), width, 1)
    values = vectors.load_rows(rows, mask, tl.load(feature + ENCODING), 1, narrow)
    gradients = vectors.load(tl.load(sources + positions, mask=counts, other=0), mask, 1)
    tl.store(result + i, tl.sum(values * gradients, axis=1), mask=active)
