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
from embedloom.kernels.cpu.pointers import LINE, count_up, int64s, stack_memory

Team = tuple[int, int]
"""The address of the function that starts the threads, or 0, and their number."""

_MOST_SHARES = 64
_new_counters = stack_memory(LINE * (1 + _MOST_SHARES))

_I32 = ir.IntType(32)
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


def team() -> Team:
    """Return the calling thread's team, for a kernel that runs a `shared` loop."""
    # Always the whole team: OpenMP would end the threads that a smaller one leaves out.
    return _state.launcher, torch.get_num_threads()


def shared(grain: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile `body(segment, start, stop, *args)` into the helper `run(team, bounds, *args)`.

    Segment `s` is the range `bounds[s]:bounds[s + 1]`. Threads take `grain` elements at a time, and
    a body never sees two segments at once. The cuts do not depend on the thread count.

    Each thread has a share of consecutive tasks, and helps with the others' once it is through. So
    it finds in its cache what it wrote in the last loop, and no two wait for the same new page.
    """

    def decorate(body: Callable[..., None]) -> Callable[..., None]:
        compiled_body = helper(body)

        def task(number: int, bounds: Any, args: tuple) -> None:
            start = number * grain
            stop = min(start + grain, bounds[len(bounds) - 1])
            segment = _segment_of(bounds, start)
            while start < stop:
                end = min(stop, bounds[segment + 1])
                if start < end:
                    compiled_body(segment, start, end, *args)
                start = end
                segment += 1

        compiled_task = helper(_named_after(body, task))

        def work(counters: int, shares: int, bounds: Any, args: tuple) -> None:
            tasks, own = (bounds[len(bounds) - 1] + grain - 1) // grain, count_up(counters)
            for turn in range(own, own + shares):
                share = turn % shares
                counter, end = counters + LINE * (1 + share), tasks * (share + 1) // shares
                while int64s(counter)[0] < end:
                    number = count_up(counter)
                    if number < end:
                        compiled_task(number, bounds, args)

        start_team = _team_starter(helper(_named_after(body, work)))

        def run(team: Team, bounds: Any, *args: Any) -> None:
            launcher, threads = team
            tasks, counters = (bounds[len(bounds) - 1] + grain - 1) // grain, _new_counters()
            shares = max(min(threads, tasks, _MOST_SHARES), 1) if launcher else 1
            int64s(counters)[0] = 0
            for share in range(shares):
                int64s(counters + LINE * (1 + share))[0] = tasks * share // shares
            start_team(launcher if shares > 1 else 0, threads, counters, shares, bounds, args)

        return helper(_named_after(body, run))

    return decorate


def parallel(grain: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile a `shared` loop into `run(bounds, *args)`, which Python calls.

    For `bounds`, an integer stands for one segment of that length. Tensors among `args` arrive as
    arrays.
    """

    def decorate(body: Callable[..., None]) -> Callable[..., None]:
        loop = shared(grain)(body)

        def launch(team: Team, bounds: np.ndarray, args: tuple) -> None:
            loop(team, bounds, *args)

        compiled_launch = kernel(_named_after(body, launch), source=body)

        @functools.wraps(body)
        def run(bounds: np.ndarray | int, *args: Any) -> None:
            if isinstance(bounds, int):
                bounds = np.array((0, bounds), np.int64)
            arrays = tuple([arg.numpy() if isinstance(arg, torch.Tensor) else arg for arg in args])
            compiled_launch(team(), bounds, arrays)

        return run

    return decorate


@helper
def _segment_of(bounds: Any, position: int) -> int:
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


def _team_starter(work: Any) -> Any:
    """An instruction that has each thread call `work(counters, shares, bounds, args)`."""

    @intrinsic
    def start_team(
        typing_context: Any,
        launcher: Any,
        threads: Any,
        counters: Any,
        shares: Any,
        bounds: Any,
        args: Any,
    ) -> Any:
        plain_args = types.BaseTuple.from_types([types.unliteral(kind) for kind in args])
        work_types = (types.int64, types.int64, bounds, plain_args)
        work.compile(work_types)
        compiled = work.overloads[work_types]

        def generate(context: Any, builder: Any, call: Any, values: Any) -> Any:
            launcher, threads, *arguments = values
            packed = cgutils.make_anonymous_struct(builder, arguments)
            pointer = builder.bitcast(cgutils.alloca_once_value(builder, packed), cgutils.voidptr_t)
            worker = _emit_worker(context, builder.module, compiled, packed.type)
            with builder.if_else(cgutils.is_null(builder, launcher)) as (alone, together):
                with alone:
                    builder.call(worker, [pointer])
                with together:
                    enter = builder.inttoptr(launcher, _LAUNCHER.as_pointer())
                    builder.call(enter, [worker, pointer, builder.trunc(threads, _I32), _I32(0)])
            return context.get_dummy_value()

        return types.void(types.int64, types.int64, *work_types), generate

    return start_team


def _emit_worker(context: Any, module: Any, work: Any, packed_type: Any) -> Any:
    """What OpenMP calls on each thread: it unpacks the arguments, and passes them to `work`."""
    context.add_linking_libs([work.library])
    worker = ir.Function(module, _WORKER, module.get_unique_name("worker"))
    worker.linkage = "internal"
    worker.attributes.add("noinline")
    builder = ir.IRBuilder(worker.append_basic_block())
    packed = builder.load(builder.bitcast(worker.args[0], packed_type.as_pointer()))
    arguments = cgutils.unpack_tuple(builder, packed, len(packed_type.elements))
    context.call_internal_no_propagate(builder, work.fndesc, work.signature, arguments)
    builder.ret_void()
    return worker
