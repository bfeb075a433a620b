"""A linear layer's matrix products, with bias, ReLU or ReLU's gradient, into recycled memory.

`product` chooses between torch and two kernels of our own. For those, the right matrix is first
packed into narrow panels. Each task then keeps some rows of the left matrix in its core's cache,
and runs the panels past them. One kernel is dense; the other skips the zeros that ReLU leaves.
"""

import math
from typing import Any

import torch
from numba.core import cgutils, types
from torch import Tensor

from embedloom.kernels.cpu import memory, pointers
from embedloom.kernels.cpu.pointers import LINE, instruction, int64s
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.dense.tiles import (
    BLOCK,
    FEATURES,
    I64,
    LANES,
    MATRIX,
    NOTHING,
    PROCESSOR,
    ROWS,
    Epilogue,
    Vectors,
    add_product,
    copy_block,
    part_of,
    prefetch,
    tile_product,
    transpose,
)

# torch's float32 products come from MKL, which is at its best on Intel's processors and not on
# AMD's. Only those have SSE4a.
_OWN_KERNEL = "+sse4a" in FEATURES and "+avx2" in FEATURES
# A row of 64 sums is too few registers to keep AVX-512 busy, but Zen 4 runs that at half width.
_SKIPPING_PAYS = "+avx512f" not in FEATURES or PROCESSOR == "znver4"
_FEWEST_OWN_TERMS, _FEWEST_OWN_ROWS = 1 << 22, 64
_HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and (
    torch.ops.mkldnn._is_mkldnn_bf16_supported()
)


def is_faster_than_torch(terms: int, dtype: torch.dtype) -> bool:
    """Whether layers with this many multiplications in all are worth the overhead of fusing."""
    if dtype == torch.bfloat16 and not _HAS_BFLOAT16:
        return terms >= 1 << 18
    if dtype == torch.float32 and _OWN_KERNEL:
        return terms >= 1 << 24
    return terms >= 1 << 27


