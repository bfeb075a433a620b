"""Runs kernels on torch's own OpenMP threads.

Numba's thread pools would spin against torch's, and none that it ships survives both a fork and
concurrent callers. Here a kernel enters `GOMP_parallel` itself, just as a torch operator does.
`embedloom.forking` makes that safe across a fork.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from embedloom.kernels.cpu.jit import helper, kernel

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WORKER = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
_LAUNCHER = ir.FunctionType(ir.VoidType(), [_WORKER.as_pointer(), cgutils.voidptr_t, _I32, _I32])


def _find_launcher() -> int:
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _ThreadState(threading.local):
    launcher = _find_launcher()


_state = _ThreadState()


def work_alone() -> None:
    """From now on, run the calling thread's kernels on that thread only."""
    _state.launcher = 0


def parallel(grain: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile `body(segment, start, stop, *args)` into `run(bounds, *args)`.

    Segment `s` is the range `bounds[s]:bounds[s + 1]`; an integer stands for one segment of that
    length. Threads take `grain` elements at a time, and a body never sees two segments at once.
    The cuts do not depend on the thread count. Tensors among `args` arrive as arrays.
    """

    def decorate(body: Callable[..., None]) -> Callable[..., None]:
        compiled_body = helper(body)

        def task(number: int, bounds: np.ndarray, args: tuple) -> None:
            start = number * grain
            stop = min(start + grain, bounds[len(bounds) - 1])
            segment = _segment_of(bounds, start)
            while start < stop:
                end = min(stop, bounds[segment + 1])
                if start < end:
                    compiled_body(segment, start, end, *args)
                start = end
                segment += 1

        run_tasks = _task_runner(helper(_named_after(body, task)))

        def launch(launcher: int, threads: int, bounds: np.ndarray, args: tuple) -> None:
            tasks = (bounds[len(bounds) - 1] + grain - 1) // grain
            run_tasks(launcher if tasks > 1 and threads > 1 else 0, threads, tasks, bounds, args)

        compiled_launch = kernel(_named_after(body, launch), source=body)

        @functools.wraps(body)
        def run(bounds: np.ndarray | int, *args: Any) -> None:
            if isinstance(bounds, int):
                bounds = np.array((0, bounds), np.int64)
            arrays = tuple([arg.numpy() if isinstance(arg, torch.Tensor) else arg for arg in args])
            # Always the whole team: OpenMP would end the threads that a smaller one leaves out.
            compiled_launch(_state.launcher, torch.get_num_threads(), bounds, arrays)

        return run

    return decorate


@helper
def _segment_of(bounds: np.ndarray, position: int) -> int:
    low, high = 0, len(bounds) - 1
    while high - low > 1:
        middle = (low + high) // 2
        if bounds[middle] <= position:
            low = middle
        else:
            high = middle
    return low


def _named_after(body: Callable[..., None], function: Any) -> Any:
    """Numba derives symbols and cache files from the name, which closures would share."""
    function.__qualname__ = f"{body.__module__}.{body.__qualname__}.{function.__name__}"
    return function


def _task_runner(task: Any) -> Any:
    """An instruction that has a team call `task(number, bounds, args)` for each number."""

    @intrinsic
    def run_tasks(
        typing_context: Any, launcher: Any, threads: Any, tasks: Any, bounds: Any, args: Any
    ) -> Any:
        task_types = (types.int64, bounds, args)
        task.compile(task_types)
        compiled = task.overloads[task_types]

        def generate(context: Any, builder: Any, call: Any, values: Any) -> Any:
            launcher, threads, *shared = values
            work = cgutils.make_anonymous_struct(builder, [_I64(0), *shared])
            pointer = builder.bitcast(cgutils.alloca_once_value(builder, work), cgutils.voidptr_t)
            worker = _emit_worker(context, builder.module, compiled, work.type)
            with builder.if_else(cgutils.is_null(builder, launcher)) as (alone, together):
                with alone:
                    builder.call(worker, [pointer])
                with together:
                    enter = builder.inttoptr(launcher, _LAUNCHER.as_pointer())
                    builder.call(enter, [worker, pointer, builder.trunc(threads, _I32), _I32(0)])
            return context.get_dummy_value()

        return types.void(types.int64, types.int64, types.int64, bounds, args), generate

    return run_tasks


def _emit_worker(context: Any, module: Any, task: Any, work_type: Any) -> Any:
    """What each thread runs: take the next task from a shared counter until none is left."""
    context.add_linking_libs([task.library])
    worker = ir.Function(module, _WORKER, module.get_unique_name("worker"))
    worker.linkage = "internal"
    worker.attributes.add("noinline")
    builder = ir.IRBuilder(worker.append_basic_block())
    work = builder.bitcast(worker.args[0], work_type.as_pointer())
    counter, *fields = (cgutils.gep_inbounds(builder, work, 0, field) for field in range(4))
    tasks, bounds, args = map(builder.load, fields)
    take, run, done = (worker.append_basic_block() for _ in range(3))
    builder.branch(take)
    with builder.goto_block(take):
        number = builder.atomic_rmw("add", counter, _I64(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", number, tasks), run, done)
    builder.position_at_end(run)
    context.call_internal_no_propagate(builder, task.fndesc, task.signature, [number, bounds, args])
    builder.branch(take)
    builder.position_at_end(done)
    builder.ret_void()
    return worker
