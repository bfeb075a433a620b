"""What the server tells Prometheus."""

import collections
import os
import threading
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from embedloom.data import Batch
from embedloom.keys import MISSING_KEY
from embedloom.retrieval.retriever import Retriever
from embedloom.serving.predictor import Scorer

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""The variable that names the folder where workers keep their values."""

_SECONDS = [*(m * 10.0**e for e in range(-4, 1) for m in (1, 2.5, 5)), 10]
_MOST_PENDING = 256
_MOST_PENDING_ROWS = 4096


class Metrics:
    """One worker's metrics. With several workers, any of them reports the whole server's."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"embedloom_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, label: str, of_workers: Any) -> Gauge:
            return Gauge(
                f"embedloom_{name}",
                text,
                [label],
                registry=registry,
                multiprocess_mode=of_workers,
            )

        self.seconds = Histogram(
            "embedloom_request_seconds",
            "From a request's headers to its answer.",
            ["route", "status"],
            registry=registry,
            buckets=[round(bound, 6) for bound in _SECONDS],
        )
        self.version = gauge("model_version", "The version that is served.", "model", "livemin")
        self.age = gauge(
            "model_age_seconds", "The time since it was published.", "model", "livemax"
        )
        self.skipped_versions = counter("skipped_versions", "Versions that did not load.", "model")
        self.store_errors = counter("store_errors", "Failed looks at the store.", "model")
        self.ids = counter("ids", "Ids in requests.", "column")
        self.unknown_ids = counter("unknown_ids", "Ids that the model had no row for.", "column")
        self.unknown_share = gauge(
            "unknown_id_share", "Their share, under the present version.", "column", "livemax"
        )

    def exposition(self) -> bytes:
        """Return all values in Prometheus's text format."""
        registry = self._registry
        if SHARED_FOLDER in os.environ:
            MultiProcessCollector(registry := CollectorRegistry())
        return generate_latest(registry)


class UnknownIds:
    """Counts, for each column, the ids that one version has no row for. Threads may share it.

    Batches are counted a few hundred at a time, which costs a request next to nothing.
    """

    def __init__(self, model: Scorer | Retriever, metrics: Metrics) -> None:
        self._model, self._metrics, self._lock = model, metrics, threading.Lock()
        self._pending: collections.deque[Batch] = collections.deque()
        self._rows = 0
        self._totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2, int))

    def note(self, batch: Batch) -> None:
        """Count the ids of rows that a ranker has scored."""
        self._pending.append(batch)
        self._rows += len(batch) + sum(keys.numel() for keys, _ in batch.lists.values()) // 64
        if len(self._pending) >= _MOST_PENDING or self._rows >= _MOST_PENDING_ROWS:
            self.flush()

    def flush(self) -> None:
        """Bring the metrics up to date."""
        with self._lock:
            batches, self._rows = [self._pending.popleft() for _ in range(len(self._pending))], 0
        if not batches:
            return
        assert isinstance(self._model, Scorer)
        schema, ids = self._model.sides.schema, np.concatenate([b.ids.numpy() for b in batches])
        columns = {column.feature: ids[:, place] for place, column in enumerate(schema.id_columns)}
        for feature in schema.list_features:
            columns[feature] = np.concatenate([_list_keys(b, feature.name) for b in batches])
        for feature, keys in columns.items():
            self.count(feature.name, self._model.contains(feature.table, keys[keys != MISSING_KEY]))

    def count(self, column: str, known: np.ndarray) -> None:
        """Count ids, given whether each is known."""
        unknown = len(known) - int(np.count_nonzero(known))
        self._metrics.ids.labels(column).inc(len(known))
        self._metrics.unknown_ids.labels(column).inc(unknown)
        with self._lock:
            totals = self._totals[column]
            totals += unknown, len(known)
            self._metrics.unknown_share.labels(column).set(totals[0] / max(totals[1], 1))


def _list_keys(batch: Batch, name: str) -> np.ndarray:
    keys = batch.lists[name][0].numpy()
    return keys[: len(keys) // max(len(batch), 1)] if name in batch.shared else keys
