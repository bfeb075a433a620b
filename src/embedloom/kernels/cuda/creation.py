"""Gives new keys their rows, with the bits that `cpu/rows.py` gives them."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cuda import vectors
from embedloom.kernels.cuda.hashing import mix64, random_words, row_state
from embedloom.kernels.cuda.index import enter_rows
from embedloom.kernels.cuda.launching import (
    alignment_of,
    constant,
    grid_for,
    headers_at,
    kernel,
    launch,
    tile_for,
)
from embedloom.kernels.cuda.records import (
    COUNT,
    DIM,
    ENCODING,
    EXTRAS,
    KEY,
    LAST_SEEN,
    NOW,
    NUM_EXTRAS,
    ROW_BYTES,
    SEED,
    STORE_WORDS,
    WEIGHTS,
    block_of,
    entries_of,
    field,
    float32s,
    has_work,
    int64s,
    row_address,
    segment_of,
)
from embedloom.kernels.plans import KeySet, Selection

_DISTRIBUTION, _COVERAGE = field(layout.STORE, "distribution"), field(layout.STORE, "coverage")
_SCALE, _CENTER = field(layout.STORE, "scale"), field(layout.STORE, "center")
_CLEAN_FROM, _TIERED = field(layout.STORE, "clean_from"), field(layout.STORE, "tiered")
_FILL = field(layout.PAGES, "fill")
_NORMAL = tl.constexpr(layout.NORMAL)
_QUANTILE, _DEGREE = tl.constexpr(layout.QUANTILE), tl.constexpr(len(layout.QUANTILE))


def append(
    stores: np.ndarray,
    sizes: np.ndarray,
    source: KeySet,
    new: Selection,
    rows: Tensor,
    draw_weights: bool,
) -> None:
    device, headers = rows.device, headers_at(stores)
    tables, firsts = constant(headers, device), constant(sizes, device)
    align = alignment_of(headers["dim"])
    tile = tile_for(headers["dim"], align)
    launch(
        _create,
        device,
        grid_for(new.most, tile["height"]),
        *(tables, firsts, new.bounds, new.places, source.keys, source.counts, rows),
        int(draw_weights),
        **tile,
        align=align,
        narrow=bool(headers["encoding"].any()),
    )
    enter_rows(tables, firsts, new.bounds, int(new.most.max()), len(stores))


@kernel
def _create(
    stores: tl.tensor,
    firsts: tl.tensor,
    bounds: tl.tensor,
    places: tl.tensor,
    all_keys: tl.tensor,
    counts: tl.tensor,
    all_rows: tl.tensor,
    draw_weights: tl.int64,
    height: tl.constexpr,
    width: tl.constexpr,
    align: tl.constexpr,
    narrow: tl.constexpr,
) -> None:
    store = stores + tl.program_id(1) * STORE_WORDS
    first, size = segment_of(bounds)
    if has_work(size, height):
        i, active = block_of(size, height)
        place = tl.load(places + first + i, mask=active, other=0)
        keys = tl.load(all_keys + place, mask=active, other=0)
        rows = tl.load(firsts + tl.program_id(1)) + i
        tl.store(all_rows + place, rows, mask=active)
        entries = entries_of(store, rows, active)
        tl.store(entries + KEY, keys, mask=active)
        tl.store(entries + COUNT, tl.load(counts + place, mask=active, other=0), mask=active)
        tl.store(entries + LAST_SEEN, tl.load(store + NOW), mask=active)
        _fill_extras(store, rows, active, width)
        weights = tl.load(store + WEIGHTS)
        if (draw_weights != 0) & (weights != 0) & (tl.load(store + _TIERED) == 0):
            states = row_state(tl.load(store + SEED), keys)
            mask = vectors.tile_mask(active, tl.load(store + DIM), width, align)
            addresses, encoding = row_address(weights, rows, active), tl.load(store + ENCODING)
            values = _draw(store, states, width)
            vectors.store_rows(addresses, values, mask, encoding, mix64(states), align, narrow)


@triton.jit
def _fill_extras(store: tl.tensor, rows: tl.tensor, active: tl.tensor, width: tl.constexpr) -> None:
    extra = tl.load(store + NUM_EXTRAS)
    while extra > 0:
        extra -= 1
        pages = tl.load(int64s(tl.load(store + EXTRAS)) + extra)
        fill = tl.load(float32s(pages) + _FILL)
        dirty = active & (rows < tl.where(fill != 0, 1 << 32, tl.load(store + _CLEAN_FROM)))
        mask = vectors.tile_mask(dirty, tl.load(int64s(pages) + ROW_BYTES) // 4, width, 1)
        vectors.store(row_address(pages, rows, dirty), fill, mask, 1)


@triton.jit
def _draw(store: tl.tensor, states: tl.tensor, width: tl.constexpr) -> tl.tensor:
    settings = float32s(store)
    whole = (random_words(states, width) >> 8).to(tl.float32)
    values = (whole - (2.0**23 - 0.5)) * 2.0**-23  # Uniform in (-1, 1).
    if tl.load(store + _DISTRIBUTION) == _NORMAL:
        tail = 1.0 - tl.abs(values) * tl.load(settings + _COVERAGE)
        t = 1.0 - tl.sqrt_rn(tl.sqrt_rn(tl.sqrt_rn(tail)))
        quantile = tl.zeros_like(t)
        for power in tl.static_range(_DEGREE):
            quantile = (quantile + _QUANTILE[power]) * t
        values = vectors.with_sign_of(quantile, values)
    return values * tl.load(settings + _SCALE) + tl.load(settings + _CENTER)
