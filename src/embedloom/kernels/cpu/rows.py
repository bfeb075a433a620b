"""Row storage: reading and writing float32, bfloat16 and float16, and creating and moving rows."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from embedloom.kernels.cpu.hashing import emit_random_words, mix64, random_24_bits, row_state
from embedloom.kernels.cpu.index import Columns, enter_rows, erase, prefetch_slot, repoint
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.lanes import (
    FLOATS,
    PAIR,
    STRIP,
    WIDTH,
    WORDS,
    emit_load,
    emit_store,
    join,
    lanes,
    line_of,
    load,
    load_like,
    magnitude,
    splat,
    sqrt,
    store,
    store_whole,
    strip_of,
    with_sign_of,
)
from embedloom.kernels.cpu.pointers import (
    address_of,
    copy_bytes,
    entry_at,
    float32s,
    instruction,
    int64s,
    open_pages,
    pages_at,
    prefetch,
    prefetch_bytes,
    row_address,
    rows_ahead,
    store_at,
)
from embedloom.kernels.cpu.threads import Team, parallel, shared
from embedloom.kernels.layout import BFLOAT16, FLOAT32, NO_ROW, NORMAL, QUANTILE

_HALF_WORDS = ir.VectorType(ir.IntType(16), WIDTH)
_REBIAS = (127 - 15) << 23  # From float16's exponent to float32's.
_SMALLEST_NORMAL = _REBIAS + (1 << 23)  # float16's, as the bits of a float32.
_INFINITY = 0x7F800000


@helper
def load_row(row: int, start: int, dim: int, encoding: int) -> Any:
    if encoding == FLOAT32:
        return load(row, start, dim)
    return _load_narrow(row, start, dim, encoding == BFLOAT16)


@helper
def load_line(row: int, start: int, encoding: int) -> Any:
    """The `PAIR` elements from `start` on, which the row must have."""
    if encoding == FLOAT32:
        return load_like(line_of(0.0), row + 4 * start)
    end = start + PAIR
    return join(load_row(row, start, end, encoding), load_row(row, start + WIDTH, end, encoding))


@helper
def store_row(row: int, start: int, dim: int, encoding: int, value: Any, noise: Any) -> None:
    """A 16-bit row is rounded up or down at random, seeded by `noise`, so small updates count."""
    if encoding == FLOAT32:
        store(row, start, dim, value)
    else:
        _store_narrow(row, start, dim, encoding == BFLOAT16, value, noise)


@helper
def element_bytes(encoding: int) -> int:
    return 4 if encoding == FLOAT32 else 2


def _words(value: int) -> Any:
    return WORDS([value] * WIDTH)


def _on_floats(builder: Any, operation: Any, left: Any, right: Any) -> Any:
    result = operation(builder.bitcast(left, FLOATS), builder.bitcast(right, FLOATS))
    return builder.bitcast(result, WORDS)


@instruction(lanes(types.int64, types.int64, types.int64, types.boolean))
def _load_narrow(builder: Any, row: Any, start: Any, dim: Any, is_bfloat: Any) -> Any:
    stored = builder.zext(emit_load(builder, _HALF_WORDS, row, start, dim), WORDS)
    bfloat = builder.shl(stored, _words(16))
    # float16 by integer steps: the processor may have no instruction for it.
    size = builder.and_(stored, _words(0x7FFF))
    half = builder.add(builder.shl(size, _words(13)), _words(_REBIAS))
    lifted = builder.add(half, _words(1 << 23))
    subnormal = _on_floats(builder, builder.fsub, lifted, _words(_SMALLEST_NORMAL))
    half = builder.select(builder.icmp_signed("<", size, _words(0x400)), subnormal, half)
    special = builder.icmp_signed(">=", size, _words(0x7C00))
    half = builder.select(special, builder.or_(half, _words(_INFINITY)), half)
    half = builder.or_(half, builder.and_(bfloat, _words(0x80000000)))
    return builder.bitcast(builder.select(is_bfloat, bfloat, half), FLOATS)


@instruction(types.void(types.int64, types.int64, types.int64, types.boolean, lanes, types.uint64))
def _store_narrow(
    builder: Any, row: Any, start: Any, dim: Any, is_bfloat: Any, value: Any, noise: Any
) -> None:
    bits = builder.bitcast(value, WORDS)
    size = builder.and_(bits, _words(0x7FFFFFFF))
    random = emit_random_words(builder, noise, start)

    def drop_bits(words: Any, count: int) -> Any:
        nudged = builder.add(words, builder.lshr(random, _words(32 - count)))
        return builder.lshr(nudged, _words(count))

    # Adding the smallest normal number lines a subnormal's bits up like those of a normal one.
    lifted = _on_floats(builder, builder.fadd, size, _words(_SMALLEST_NORMAL))
    rebiased = builder.select(
        builder.icmp_signed("<", size, _words(_SMALLEST_NORMAL)),
        builder.sub(lifted, _words(_SMALLEST_NORMAL)),
        builder.sub(size, _words(_REBIAS)),
    )
    half = drop_bits(rebiased, 13)
    half = builder.select(builder.icmp_signed("<", half, _words(0x7C00)), half, _words(0x7C00))
    rounded = builder.select(is_bfloat, drop_bits(size, 16), half)
    is_nan = builder.icmp_signed(">", size, _words(_INFINITY))
    rounded = builder.select(is_nan, _words(0x7FFF), rounded)
    sign = builder.and_(builder.lshr(bits, _words(16)), _words(0x8000))
    emit_store(builder, builder.trunc(builder.or_(rounded, sign), _HALF_WORDS), row, start, dim)


@helper
def _draw(zeros: Any, store: Any, state: Any, start: int) -> Any:
    value = (
        random_24_bits(zeros, state, start) - (2.0**23 - 0.5)
    ) * 2.0**-23  # Uniform in (-1, 1).
    if store.distribution == NORMAL:
        t = 1.0 - sqrt(sqrt(sqrt(1.0 - magnitude(value) * store.coverage)))
        quantile = zeros
        for coefficient in QUANTILE:
            quantile = (quantile + coefficient) * t
        value = with_sign_of(quantile, value)
    return value * store.scale + store.center


@helper
def _draw_row(store: Any, key: int, row: int) -> None:
    """Each value is a long chain of steps, so wide vectors keep more of the processor busy."""
    dim, encoding, state = store.dim, store.encoding, row_state(store.seed, key)
    in_strips, in_lines = (dim - dim % STRIP, dim - dim % PAIR) if encoding == FLOAT32 else (0, 0)
    for j in range(0, in_strips, STRIP):
        store_whole(row + 4 * j, _draw(strip_of(0.0), store, state, j))
    for j in range(in_strips, in_lines, PAIR):
        store_whole(row + 4 * j, _draw(line_of(0.0), store, state, j))
    for j in range(in_lines, dim, WIDTH):
        store_row(row, j, dim, encoding, _draw(splat(0.0), store, state, j), mix64(state))


@shared(grain=512)
def _create(
    table: int,
    start: int,
    stop: int,
    stores: np.ndarray,
    bounds: np.ndarray,
    places: Any,
    columns: Columns,
    rows: Any,
    draw_weights: bool,
) -> None:
    store, (keys, counts, times) = store_at(stores[table]), columns
    entries, offset = open_pages(store.entries), store.size - bounds[table]
    for i in range(start, stop):
        entry, place = entry_at(row_address(entries, i + offset)), places[i]
        entry.key, entry.count = int64s(keys)[place], int64s(counts)[place]
        entry.last_seen = int64s(times)[place] if times else store.now
        rows[place] = i + offset
    enter_rows(store, start + offset, stop + offset)
    for extra in range(store.num_extras):
        header = int64s(store.extras)[extra]
        pages, fill = open_pages(header), pages_at(header).fill
        for i in range(start, stop):  # Zeros too: see `memory.touch`.
            values = float32s(row_address(pages, i + offset))
            for j in range(pages[2] // 4):
                values[j] = fill
    if draw_weights and store.weights and not store.tiered:
        weights = open_pages(store.weights)
        for i in range(start, stop):
            _draw_row(store, int64s(keys)[places[i]], row_address(weights, i + offset))


@kernel
def create(
    team: Team,
    bounds: np.ndarray,
    stores: np.ndarray,
    places: int,
    columns: Columns,
    rows: int,
    draw_weights: bool,
) -> None:
    """Give the keys at `places` the rows after each store's last, with every column written."""
    _create(team, bounds, stores, bounds, int64s(places), columns, int64s(rows), draw_weights)


