"""The latest events of a stream, which a following tree keeps as its users' histories."""

import functools
import json
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from embedloom import storage
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.inputs.interactions import EVENT, Interactions, as_records
from embedloom.retrieval.sequences import Records, Sequences
from embedloom.training.run_folder import RunFolder, SavedModel

STREAM_FILE = "stream.json"
VERSION = 1
_FOLDER = "recent"
_MOST_EVENTS = 1 << 21
_RECORD = np.dtype([("user", "<i8"), ("key", "<i8"), ("seconds", "<f8")])
_HORIZONS = 4 ** np.arange(5, 11)
_EVENTS_PER_HORIZON = 4096
_LEAST_HALF_LIFE = 500


@dataclass(frozen=True)
class RecentEvents:
    """Events in order of time, of which the last `new` belong to the latest round."""

    events: np.ndarray = field(default_factory=lambda: np.empty(0, _RECORD))
    new: int = 0
    total: int = 0
    """The events since the stream's beginning."""
    position: dict[str, Any] | None = None
    """The stream's, after these events."""

    @functools.cached_property
    def file(self) -> storage.File:
        """Where in a run the events are. The name changes with each round."""
        checksum = xxhash.xxh3_64_hexdigest(self.events.view(np.uint8).data)
        return storage.File(f"{_FOLDER}/{self.total}-{checksum}.bin", self.events.nbytes, checksum)

    @classmethod
    def load(cls, saved: SavedModel) -> "RecentEvents":
        """Return those of a checkpoint. Raises `InputError` if their file is damaged."""
        if STREAM_FILE not in saved.texts:
            return cls()
        about, root = json.loads(saved.texts[STREAM_FILE]), saved.folder.path
        storage.refuse_newer(root / STREAM_FILE, about["version"], VERSION)
        storage.verify_checksums(root, [file := storage.File(**about["file"])])
        events = np.fromfile(root / file.path, _RECORD)
        return cls(events, about["new"], about["total"], about["position"])

    @classmethod
    def of(cls, log: Interactions) -> "RecentEvents":
        """Return the latest events of a log, as histories only."""
        kept = np.empty(0, _RECORD)
        for users, block, bounds in log.events.blocks():
            events = np.empty(len(block), _RECORD)
            events["user"] = np.repeat(log.user_keys[users], np.diff(bounds))
            events["key"], events["seconds"] = block["key"], block["seconds"]
            kept = np.append(kept, events)
            kept = kept[np.argsort(kept["seconds"], kind="stable")[-_MOST_EVENTS:]]
        return cls(kept)

    def to_json(self) -> str:
        """Return the text that a checkpoint carries as `STREAM_FILE`."""
        counts = {"new": self.new, "total": self.total, "position": self.position}
        return json.dumps({"version": VERSION, "file": asdict(self.file), **counts})

    def save(self, run: RunFolder) -> None:
        storage.make_folder(run.path / _FOLDER)
        storage.write_bytes(run.path / self.file.path, self.events.tobytes())

    @staticmethod
    def prune(run: RunFolder) -> None:
        """Remove the files that no kept checkpoint names."""
        index = run.index()
        texts = (SavedModel(run, index.path(name)).texts.get(STREAM_FILE) for name in index.kept())
        needed = {run.path / json.loads(text)["file"]["path"] for text in texts if text}
        for path in set((run.path / _FOLDER).iterdir()) - needed:
            storage.remove(path)

    def extended(self, rows: pa.Table, position: dict[str, Any]) -> "RecentEvents":
        """Return these with a new round's events after them, and without the oldest."""
        new = as_records(rows, _RECORD)
        events = np.append(self.events, new[np.argsort(new["seconds"], kind="stable")])
        kept = events[-max(_MOST_EVENTS, len(new)) :]
        return RecentEvents(kept, len(new), self.total + len(new), position)

    @functools.cached_property
    def active(self) -> "ActiveUsers":
        """The users who have a new event."""
        first_new = len(self.events) - self.new
        user_keys = np.unique(self.events["user"][first_new:])
        chosen = np.flatnonzero(np.isin(self.events["user"], user_keys))
        order = np.argsort(self.events["user"][chosen], kind="stable")
        grouped = self.events[chosen[order]]
        bounds = np.append(grouped["user"].searchsorted(user_keys), len(grouped))
        places = np.argsort(order)[-self.new :]
        return ActiveUsers(user_keys, bounds, as_records(grouped, EVENT), places)

    def decayed_counts(self, catalogue: Catalogue) -> np.ndarray:
        """Count each leaf's events, with weights that halve within a quarter of the round."""
        half_life = max(self.new / 4, _LEAST_HALF_LIFE)
        leaves = catalogue.index.find(self.events["key"][-int(10 * half_life) :][::-1])
        weights = 0.5 ** (np.arange(len(leaves)) / half_life)
        return np.bincount(leaves[leaves >= 0], weights[leaves >= 0], len(catalogue.keys))

    def popularity(self, catalogue: Catalogue) -> np.ndarray:
        """Count each leaf's events, the newer the more.

        Negatives are drawn by this, so that an item whose time is over keeps being pushed down.
        """
        leaves, counts = catalogue.index.find(self.events["key"]), np.zeros(len(catalogue.keys))
        for horizon in _HORIZONS:
            own = leaves[-horizon:]
            counts += np.bincount(own[own >= 0], minlength=len(counts)) / len(own)
        return counts * max(_EVENTS_PER_HORIZON, len(counts))


def is_of_a_stream(saved: SavedModel) -> bool:
    """Whether a checkpoint was saved in a round of `--follow`."""
    text = saved.texts.get(STREAM_FILE)
    return text is not None and json.loads(text)["file"]["xxh3"] == saved.state.train_data


class ActiveUsers(NamedTuple):
    """User u has `events[bounds[u]:bounds[u + 1]]`, oldest first."""

    keys: np.ndarray
    bounds: np.ndarray
    events: np.ndarray
    new: np.ndarray
    """The places of the new events, in order of time."""

    def sequences(self) -> Sequences:
        records = Records(EVENT)
        records.append(self.events)
        return Sequences(records, self.bounds)
