"""Hit rate, NDCG and coverage of top-k lists, with one target for each user."""

from typing import Any

import numpy as np

CUTOFFS = (10, 50, 200)
TOP = max(CUTOFFS)
METRICS = "hit_rate", "ndcg", "coverage"


class TopKMetrics:
    """Measures lists of leaves. Coverage is the share of the catalogue that is in any list."""

    def __init__(self, num_leaves: int, prefix: str = "") -> None:
        self._prefix = prefix
        self._rows, self._hits_by_place = 0, np.zeros(TOP, np.int64)
        self._shown = np.zeros((len(CUTOFFS), num_leaves + 1), bool)  # The last is padding.

    def add(self, leaves: np.ndarray, targets: np.ndarray) -> None:
        """Count [users, up to TOP] leaves, best first and padded with -1."""
        self._rows += len(targets)
        hits = (leaves == targets[:, None]) & (leaves >= 0)
        self._hits_by_place[: hits.shape[1]] += hits.sum(0)
        for shown, cutoff in zip(self._shown, CUTOFFS, strict=True):
            shown[leaves[:, :cutoff]] = True

    def merge(self, other: "TopKMetrics") -> None:
        self._rows += other._rows
        self._hits_by_place += other._hits_by_place
        self._shown |= other._shown

    def compute(self) -> dict[str, Any]:
        gains = self._hits_by_place / np.log2(np.arange(TOP) + 2)
        found = {}
        for shown, cutoff in zip(self._shown, CUTOFFS, strict=True):
            found[f"hit_rate_{cutoff}"] = int(self._hits_by_place[:cutoff].sum()) / self._rows
            found[f"ndcg_{cutoff}"] = float(gains[:cutoff].sum()) / self._rows
            found[f"coverage_{cutoff}"] = float(shown[:-1].mean())
        return {self._prefix + name: value for name, value in found.items()}


def by_cutoff(flat: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """Arrange `compute`'s result as the commands print it: by metric, and then by cutoff."""
    return {name: {str(k): flat.get(f"{name}_{k}") for k in CUTOFFS} for name in METRICS}