@parallel(grain=512)
def draw_rows(
    _: int, start: int, stop: int, store: int, keys: np.ndarray, target: int, stride: int
) -> None:
    for i in range(start, stop):
        _draw_row(store_at(store), keys[i], target + i * stride)


@shared(grain=1024)
def _move(
    table: int, start: int, stop: int, stores: np.ndarray, sources: Any, targets: Any
) -> None:
    """Move rows, with every column, to places that are free. A table's sources end at a -1."""
    store = store_at(stores[table])
    while stop > start and sources[stop - 1] == NO_ROW:
        stop -= 1
    entries = open_pages(store.entries)
    for i in range(start, stop):
        prefetch_slot(store, entry_at(row_address(entries, sources[min(i + 16, stop - 1)])).key)
        repoint(store, entry_at(row_address(entries, sources[i])).key, sources[i], targets[i])
    for column in range(-2, store.num_extras):
        header = store.entries if column == -2 else store.weights * (not store.tiered)
        if column >= 0:
            header = int64s(store.extras)[column]
        if header:
            pages = open_pages(header)
            size, ahead = pages[2], rows_ahead(pages[2])
            for i in range(start, stop):
                prefetch_bytes(row_address(pages, targets[min(i + ahead, stop - 1)]), size)
                copy_bytes(row_address(pages, targets[i]), row_address(pages, sources[i]), size)


