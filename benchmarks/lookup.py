"""Forward, backward and a row-wise Adagrad step, against fixed-size tables.

Embedloom gets raw ids, and is timed twice: growing from empty, and holding every key already, as
the peers do. They get row numbers in the layout that they want, with bounds checks off.
"""

import argparse
import ctypes
import itertools
import logging
import statistics
from collections.abc import Callable

import torch

import embedloom as el
from benchmarks import workload
from benchmarks.workload import COLUMN_SIZES, COLUMNS, ratios, spread

Step = Callable[[int], object]
ROUNDS, PER_ROUND = 5, 8
KINDS = "growing", "filled"


def embedloom_step(batches: list[torch.Tensor], gradient: torch.Tensor, filled: bool) -> Step:
    tables = el.EmbeddingCollection(COLUMNS, dim=gradient.shape[-1])
    optimizer = el.optim.RowWiseAdagrad(tables, lr=0.01)
    ids = [workload.scatter(batch) for batch in batches]
    if filled:
        for name, size in zip(COLUMNS, COLUMN_SIZES, strict=True):
            for rows in torch.arange(size).split(1 << 16):
                tables({name: workload.scatter(rows)})

    def step(number: int) -> None:
        tables(ids[number]).backward(gradient)
        optimizer.step()

    return step


def fbgemm_step(batches: list[torch.Tensor], gradient: torch.Tensor, dtype: torch.dtype) -> Step:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    tables = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(size, gradient.shape[-1], *place) for size in COLUMN_SIZES],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
        embedding_table_index_type=dtype,
        embedding_table_offset_type=dtype,
    )
    indices = [batch.t().reshape(-1).to(dtype) for batch in batches]
    offsets = torch.arange(batches[0].numel() + 1, dtype=dtype)
    return lambda number: tables(indices[number], offsets).backward(gradient.flatten(1))


def torch_step(batches: list[torch.Tensor], gradient: torch.Tensor, joined: bool) -> Step:
    """Sparse `nn.Embedding`: one for all columns, or one each with no concatenation after it."""
    if joined:
        starts = torch.tensor([0, *itertools.accumulate(COLUMN_SIZES)])
        sizes, gradients = [int(starts[-1])], [gradient]
        rows = [[batch + starts[:-1]] for batch in batches]
    else:
        sizes, gradients = COLUMN_SIZES, list(gradient.transpose(0, 1).contiguous())
        rows = [list(batch.t().contiguous()) for batch in batches]
    weights = [torch.full((size, gradient.shape[-1]), 0.01) for size in sizes]
    tables = [torch.nn.Embedding.from_pretrained(w, freeze=False, sparse=True) for w in weights]
    optimizer = torch.optim.Adagrad([table.weight for table in tables], lr=0.01)

    def step(number: int) -> None:
        optimizer.zero_grad()
        outputs = [table(part) for table, part in zip(tables, rows[number], strict=True)]
        torch.autograd.backward(outputs, gradients)
        optimizer.step()

    return step


def keep_freed_memory() -> None:
    """Spare the peers the page faults of a fresh output each step, as a tuned allocator would."""
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_max = -1, -4
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)


def compare(
    peer: str, variants: dict[str, Step], batches: list[torch.Tensor], gradient: torch.Tensor
) -> None:
    ours = {kind: embedloom_step(batches, gradient, kind == "filled") for kind in KINDS}
    # Any table must read a gradient and write an output of this size.
    output = torch.empty_like(gradient)
    floor: dict[str, Step] = {"copy": lambda _: output.copy_(gradient)}
    times = workload.time_in_turns(ours | variants | floor, ROUNDS, PER_ROUND)
    best = min(variants, key=lambda name: statistics.median(times[name]))
    print(f"dim {gradient.shape[-1]}: {peer} ({best}) {spread(times[best])} ms")
    for kind in KINDS:
        ratio = spread(ratios(times[best], times[kind]))
        print(f"  Embedloom, {kind}: {spread(times[kind])} ms, ratio {ratio}")
    print(f"  one copy of the output: {spread(times['copy'])} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dims", type=int, nargs="+", default=[16, 64, 128])
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--peers", nargs="+", default=["fbgemm", "torch"])
    parser.add_argument(
        "--tuned-allocator", action="store_true", help="make malloc keep its memory"
    )
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.sparse.check_sparse_tensor_invariants.disable()
    if options.tuned_allocator:
        keep_freed_memory()
    stream = workload.zipf_rows(COLUMN_SIZES, options.rows)
    batches = list(itertools.islice(stream, (ROUNDS + 1) * PER_ROUND))
    print(f"{options.rows} rows by {len(COLUMNS)} columns, {torch.get_num_threads()} threads")
    for dim in options.dims:
        gradient = torch.randn(options.rows, len(COLUMNS), dim)
        if "fbgemm" in options.peers:
            variants = {
                str(t): fbgemm_step(batches, gradient, t) for t in (torch.int32, torch.int64)
            }
            compare("FBGEMM", variants, batches, gradient)
            variants.clear()
        if "torch" in options.peers:
            layouts = {"one table": True, "a table per column": False}
            variants = {name: torch_step(batches, gradient, one) for name, one in layouts.items()}
            compare("nn.Embedding", variants, batches, gradient)
            variants.clear()


if __name__ == "__main__":
    main()
