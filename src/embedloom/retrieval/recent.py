"""The latest events of a stream, which a following tree keeps as its users' histories.

They are kept in segments, each with its own file and index. A round adds one and merges the small
ones, so that its work follows its own events and not the number that are kept.
"""

import functools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from embedloom import storage
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.histories import concat_ranges
from embedloom.retrieval.inputs.interactions import EVENT, Interactions, as_records
from embedloom.retrieval.sequences import Records, Sequences
from embedloom.training.run_folder import RunFolder, SavedModel

STREAM_FILE = "stream.json"
VERSION = 1
_FOLDER = "recent"
_MOST_EVENTS, _SEGMENT_EVENTS = 1 << 21, 1 << 18
_RECORD = np.dtype([("user", "<i8"), ("key", "<i8"), ("seconds", "<f8")])
_HORIZONS = [4**power for power in range(5, 11)]
_EVENTS_PER_HORIZON = 4096
_LEAST_HALF_LIFE = 500


@dataclass(frozen=True, eq=False)
class _Segment:
    """Some consecutive events, which never change."""

    events: np.ndarray

    def __len__(self) -> int:
        return len(self.events)

    @functools.cached_property
    def file(self) -> storage.File:
        checksum = xxhash.xxh3_64_hexdigest(self.events.view(np.uint8).data)
        return storage.File(f"{_FOLDER}/{checksum}.bin", self.events.nbytes, checksum)

    @functools.cached_property
    def _by_user(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.events["user"], kind="stable")
        return self.events["user"][order], order.astype(np.int32)

    @functools.cached_property
    def _item_counts(self) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(self.events["key"], return_counts=True)

    def of_users(self, keys: np.ndarray) -> np.ndarray:
        """The events of some distinct users, in order."""
        users, order = self._by_user
        starts = users.searchsorted(keys)
        places = order[concat_ranges(starts, users.searchsorted(keys, "right") - starts)[0]]
        return self.events[np.sort(places)]

    def item_counts(self, latest: int) -> tuple[np.ndarray, np.ndarray]:
        """The distinct items of the `latest` events, and how many of those each has."""
        if latest >= len(self):
            return self._item_counts
        return np.unique(self.events["key"][-latest:], return_counts=True)