@kernel
def remove(
    team: Team,
    bounds: np.ndarray,
    stores: np.ndarray,
    sizes: np.ndarray,
    rows: int,
    room: np.ndarray,
) -> None:
    """Remove distinct rows, and fill the holes with the rows beyond the new `sizes`."""
    sources, targets = int64s(address_of(room)), int64s(address_of(room) + room.strides[0])
    erase(team, (0, len(stores)), bounds, stores, sizes, int64s(rows), sources, targets)
    _move(team, bounds, stores, sources, targets)


@shared(grain=4096)
def _locate(
    table: int, start: int, stop: int, stores: np.ndarray, rows: Any, addresses: Any
) -> None:
    store = store_at(stores[table])
    weights, default = open_pages(store.weights), store.default_row
    for i in range(start, stop):
        address = row_address(weights, max(rows[i], 0))
        addresses[i] = default if rows[i] == NO_ROW else address


@kernel
def locate(team: Team, bounds: np.ndarray, stores: np.ndarray, rows: int, addresses: int) -> None:
    """Where each row's weights are. A key without a row gets the default row."""
    _locate(team, bounds, stores, int64s(rows), int64s(addresses))


@parallel(grain=2048)
def transfer(
    _: int,
    start: int,
    stop: int,
    header: int,
    offset: int,
    size: int,
    rows: np.ndarray,
    packed: int,
    stride: int,
    into_pages: bool,
) -> None:
    """Copy `size` bytes at `offset` of each row to or from the rows of an array."""
    pages, ahead = open_pages(header), rows_ahead(size)
    for i in range(start, stop):
        coming = row_address(pages, rows[min(i + ahead, stop - 1)]) + offset
        prefetch_bytes(coming, size)
        prefetch(coming + size - 1)
        stored, outside = row_address(pages, rows[i]) + offset, packed + i * stride
        if into_pages:
            copy_bytes(stored, outside, size)
        else:
            copy_bytes(outside, stored, size)


@parallel(grain=4096)
def raise_to_one(_: int, start: int, stop: int, header: int, rows: np.ndarray) -> None:
    pages = open_pages(header)
    for i in range(start, stop):
        prefetch(row_address(pages, max(rows[min(i + 16, stop - 1)], 0)))
        if rows[i] != NO_ROW:
            value = float32s(row_address(pages, rows[i]))
            value[0] = max(value[0], np.float32(1))
