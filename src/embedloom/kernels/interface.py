"""The protocol of a device's kernels. The modules `cpu/ops.py` and `cuda/ops.py` implement it.

`stores` holds the host addresses of `STORE` records, and `bounds` cuts the keys into one segment
for each. Tensors are contiguous, and callers have checked every size and index. No function waits
for a GPU unless it says so.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.plans import KeySet, Plan, Screening, Selection
from embedloom.kernels.transfers import Download


class Kernels(Protocol):
    """What tables need from a device. `kernels.on(device)` returns the implementation."""

    LEAVES_TOMBSTONES: bool
    """Whether a removed key's slot stays taken until the index is built anew."""
    MOST_COPIED_BYTES: int
    """How far a column's first page grows by doubling, before it is a whole page."""

    # Arrays

    def has_row(self, rows: Tensor) -> Tensor:
        """Return the mask `rows != NO_ROW`."""

    def select(self, mask: Tensor, bounds: np.ndarray) -> Selection:
        """Find where the mask is true, in each segment."""

    def select_new(self, wanted: KeySet, rows: Tensor) -> Selection:
        """Find the keys that have a count and no row."""

    def segmented_arange(
        self, firsts: np.ndarray, steps: np.ndarray | int, sizes: np.ndarray, device: torch.device
    ) -> Tensor:
        """Concatenate `first + step * arange(size)` over the segments."""

    def group_by_owner(
        self, keys: KeySet, tables: np.ndarray, shape: tuple[int, ...], rows: Tensor | None
    ) -> tuple[Tensor, Download]:
        """Return the stable argsort of keys by (owner, table), and how many each pair has.

        Args:
            keys: What to sort.
            tables: The number of each of the set's tables. One may be there several times.
            shape: The numbers of ranks and of all tables.
            rows: If given, keys with `NO_ROW` are not counted and go last, as do those of table -1.
        """

    def hash_keys(self, keys: Tensor) -> Tensor:
        """`mix64` of each key, as int64."""

    def cross_columns(self, matrix: Tensor, columns: np.ndarray) -> Tensor:
        """For each `(a, b)` in `columns`: column a XOR the hash of column b, unless b is -1."""

    def find_buckets(self, keys: Tensor) -> Tensor:
        """Return each key's bucket: the top `BUCKET_BITS` of its hash."""

    # From ids to distinct keys

    def lay_out_columns(self, matrix: Tensor, order: np.ndarray) -> Tensor:
        """Concatenate the columns of a contiguous matrix, in the order given."""

    def concatenate(self, parts: Sequence[Tensor], bounds: np.ndarray) -> Tensor:
        """Concatenate int64 tensors of one dimension and any stride, which start at `bounds`."""

    def deduplicate(self, ids: Tensor, bounds: np.ndarray, positions: bool, world: int) -> Plan:
        """Find each table's distinct keys. Waits once, for their number.

        Args:
            ids: The ids of all tables, concatenated.
            bounds: The offsets of the tables in `ids`.
            positions: Whether the plan should also list where each key occurs.
            world: The number of ranks. A GPU counts each rank's keys in the same pass.
        """

    def add_up_repeats(
        self, keys: Tensor, counts: Tensor, bounds: np.ndarray
    ) -> tuple[KeySet, Tensor]:
        """Sum the counts of equal keys. Returns the totals, and each key's index among them."""

    # Stores

    def find(self, stores: np.ndarray, wanted: KeySet) -> Tensor:
        """Each key's row, or -1. Keys that are found are counted."""

    def count_unknown(self, keys: KeySet, known: Tensor) -> Download:
        """For each table, the sum of the counts of the keys that are not `known`."""

    def screen(
        self, stores: np.ndarray, thresholds: np.ndarray, wanted: KeySet, rows: Tensor
    ) -> Screening:
        """Find and count the keys without a row in the waiting stores. A store of 0 is none."""

    def append(
        self, stores: np.ndarray, source: KeySet, new: Selection, rows: Tensor, draw_weights: bool
    ) -> None:
        """Give the `new` keys the rows from each store's `size` on, and note them in `rows`."""

    def enter(self, store: int, size: int, device: torch.device) -> None:
        """Insert the first `size` rows into an empty index."""

    def remove(
        self, stores: np.ndarray, sizes: np.ndarray, rows: Tensor, bounds: np.ndarray
    ) -> None:
        """Remove distinct rows, and move those from the new `sizes` on into the holes."""

    def locate(self, stores: np.ndarray, rows: Tensor, bounds: np.ndarray) -> Tensor:
        """The address of each row's weights. For -1, that of the default row."""

    def transfer(
        self, pages: int, offset: int, size: int, rows: Tensor, values: Tensor, write: bool
    ) -> None:
        """Copy bytes `offset` to `offset + size` of each row from or to the rows of `values`."""

    def raise_to_one(self, pages: int, rows: Tensor) -> None:
        """In a column of float32, set to 1 those of these rows that are 0. Passes over -1."""

    # Vectors

    def check_offsets(self, features: np.ndarray, device: torch.device) -> Download:
        """Flag each `FEATURE` whose offsets do not start at 0, decrease, or pass its last id."""

    def read_bags(
        self, features: np.ndarray, plan: Plan, addresses: Tensor, in_stores: bool
    ) -> None:
        """Pool each bag's rows. Rows that are `in_stores` are aligned as their dim allows."""

    def needs_positions(self, id_bounds: np.ndarray) -> bool:
        """Whether `sum_gradients` wants a plan with positions for tables with so many ids."""

    def sum_gradients(
        self, features: np.ndarray, plan: Plan, dims: np.ndarray, scaled: bool
    ) -> Tensor:
        """Sum the bags' gradients per distinct key, deterministically, into one flat tensor."""

    def sum_vectors(
        self, plan: Plan, dims: np.ndarray, addresses: Tensor, scales: np.ndarray | None
    ) -> Tensor:
        """As `sum_gradients`, where each id has a float32 vector at its address.

        `scales` has a float32 for each table, which its vectors are multiplied by.
        """

    def sum_rows(self, matrix: Tensor, mask: Tensor) -> Tensor:
        """Sum the rows of the matrix where the mask is true."""

    def weight_gradients(
        self, feature: np.ndarray, plan: Plan, addresses: Tensor, result: Tensor
    ) -> None:
        """For each id of one feature, its row times its bag's gradient."""

    def copy_vectors(
        self,
        addresses: Tensor,
        bounds: np.ndarray,
        dims: np.ndarray,
        encodings: np.ndarray,
        targets: np.ndarray,
    ) -> None:
        """Write the vectors of each segment of `addresses` to its target, as packed float32."""

    def square_norms(self, matrix: Tensor) -> Tensor:
        """Return each row's sum of squares, with bits that do not depend on the other rows."""

    def update(
        self, rule: str, records: np.ndarray, bounds: np.ndarray, device: torch.device
    ) -> None:
        """Apply one of the rules in `optimizers.py` as each `UPDATE` says."""

    # Eviction

    def score_rows(self, store: int, size: int, by_count: bool, device: torch.device) -> Tensor:
        """Return each row's eviction score: its last use, below its count if `by_count`."""

    def nth_lowest(self, scores: Tensor, number: int) -> int:
        """Return the score at index `number` in sorted order. Waits."""

    def order_victims(self, scores: Tensor, keys: Tensor) -> Tensor:
        """Return the argsort by score, with ties broken by key hash."""

    def take_candidates(
        self, queues: np.ndarray, device: torch.device
    ) -> list[tuple[Tensor, Tensor]]:
        """For each `QUEUE`, rows and places of the first keys that kept their score. Waits."""