def product(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    relu: bool = False,
    gate: Tensor | None = None,
    after_relu: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`left @ right + bias`, with 0 where `gate`, or with `relu` the result, is not positive.

    Each of `left` and `right` is contiguous, or its transpose is. The others are contiguous.
    But `right` and `out` may be a range of the columns of a contiguous matrix.
    `after_relu` says that about half of `left` is zero.
    """
    if left.dtype == torch.bfloat16 and not _HAS_BFLOAT16:
        # The same sums as bfloat16 instructions make. torch's stand-in is 6 to 100 times slower.
        bias, gate = (tensor if tensor is None else _widened(tensor) for tensor in (bias, gate))
        exact = product(
            _widened(left), _widened(right), bias, relu=relu, gate=gate, after_relu=after_relu
        )
        return converted(exact, torch.bfloat16) if out is None else out.copy_(exact)
    out = _empty(len(left), right.shape[1], dtype=left.dtype) if out is None else out
    terms = left.numel() * right.shape[1]
    is_large = terms >= _FEWEST_OWN_TERMS and len(left) >= _FEWEST_OWN_ROWS
    if _OWN_KERNEL and left.dtype == torch.float32 and is_large:
        skip_zeros = after_relu and _SKIPPING_PAYS and min(right.shape) >= 128
        multiply(left, right, out, bias, relu, gate, skip_zeros=skip_zeros)
        return out
    if bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias, left, right, out=out)
    if gate is not None:
        relu_gradient(out, gate, out)
    return out.relu_() if relu else out


def product_around(left: Tensor, right: Tensor, skipped: range, *, after_relu: bool) -> Tensor:
    """`left @ right` for a contiguous `right`, but with zeros in a range of the columns."""
    out = _empty(len(left), right.shape[1], dtype=left.dtype)
    out[:, skipped.start : skipped.stop] = 0
    for start, stop in (0, skipped.start), (skipped.stop, right.shape[1]):
        if start < stop:
            product(left, right[:, start:stop], after_relu=after_relu, out=out[:, start:stop])
    return out


def relu_gradient(values: Tensor, gate: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `values` with 0 where `gate` is not positive."""
    out = _empty(*values.shape, dtype=values.dtype) if out is None else out
    return torch.ops.aten.threshold_backward.grad_input(values, gate, 0, grad_input=out)


def converted(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values contiguous and of that type, copying only if needed."""
    if values.dtype == dtype and values.is_contiguous():
        return values
    return _empty(*values.shape, dtype=dtype).copy_(values)


def _widened(values: Tensor) -> Tensor:
    if values.is_contiguous():
        return converted(values, torch.float32)
    return converted(values.T, torch.float32).T


def _empty(*shape: int, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return memory.empty(*shape)
    count = torch.Size(shape).numel()
    return memory.empty((count + 1) // 2).view(dtype)[:count].view(shape).detach()


_WIDTH = 64 if LANES == 16 else 16
_ROWS_IN_TASK = 8 * ROWS
_TASKS_PER_THREAD = 8
_MOST_TERMS = 1024

_tile_product = tile_product(_WIDTH)


def multiply(
    left: Tensor,
    right: Tensor,
    out: Tensor,
    bias: Tensor | None,
    relu: bool,
    gate: Tensor | None,
    *,
    skip_zeros: bool = False,
) -> None:
    """`product` by our own kernels, in float32, into `out`."""
    (rows, terms), columns = left.shape, right.shape[1]
    kernel, width, rows_in_task = (
        (_multiply_sparse, _SPARSE_WIDTH, _SPARSE_ROWS)
        if skip_zeros
        else (_multiply_dense, _WIDTH, _ROWS_IN_TASK)
    )
    # A long sum is cut into pieces, so that a task's rows and one panel fit the cache.
    depth = _rounded(math.ceil(terms / math.ceil(terms / _MOST_TERMS)), BLOCK)
    panels = memory.empty(math.ceil(columns / width), depth, width)
    # Rows that are a power of two apart would evict one another from the cache.
    transposed = None if left.is_contiguous() else memory.empty(_rounded(rows, BLOCK), depth + 16)
    blocks = math.ceil(rows / rows_in_task)
    spans = min(len(panels), math.ceil(_TASKS_PER_THREAD * torch.get_num_threads() / blocks))
    target = out.data_ptr(), 4 * out.stride(0)
    addend = NOTHING if bias is None else (bias.data_ptr(), 0)
    packed = panels.data_ptr(), 4 * depth * width, width
    for start in range(0, terms, depth):
        size, is_last = min(depth, terms - start), start + depth >= terms
        if right.is_contiguous() or right.stride(1) == 1:
            step = 4 * right.stride(0)
            _pack(size, packed, (right.data_ptr() + start * step, step), columns)
        else:
            _pack_transposed(columns, packed, (right.data_ptr() + 4 * start, 4 * terms), size)
        if transposed is None:
            own_rows = left.data_ptr() + 4 * start, 4 * terms
        else:
            own_rows = transposed.data_ptr(), 4 * (depth + 16)
            source = left.data_ptr() + 4 * start * rows, 4 * rows
            _pack_transposed(size, (own_rows[0], 0, depth + 16), source, rows)
        cut = (gate.data_ptr(), 4 * columns) if is_last and gate is not None else NOTHING
        shape, tasks = (rows, columns, size), (blocks, spans)
        kernel(
            blocks * spans, shape, tasks, own_rows, packed, target, addend, cut, relu and is_last
        )
        addend = target


def _rounded(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


@parallel(grain=64)
def _pack(_: int, start: int, stop: int, panels: tuple, source: tuple, columns: int) -> None:
    """Copy rows of `source` into the panels: (address, bytes between them, width)."""
    address, panel_bytes, width = panels
    for low in range(start, stop, BLOCK):
        for number in range((columns + width - 1) // width):
            for row in range(low, min(low + BLOCK, stop)):
                to = address + number * panel_bytes + 4 * row * width
                for column in range(number * width, (number + 1) * width, BLOCK):
                    copy_block(to, source[0] + row * source[1] + 4 * column, columns - column)
                    to += 4 * BLOCK


@parallel(grain=16)
def _pack_transposed(
    _: int, start: int, stop: int, panels: tuple, source: tuple, columns: int
) -> None:
    """Rows of `source` become columns of the panels."""
    address, panel_bytes, width = panels
    out = address + start // width * panel_bytes + 4 * (start % width), 4 * width
    transpose(out, (source[0] + start * source[1], source[1]), stop - start, columns)


@parallel(grain=1)
def _multiply_dense(
    _: int,
    task: int,
    next_task: int,
    shape: tuple,
    tasks: tuple,
    left: tuple,
    panels: tuple,
    out: tuple,
    addend: tuple,
    gate: tuple,
    relu: bool,
) -> None:
    (rows, columns, depth), (blocks, spans) = shape, tasks
    tiles, count = (rows + ROWS - 1) // ROWS, (columns + _WIDTH - 1) // _WIDTH
    block, span = task // spans, task % spans
    low, high = tiles * block // blocks, tiles * (block + 1) // blocks
    share = 4 * _WIDTH // (high - low)  # of the next panel, for each tile to fetch
    for number in range(count * span // spans, count * (span + 1) // spans):
        column, panel = number * _WIDTH, panels[0] + number * panels[1]
        for tile in range(low, high):
            row = tile * ROWS
            _tile_product(
                (rows - row, columns - column, depth),
                (left[0] + row * left[1], left[1]),
                (panel, 4 * _WIDTH),
                (panel + panels[1] + (tile - low) * share * depth, share),
                part_of(out, row, column),
                part_of(addend, row, column),
                part_of(gate, row, column),
                relu,
            )


_SPARSE_WIDTH = _SPARSE_ROWS = 64
_GROUP = 64
_ROW_BYTES = 4 * _SPARSE_WIDTH
_SUMS_BYTES, _MASKS_BYTES = _SPARSE_ROWS * _ROW_BYTES, _SPARSE_ROWS * _MOST_TERMS // 8


@instruction(types.int64())
def _scratch(builder: Any) -> Any:
    room = cgutils.alloca_once(builder, cgutils.int8_t, _SUMS_BYTES + _MASKS_BYTES)
    room.align = LINE
    return builder.ptrtoint(room, I64)


@instruction(types.int64(types.int64, types.int64))
def _not_zero(builder: Any, terms: Any, count: Any) -> Any:
    vectors = Vectors(builder, _GROUP, count)
    return builder.bitcast(builder.fcmp_unordered("!=", vectors.load(terms), vectors.zeros), I64)


@instruction(types.void(*[types.int64] * 5, types.boolean))
def _add_terms(
    builder: Any, mask: Any, terms: Any, rows: Any, ahead: Any, sums: Any, is_first: Any
) -> None:
    vectors = Vectors(builder, _SPARSE_WIDTH)
    for line in range(0, _ROW_BYTES, LINE):
        prefetch(builder, builder.add(ahead, I64(line)))
    total, left = (cgutils.alloca_once_value(builder, value) for value in (vectors.zeros, mask))
    with builder.if_then(builder.not_(is_first)):
        builder.store(vectors.load(sums), total)
    loop, done = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(cgutils.is_null(builder, mask), done, loop)
    builder.position_at_end(loop)
    bits = builder.load(left)
    index, bits = (
        builder.cttz(bits, cgutils.true_bit),
        builder.and_(bits, builder.sub(bits, I64(1))),
    )
    builder.store(bits, left)
    row = vectors.load(builder.add(rows, builder.mul(index, I64(_ROW_BYTES))))
    add_product(builder, total, terms, index, row)
    builder.cbranch(cgutils.is_null(builder, bits), done, loop)
    builder.position_at_end(done)
    vectors.store(sums, builder.load(total))


@instruction(types.void(*[MATRIX] * 3, types.boolean))
def _prepare(builder: Any, *epilogue: Any) -> None:
    Epilogue(builder, _SPARSE_WIDTH, I64(1), 1, epilogue).prefetch()


@instruction(types.void(types.int64, types.int64, *[MATRIX] * 3, types.boolean))
def _finish(builder: Any, sums: Any, columns: Any, *epilogue: Any) -> None:
    Epilogue(builder, _SPARSE_WIDTH, I64(1), 1, epilogue).store(
        [Vectors(builder, _SPARSE_WIDTH).load(sums)], columns
    )


@parallel(grain=1)
def _multiply_sparse(
    _: int,
    task: int,
    next_task: int,
    shape: tuple,
    tasks: tuple,
    left: tuple,
    panels: tuple,
    out: tuple,
    addend: tuple,
    gate: tuple,
    relu: bool,
) -> None:
    """Take a row's terms 64 at a time, by a bit mask of those that are not zero.

    The 64 rows of the panel that they pick from stay in the innermost cache for all of a task.
    """
    (rows, columns, depth), (blocks, spans) = shape, tasks
    groups, count = (depth + _GROUP - 1) // _GROUP, (columns + _SPARSE_WIDTH - 1) // _SPARSE_WIDTH
    block, span = task // spans, task % spans
    low, high = rows * block // blocks, rows * (block + 1) // blocks
    sums = _scratch()
    masks = int64s(sums + _SUMS_BYTES)
    for row in range(low, high):
        for group in range(groups):
            terms = left[0] + row * left[1] + 4 * group * _GROUP
            masks[group * _SPARSE_ROWS + row - low] = _not_zero(terms, depth - group * _GROUP)
    for number in range(count * span // spans, count * (span + 1) // spans):
        column, panel = number * _SPARSE_WIDTH, panels[0] + number * panels[1]
        for group in range(groups):
            own = panel + group * _GROUP * _ROW_BYTES
            following = own + _GROUP * _ROW_BYTES if group < groups - 1 else panel + panels[1]
            for row in range(low, high):
                place, terms = row - low, left[0] + row * left[1] + 4 * group * _GROUP
                for line in range(0, 4 * _GROUP, LINE):
                    pointers.prefetch(terms + left[1] + line)
                mask, at = masks[group * _SPARSE_ROWS + place], place * _ROW_BYTES
                _add_terms(mask, terms, own, following + at, sums + at, group == 0)
                if group >= groups - 2:
                    epilogue = (
                        part_of(out, row, column),
                        part_of(addend, row, column),
                        part_of(gate, row, column),
                    )
                    if group == groups - 1:
                        _finish(
                            sums + at, columns - column, epilogue[0], epilogue[1], epilogue[2], relu
                        )
                    else:
                        _prepare(epilogue[0], epilogue[1], epilogue[2], relu)
