"""The `Kernels` protocol on a GPU. Each function is defined beside its Triton code."""

# ruff: noqa: F401

from embedloom.kernels.cuda.arrays import (
    concatenate,
    cross_columns,
    group_by_owner,
    has_row,
    lay_out_columns,
    segmented_arange,
    select,
    select_new,
    sum_rows,
)
from embedloom.kernels.cuda.dedup import add_up_repeats, deduplicate
from embedloom.kernels.cuda.eviction import nth_lowest, order_victims, score_rows, take_candidates
from embedloom.kernels.cuda.gradients import (
    needs_positions,
    sum_gradients,
    sum_vectors,
    weight_gradients,
)
from embedloom.kernels.cuda.hashing import find_buckets, hash_keys
from embedloom.kernels.cuda.index import count_unknown, enter, find, screen
from embedloom.kernels.cuda.optimizers import square_norms, update
from embedloom.kernels.cuda.pooling import check_offsets, copy_vectors, read_bags
from embedloom.kernels.cuda.rows import append, locate, raise_to_one, remove, transfer

LEAVES_TOMBSTONES = True
MOST_COPIED_BYTES = 16 << 20  # A page takes all its memory at once, and a copy costs microseconds.
