"""The kernels' interface on a GPU. Each function stands beside the Triton code that it launches."""

# ruff: noqa: F401

from embedloom.kernels.cuda.arrays import (
    group,
    has_row,
    lay_out_columns,
    ramps,
    select,
    sum_rows,
    wants_row,
)
from embedloom.kernels.cuda.creation import append
from embedloom.kernels.cuda.distinct import add_up_repeats, deduplicate
from embedloom.kernels.cuda.features import check_offsets
from embedloom.kernels.cuda.hashing import find_buckets, hash_keys
from embedloom.kernels.cuda.index import count_unknown, enter, find, screen
from embedloom.kernels.cuda.pooling import copy_vectors, read_bags
from embedloom.kernels.cuda.removal import remove
from embedloom.kernels.cuda.rows import locate, raise_to_one, transfer
from embedloom.kernels.cuda.sums import needs_positions, sum_gradients, sum_vectors
from embedloom.kernels.cuda.tracing import weight_gradients
from embedloom.kernels.cuda.updates import square_norms, update
from embedloom.kernels.cuda.victims import nth_lowest, order_victims, score_rows, take_candidates

LEAVES_TOMBSTONES = True
MOST_COPIED_BYTES = 16 << 20  # A page takes all its memory at once, and a copy costs microseconds.
