"""What the kernels of each kind of device do. `cpu/ops.py` and `cuda/ops.py` are such modules.

`stores` holds the host addresses of `STORE` records, and `bounds` cuts the keys into one segment
for each. Callers have checked every size and index. No function waits for a GPU unless it says so.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.plans import KeySet, Plan, Screening, Selection
from embedloom.kernels.transfers import Download


class Kernels(Protocol):
    LEAVES_TOMBSTONES: bool
    """Whether a removed key's slot stays taken until the index is built anew."""
    MOST_COPIED_BYTES: int
    """How far a column's first page grows by doubling, before it is a whole page."""

    # Arrays

    def has_row(self, rows: Tensor) -> Tensor: ...

    def wants_row(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Which keys were seen, and have no row."""

    def select(self, mask: Tensor, bounds: np.ndarray) -> Selection: ...

    def ramps(
        self, firsts: np.ndarray, steps: np.ndarray | int, sizes: np.ndarray, device: torch.device
    ) -> Tensor:
        """`first + step * arange(size)` for each segment, end to end."""

    def group(self, labels: Tensor, num_labels: int) -> tuple[Tensor, Download]:
        """The stable order of small whole numbers, and how often each occurs."""

    def hash_keys(self, keys: Tensor) -> Tensor:
        """`mix64` of each key, as int64."""

    def find_buckets(self, keys: Tensor) -> Tensor: ...

    # From ids to distinct keys

    def lay_out_columns(self, matrix: Tensor, order: np.ndarray) -> Tensor:
        """The columns of a contiguous matrix end to end, in the order given."""

    def deduplicate(self, ids: Tensor, bounds: np.ndarray, positions: bool, world: int) -> Plan:
        """Waits once, for the number of keys."""

    def add_up_repeats(
        self, keys: Tensor, counts: Tensor, bounds: np.ndarray
    ) -> tuple[KeySet, Tensor]:
        """A set in which one entry has each key's total, and where that is for each of `keys`."""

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
        self,
        stores: np.ndarray,
        sizes: np.ndarray,
        source: KeySet,
        new: Selection,
        rows: Tensor,
        draw_weights: bool,
    ) -> None:
        """Give the `new` keys the rows from `sizes` on, fill those in, and note them in `rows`."""

    def enter(self, store: int, size: int, device: torch.device) -> None:
        """Enter all rows into an empty index."""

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
        """For each `FEATURE`, whether its offsets fail to rise from 0 to at most its ids."""

    def read_bags(
        self, features: np.ndarray, plan: Plan, addresses: Tensor, in_stores: bool
    ) -> None:
        """Write each bag's vector. Rows that are `in_stores` are aligned as their dim allows."""

    def needs_positions(self, id_bounds: np.ndarray) -> bool:
        """Whether `sum_gradients` wants a plan with positions for tables with so many ids."""

    def sum_gradients(
        self, features: np.ndarray, plan: Plan, dims: np.ndarray, scaled: bool
    ) -> Tensor:
        """From each bag's gradient to one for each key, flat. A repeat gives the same bits."""

    def sum_vectors(self, plan: Plan, dims: np.ndarray, addresses: Tensor, scale: float) -> Tensor:
        """As `sum_gradients`, where each id has a float32 vector at its address."""

    def sum_rows(self, matrix: Tensor, mask: Tensor) -> Tensor: ...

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

    def square_norms(self, matrix: Tensor) -> Tensor: ...

    def update(
        self, rule: str, records: np.ndarray, bounds: np.ndarray, device: torch.device
    ) -> None:
        """Apply one of the rules in `updates.py` as each `UPDATE` says."""

    # Eviction

    def score_rows(self, store: int, size: int, by_count: bool, device: torch.device) -> Tensor: ...

    def nth_lowest(self, scores: Tensor, number: int) -> int:
        """Counted from 0. Waits."""

    def order_victims(self, scores: Tensor, keys: Tensor) -> Tensor:
        """The order by (score, key hash)."""

    def take_candidates(
        self, queues: np.ndarray, device: torch.device
    ) -> list[tuple[Tensor, Tensor]]:
        """For each `QUEUE`, rows and places of the first keys that kept their score. Waits."""
