"""Compiles every kernel for an H100, with the argument types that real calls give it.

It needs no GPU. A launch is replaced by Triton's compiler, so results are never computed, and the
functions of the kernels' interface are called one by one.
"""

import json
import re
import sys
import types

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from embedloom.kernels import layout
from embedloom.kernels.cuda import launching

H100 = types.SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
)
declared, instructions = set(), {}


def declare(function, declare=launching.kernel):
    declared.add(function.__name__)
    return declare(function)


def compile_instead(function, device, grid, *args, **constants):
    for name, value in zip(function.arg_names, args, strict=False):
        if not (value is None or isinstance(value, torch.Tensor)):
            assert name in function.do_not_specialize, f"Triton would make a {name} of 1 a constant"
    compiled = function.warmup(*args, grid=grid, **constants, **launching.OPTIONS)
    assert compiled.asm["cubin"]
    found = re.findall(r"^\s*(?:@%p\d+ )?([a-z]+\.[\w.:]+)", compiled.asm["ptx"], re.MULTILINE)
    instructions.setdefault(f"{function.__name__} {constants}", []).extend(set(found))


def call_everything(shapes):
    from embedloom.kernels.cuda import ops
    from embedloom.kernels.plans import KeySet, Plan

    cpu, ids, bounds, one = (
        torch.device("cpu"),
        torch.zeros(8).long(),
        np.array([0, 8]),
        np.array([1]),
    )
    keys, mask = KeySet(ids, ids, bounds), ids != 0
    plan = Plan(ids, bounds, keys, ids.int(), ids, ids)
    for dim, encoding in shapes:
        header, feature = np.zeros(1, layout.STORE), np.zeros(1, layout.FEATURE)
        header[["dim", "encoding"]] = feature[["dim", "encoding"]] = dim, encoding
        stores, dims, is_odd = np.array([header.ctypes.data]), np.array([dim]), dim % 2 == 1
        ops.append(stores, keys, ops.select(mask, bounds), ids, True)
        for feature["offsets"] in 0, 1:
            ops.read_bags(feature, plan, ids, True)
        ops.sum_gradients(feature, plan, dims, scaled=is_odd)
        update = np.zeros(1, layout.UPDATE)
        update["store"] = stores
        for rule in ["sgd"] if is_odd else ["sgd", "adagrad", "row_wise_adagrad", "adam", "ftrl"]:
            ops.update(rule, update, bounds, cpu)
        ops.remove(stores, one, ids, bounds)
        ops.deduplicate(ids, bounds, positions=False, world=1 + is_odd)
        ops.find(stores, KeySet(ids, ids[: 8 * is_odd], bounds))
    timed = KeySet(ids, ids, bounds, times=ids)
    ops.find(stores, timed)
    ops.screen(stores, one, timed, ids)
    ops.append(stores, timed, ops.select(mask, bounds), ids, True)
    queue = np.zeros(1, layout.QUEUE)
    ops.take_candidates(queue, cpu)
    ops.add_up_repeats(ids, ids, bounds)
    ops.check_offsets(feature, cpu)
    ops.copy_vectors(ids, bounds, dims, one, one)
    ops.count_unknown(keys, mask)
    ops.hash_keys(ids)
    ops.locate(stores, ids, bounds)
    ops.raise_to_one(0, ids)
    ops.score_rows(0, 8, True, cpu)
    ops.screen(stores, one, keys, ids)
    ops.square_norms(torch.zeros(8, 5))
    ops.transfer(0, 0, 8, ids, ids, True)
    ops.weight_gradients(feature, plan, ids, ids.float())


if __name__ == "__main__":
    launching.kernel, launching.launch = declare, compile_instead
    launching.constant = lambda array, _: torch.zeros(len(array), dtype=torch.int64)
    triton.runtime.driver.set_active(H100)
    call_everything([(128, layout.FLOAT32), (5, layout.FLOAT16)])
    json.dump({"declared": sorted(declared), "instructions": instructions}, sys.stdout)
