"""The table benchmarks' peers, each in several set-ups, of which the fastest counts.

A batch is `[rows, columns, ids per bag]` row numbers. It is laid out before the clock starts.
"""

import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.workload import COLUMN_SIZES, COLUMNS, Step, scatter

_STARTS = torch.tensor([0, *itertools.accumulate(COLUMN_SIZES)])


def tune_allocator() -> None:
    """Have torch ask for huge pages and malloc keep its memory. The first takes a restart."""
    if os.environ.get("THP_MEM_ALLOC_ENABLE") != "1":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"THP_MEM_ALLOC_ENABLE": "1"})
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_max = -1, -4
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)


@functools.lru_cache(1)
def _fused_tables(dim: int) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    return ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(size, dim, *place) for size in COLUMN_SIZES],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
    )


def _fused_step(shape: torch.Size, gradient: Tensor, dtype: torch.dtype) -> Callable[..., None]:
    tables, flat = _fused_tables(gradient.shape[-1]), gradient.flatten(1)
    offsets = torch.arange(0, shape.numel() + 1, shape[2], dtype=dtype)

    def step(indices: Tensor) -> None:
        tables.embedding_table_index_type = tables.embedding_table_offset_type = dtype
        tables(indices, offsets).backward(flat)

    return step


def _by_column(batch: Tensor) -> Tensor:
    return batch.transpose(0, 1).reshape(-1)


def fbgemm(batches: list[Tensor], gradient: Tensor) -> dict[str, Step]:
    """Fused tables with no bounds checks."""

    def with_indices(dtype: torch.dtype) -> Step:
        step = _fused_step(batches[0].shape, gradient, dtype)
        indices = [_by_column(batch).to(dtype) for batch in batches]
        return lambda number: step(indices[number])

    return {"int32": with_indices(torch.int32), "int64": with_indices(torch.int64)}


def managed_collisions(batches: list[Tensor], gradient: Tensor) -> dict[str, Step]:
    """TorchRec's modules turn raw ids into row numbers, which go straight to the fused tables.

    New ids share a row until they get their own, every 8 steps. The other kind of module, with
    multi-probe hashing, cannot insert on a CPU.
    """
    import torchrec
    from torchrec.modules import mc_modules

    sizes, dim = dict(zip(COLUMNS, COLUMN_SIZES, strict=True)), gradient.shape[-1]
    modules = {
        name: mc_modules.MCHManagedCollisionModule(
            size, torch.device("cpu"), mc_modules.LFU_EvictionPolicy(), eviction_interval=8
        )
        for name, size in sizes.items()
    }
    configs = [torchrec.EmbeddingBagConfig(sizes[c], dim, c, feature_names=[c]) for c in COLUMNS]
    remap = mc_modules.ManagedCollisionCollection(modules, configs)
    fused_step = _fused_step(batches[0].shape, gradient, torch.int64)
    ids = [scatter(_by_column(batch)) for batch in batches]
    lengths = torch.full((batches[0].shape[:2].numel(),), batches[0].shape[2])

    def step(number: int) -> None:
        features = torchrec.KeyedJaggedTensor(COLUMNS, ids[number], lengths=lengths)
        fused_step(remap(features).values())
        remap.evict()

    return {"MCH": step}


def sparse_embedding(batches: list[Tensor], gradient: Tensor) -> dict[str, Step]:
    """`nn.Embedding` with Adagrad: one for all columns, or one each with no concatenation."""

    def with_tables(sizes: list[int], rows: list[list[Tensor]], gradients: list[Tensor]) -> Step:
        weights = [torch.full((size, gradient.shape[-1]), 0.01) for size in sizes]
        tables = [torch.nn.Embedding.from_pretrained(w, freeze=False, sparse=True) for w in weights]
        optimizer = torch.optim.Adagrad([table.weight for table in tables], lr=0.01)

        def step(number: int) -> None:
            optimizer.zero_grad()
            outputs = [table(part) for table, part in zip(tables, rows[number], strict=True)]
            torch.autograd.backward(outputs, gradients)
            optimizer.step()

        return step

    joined = [[batch[..., 0] + _STARTS[:-1]] for batch in batches]
    apart = [list(batch[..., 0].t().contiguous()) for batch in batches]
    return {
        "one table": with_tables([int(_STARTS[-1])], joined, [gradient]),
        "a table per column": with_tables(
            COLUMN_SIZES, apart, list(gradient.transpose(0, 1).contiguous())
        ),
    }


def functional_embedding(batches: list[Tensor], gradient: Tensor) -> dict[str, Step]:
    """`F.embedding` on one matrix for all columns."""
    weight = torch.full((int(_STARTS[-1]), gradient.shape[-1]), 0.01)

    def with_indices(dtype: torch.dtype) -> Step:
        rows = [(batch[..., 0] + _STARTS[:-1]).to(dtype) for batch in batches]
        return lambda number: torch.nn.functional.embedding(rows[number], weight)

    return {"int32": with_indices(torch.int32), "int64": with_indices(torch.int64)}
