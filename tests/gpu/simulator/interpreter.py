"""Make Triton's interpreter work in the simulated device's memory, and check every access."""

import dataclasses
import functools
import operator
import threading
import types

import numpy as np
import torch

from tests.gpu.simulator import memory, streams, traffic

_GRID_LIMITS = (2**31 - 1, 65535, 65535)

# The interpreter keeps the running program's number in a global.
_one_at_a_time = threading.RLock()


def install():
    from triton.runtime import interpreter

    _launch_in_place(interpreter.GridExecutor)
    _heed_declared_widths(interpreter)
    _check_accesses(interpreter)
    _keep_comparisons_boolean(interpreter)
    _patch_language_once(interpreter)
    _skip_needless_work(interpreter)


def _launch_in_place(executor):
    run = executor.__call__

    def launch(self, *args, **kwargs):
        tensors = list(_tensors((*args, *kwargs.values())))
        if any(t.is_cpu and t.numel() and not memory.is_pinned(t) for t in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        if not callable(self.grid) and any(map(int.__gt__, map(int, self.grid), _GRID_LIMITS)):
            raise RuntimeError(f"the grid {self.grid} is too large for CUDA")
        streams.issue(memory.block_of(tensor) for tensor in tensors if not tensor.is_cpu)
        traffic.count_launch(self.fn.__name__)
        # A GPU does not complain of overflow, or of what masked lanes hold.
        with _one_at_a_time, np.errstate(all="ignore"):
            run(self, *args, **kwargs)

    executor.__call__ = launch
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda self, *_: None


def _tensors(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _heed_declared_widths(interpreter):
    """The compiler does, but the interpreter makes any small number an int32, a low address too."""
    run, tl = interpreter.GridExecutor.__call__, interpreter.tl

    def widened(value, kind):
        if kind not in (tl.int64, "tl.int64"):  # It compiles a copy, with postponed annotations.
            return value
        handle = interpreter.TensorHandle(np.array([operator.index(value)], np.int64), tl.int64)
        return tl.tensor(handle, tl.int64)

    def launch(self, *args, **kwargs):
        given = dict(zip(self.arg_names, args, strict=False)) | kwargs
        kinds = self.fn.__annotations__
        run(self, **{name: widened(value, kinds.get(name)) for name, value in given.items()})

    interpreter.GridExecutor.__call__ = launch


def _check_accesses(interpreter):
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store
    swap, modify = builder.create_atomic_cas, builder.create_atomic_rmw

    def checked_load(self, pointers, mask, other, *rest, **options):
        _check("load", pointers, mask)
        if other is None:  # masked lanes are undefined then, not the interpreter's zeros
            element = pointers.get_element_ty()
            filler = np.full(4, memory.POISON, np.uint16).view(interpreter._get_np_dtype(element))
            other = interpreter.TensorHandle(np.full(pointers.data.shape, filler[0]), element)
        return load(self, pointers, mask, other, *rest, **options)

    def checked_store(self, pointers, value, mask, *rest, **options):
        _check("store", pointers, mask)
        return store(self, pointers, value, mask, *rest, **options)

    def checked_swap(self, pointers, *rest, **options):
        _check("compare-and-swap", pointers, None)
        return swap(self, pointers, *rest, **options)

    def checked_modify(self, operation, pointers, value, mask, *rest, **options):
        _check("atomic", pointers, mask)
        return modify(self, operation, pointers, value, mask, *rest, **options)

    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    builder.create_atomic_cas, builder.create_atomic_rmw = checked_swap, checked_modify


def _check(access, pointers, mask):
    addresses = pointers.data
    if mask is not None:
        addresses = addresses[np.broadcast_to(mask.data, addresses.shape).astype(bool, copy=False)]
    if not addresses.size:
        return
    width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    if int(np.bitwise_or.reduce(addresses, axis=None)) % width:
        raise RuntimeError(f"misaligned address in a {access} of {width} bytes")
    blocks = memory.heap.blocks_at(addresses, width, access)
    if pinned := [block for block in blocks if block in memory.heap.pinned]:
        streams.finish_copies(lambda tensor: memory.block_of(tensor).start in pinned)


def _keep_comparisons_boolean(interpreter):
    """It types one as its operands, so a broadcast makes integers, which 3.9 refuses as a mask."""
    builder, compute = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.binary_op

    def binary_op(self, left, right, operation):
        result = compute(self, left, right, operation)
        if result.data.dtype == np.bool_:
            result.dtype = interpreter.tl.int1
        return result

    builder.binary_op = binary_op


def _patch_language_once(interpreter):
    """The interpreter patches `triton.language` at every call of a function, for milliseconds."""
    patch = interpreter._patch_lang
    for_good = types.SimpleNamespace(restore=lambda: None)

    @functools.cache
    def patch_for(function):
        patch(function)
        return for_good

    interpreter._patch_lang = patch_for


def _skip_needless_work(interpreter):
    builder, to_numpy, known = interpreter.interpreter_builder, interpreter._get_np_dtype, {}
    # Its checks for overflow triple each integer operation, and are heeded only when debugging.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def numpy_type(kind):
        name = "pointer" if kind.scalar.is_ptr() else kind.scalar.name
        return known[name] if name in known else known.setdefault(name, to_numpy(kind))

    interpreter._get_np_dtype = numpy_type

    # A third of its time goes into making the same types and shapes over and over.
    core, blocks, tensors = interpreter.tl.core, {}, {}
    make_block, make_tensor = core.block_type.__init__, core.tensor.__init__

    def block(self, element, shape):
        key = element.name, *map(operator.index, getattr(shape, "values", shape))
        if key not in blocks:
            make_block(self, element, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    core.block_type.__init__, core.tensor.__init__ = block, tensor