@dataclass(frozen=True)
class RecentEvents:
    """Events in order of time, of which the last `new` belong to the latest round."""

    segments: tuple[_Segment, ...] = ()
    new: int = 0
    total: int = 0
    """The events since the stream's beginning."""
    position: dict[str, Any] | None = None
    """The stream's, after these events."""

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that changes with each round."""
        checksums = [segment.file.xxh3 for segment in self.segments]
        return xxhash.xxh3_64_hexdigest(repr((self.total, checksums)).encode())

    @classmethod
    def load(cls, saved: SavedModel) -> "RecentEvents":
        """Return those of a checkpoint. Raises `InputError` if one of their files is damaged."""
        if STREAM_FILE not in saved.texts:
            return cls()
        about, root = json.loads(saved.texts[STREAM_FILE]), saved.folder.path
        storage.refuse_newer(root / STREAM_FILE, about["version"], VERSION)
        storage.verify_checksums(root, files := [storage.File(**own) for own in about["files"]])
        segments = tuple(_Segment(np.fromfile(root / file.path, _RECORD)) for file in files)
        return cls(segments, about["new"], about["total"], about["position"])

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
        starts = range(0, len(kept), _SEGMENT_EVENTS)
        return cls(tuple(_Segment(kept[at : at + _SEGMENT_EVENTS].copy()) for at in starts))

    def to_json(self) -> str:
        """Return the text that a checkpoint carries as `STREAM_FILE`."""
        files = [asdict(segment.file) for segment in self.segments]
        about = {"version": VERSION, "fingerprint": self.fingerprint, "files": files}
        return json.dumps(about | {"new": self.new, "total": self.total, "position": self.position})

    def save(self, run: RunFolder) -> None:
        """Write the segments that the run lacks."""
        storage.make_folder(run.path / _FOLDER)
        for segment in self.segments:
            if not (path := run.path / segment.file.path).exists():
                storage.write_bytes(path, segment.events.tobytes())

    @staticmethod
    def prune(run: RunFolder) -> None:
        """Remove the files that no kept checkpoint names."""
        index = run.index()
        texts = (SavedModel(run, index.path(name)).texts.get(STREAM_FILE) for name in index.kept())
        lists = (json.loads(text)["files"] for text in texts if text)
        needed = {run.path / file["path"] for files in lists for file in files}
        for path in set((run.path / _FOLDER).iterdir()) - needed:
            storage.remove(path)

    def extended(self, rows: pa.Table, position: dict[str, Any]) -> "RecentEvents":
        """Return these with a new round's events after them, and without the oldest."""
        new = as_records(rows, _RECORD)
        earlier, last = list(self.segments), new[np.argsort(new["seconds"], kind="stable")]
        while earlier and len(earlier[-1]) <= min(2 * len(last), _SEGMENT_EVENTS - len(last)):
            last = np.append(earlier.pop().events, last)
        while earlier and sum(map(len, earlier[1:])) + len(last) >= _MOST_EVENTS:
            del earlier[0]
        return RecentEvents((*earlier, _Segment(last)), len(new), self.total + len(new), position)

    @functools.cached_property
    def active(self) -> "ActiveUsers":
        """The users who have a new event."""
        user_keys = np.unique(self.segments[-1].events["user"][-self.new :])
        events = np.concatenate([segment.of_users(user_keys) for segment in self.segments])
        return _grouped(events, user_keys, self.new)

    def before_round(self, count: int) -> Sequences:
        """Return up to `count` events from just before the new ones, by user."""
        parts = [own.events[-some:] for own, some in self._latest(self.new + count)]
        events = np.concatenate(parts[::-1])[: -self.new]
        # There is always a user, even without events.
        return _grouped(events, np.union1d(events["user"], [0]), 0).sequences()

    def decayed_counts(self, catalogue: Catalogue) -> np.ndarray:
        """Count each leaf's events, with weights that halve within a quarter of the round."""
        half_life = max(self.new / 4, _LEAST_HALF_LIFE)
        keys = [own.events["key"][::-1][:count] for own, count in self._latest(int(10 * half_life))]
        leaves = catalogue.index.find(np.concatenate(keys))
        weights = 0.5 ** (np.arange(len(leaves)) / half_life)
        return np.bincount(leaves[leaves >= 0], weights[leaves >= 0], len(catalogue.keys))

    def popularity(self, catalogue: Catalogue) -> np.ndarray:
        """Count each leaf's events, the newer the more.

        Negatives are drawn by this, so that an item whose time is over keeps being pushed down.
        """
        shares, kept = np.zeros(len(catalogue.keys)), sum(map(len, self.segments))
        for horizon in _HORIZONS:
            for segment, latest in self._latest(horizon):
                keys, counts = segment.item_counts(latest)
                leaves = catalogue.index.find(keys)
                shares[leaves[leaves >= 0]] += counts[leaves >= 0] / min(horizon, kept)
        return shares * max(_EVENTS_PER_HORIZON, len(shares))

    def _latest(self, count: int) -> Iterator[tuple[_Segment, int]]:
        """The segments of the last `count` events, newest first, and how many each has of them."""
        for segment in reversed(self.segments):
            if count > 0:
                yield segment, min(count, len(segment))
            count -= len(segment)


def _grouped(events: np.ndarray, user_keys: np.ndarray, new: int) -> "ActiveUsers":
    order = np.argsort(events["user"], kind="stable")
    grouped = events[order]
    bounds = np.append(grouped["user"].searchsorted(user_keys), len(grouped))
    places = np.argsort(order)[len(order) - new :]
    return ActiveUsers(user_keys, bounds, as_records(grouped, EVENT), places)


def is_of_a_stream(saved: SavedModel) -> bool:
    """Whether a checkpoint was saved in a round of `--follow`."""
    text = saved.texts.get(STREAM_FILE)
    return text is not None and json.loads(text)["fingerprint"] == saved.state.train_data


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
