"""The texts behind hashed keys, so that a row can be shown under the id that its user knows.

A key depends on its text alone, so one store serves all of a run's tables. It is a folder of parts,
each sorted by key and named after its checksum. Every rank adds parts while it reads, and `compact`
merges them. No score depends on them, so a damaged part only gives a warning.
"""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from llvmlite import ir
from numba import types
from numpy import int64, uint64

from embedloom import storage
from embedloom.checkpoint.attachments import Attachment
from embedloom.data.chunks import Texts
from embedloom.errors import InputError
from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.pointers import instruction, prefetch
from embedloom.keys.text import MINUS, MISSING_KEY, ZERO

log = logging.getLogger("embedloom.data")

FOLDER = "ids"
VERSION = 1

_PART_BYTES = 16 << 20
_ENTRY_BYTES = 16  # a key and an offset
_FEW_PARTS = 8
_SETS, _WAYS = 1 << 19, 4
_PREFETCHED_KEYS = 96


class _Part(NamedTuple):
    keys: np.ndarray
    texts: pa.LargeBinaryArray


class IdTextWriter:
    """Keeps the text of each hashed id that a rank reads. Threads may share it.

    It remembers about two million recent keys and holds 16 MB of texts, whatever the data's size.
    A key that it has forgotten is stored again, until `compact` removes the repeats.

    Args:
        run: The run's folder.

    Attributes:
        has_read: Whether it has been given any ids since `forget`.
    """

    def __init__(self, run: Path) -> None:
        self._folder, self._lock = run / FOLDER, threading.Lock()
        self._waiting: list[_Part] = []
        self._bytes = 0
        self.forget()

    def add(self, cells: Texts, sources: np.ndarray, keys: np.ndarray, targets: np.ndarray) -> None:
        """Takes in the ids that `cells.keys(sources, keys, targets)` has just made keys of."""
        grid = cells.data, cells.starts, cells.ends
        found = np.empty((3, len(cells) * len(sources)), np.int64)
        with self._lock:
            self.has_read = True
            if count := _unseen(*grid, sources, keys, targets, self._seen, found):
                new, starts, ends = found[:, :count, None].copy()
                texts = Texts(cells.data, starts, ends).arrow(0).cast(pa.large_binary())
                self._waiting.append(_Part(new[:, 0].copy(), texts))
                self._bytes += texts.nbytes + _ENTRY_BYTES * count
        if self._bytes > _PART_BYTES:
            self.flush()

    def flush(self) -> None:
        """Writes the texts that are still in memory."""
        with self._lock:
            _write(self._folder, self._waiting)
            self._waiting, self._bytes = [], 0

    def forget(self) -> None:
        """Makes every id new again, so that a text that `compact` has removed can come back."""
        self.has_read = False
        memory.touch(block := memory.zeroed(8 * _SETS * _WAYS))
        self._seen = block.numpy().view(np.int64).reshape(_SETS, _WAYS)


class IdTexts:
    """The texts that a run has kept. They stay on disk.

    Args:
        run: The run's folder. It need not have any.
    """

    def __init__(self, run: Path) -> None:
        self._parts = _open_all(list_parts(run))

    def __bool__(self) -> bool:
        return bool(self._parts)

    def find(self, keys: np.ndarray | Sequence[int]) -> pa.Array:
        """Returns each key's text. It is null for an integer id, and where no text was kept."""
        keys = np.asarray(keys, np.int64)
        pieces, sources = [pa.nulls(1, pa.large_binary())], np.zeros(len(keys), np.int64)
        count = 1
        for number, which, places in _locate(self._parts, keys):
            pieces.append(self._parts[number].texts.take(places))
            sources[which], count = count + np.arange(len(which)), count + len(which)
        texts = pa.concat_arrays(pieces).take(sources)
        try:
            return texts.cast(pa.string())
        except pa.ArrowInvalid:  # A binary column may hold any bytes.
            return pa.array([t and t.decode(errors="backslashreplace") for t in texts.to_pylist()])


def list_parts(run: Path) -> list[Path]:
    """Returns the files that hold a run's texts."""
    return sorted((run / FOLDER).glob("texts-*.safetensors"))


def compact(run: Path, in_use: Iterable[np.ndarray], files: Sequence[Path] | None = None) -> None:
    """Merges parts, without repeats and without ids that are gone. One rank calls it.

    It takes a byte of memory for each stored text. The new files depend only on what they hold.

    Args:
        run: The run's folder, whose lock the caller holds.
        in_use: Batches of the keys whose texts are to stay.
        files: The parts to merge. By default all of them, and then no rank may be adding any.
    """
    folder = run / FOLDER
    everything = files is None
    if not (files := list_parts(run) if files is None else files):
        return
    parts = _open_all(files)
    if len(parts) > _FEW_PARTS:  # A key is then looked for in one part, and not in each.
        merged = _merge(folder, parts, [np.ones(len(part.keys), bool) for part in parts])
        files, parts = [*files, *merged], _open_all(merged)
    marks = [np.zeros(len(part.keys), bool) for part in parts]
    for keys in in_use:
        for number, _, places in _locate(parts, keys):
            marks[number][places] = True
    merged = _merge(folder, parts, marks)
    with storage.explained(f"remove old files from {folder}"):
        for path in set(folder.iterdir() if everything else files) - set(merged):
            storage.remove(path)
    if everything:
        storage.remove_if_empty(folder)


def _locate(
    parts: Sequence[_Part], keys: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields a part's number, which of the keys it is the first to hold, and their places in it."""
    order = np.argsort(keys)
    keys, wanted = keys[order], np.ones(len(keys), bool)
    for number, part in enumerate(parts):
        low, high = keys.searchsorted(part.keys[0]), keys.searchsorted(part.keys[-1], "right")
        which = low + np.flatnonzero(wanted[low:high])
        places = part.keys.searchsorted(keys[which])
        held = part.keys.take(places, mode="clip") == keys[which]
        wanted[which[held]] = False
        yield number, order[which[held]], places[held]


def _merge(folder: Path, parts: Sequence[_Part], marks: Sequence[np.ndarray]) -> list[Path]:
    """Writes the marked texts. Hashes are spread evenly, so equal ranges make equal parts."""
    size = sum(
        int((np.diff(_offsets(part.texts))[marked] + _ENTRY_BYTES).sum())
        for part, marked in zip(parts, marks, strict=True)
    )
    count = size // _PART_BYTES + 1
    bounds = np.array([-(2**63) + 2**64 * number // count for number in range(count)], np.int64)
    cuts = [[*part.keys.searchsorted(bounds), len(part.keys)] for part in parts]
    written = []
    for number in range(count):
        pieces = []
        for part, marked, own in zip(parts, marks, cuts, strict=True):
            places = own[number] + np.flatnonzero(marked[own[number] : own[number + 1]])
            pieces.append(_Part(part.keys[places], part.texts.take(places)))
        written += _write(folder, pieces)
    return written


def _write(folder: Path, pieces: Sequence[_Part]) -> list[Path]:
    """Writes the pieces as one part, or as none if they are empty."""
    if not any(len(piece.keys) for piece in pieces):
        return []
    keys, firsts = np.unique(np.concatenate([piece.keys for piece in pieces]), return_index=True)
    texts = pa.concat_arrays([piece.texts for piece in pieces]).take(firsts)
    offsets = _offsets(texts)
    data = np.frombuffer(texts.buffers()[2], np.uint8, offsets[-1])
    arrays = {
        "version": np.array([VERSION]),
        "keys": keys,
        "offsets": offsets.copy(),
        "bytes": data.copy(),
    }
    stored = Attachment.of("texts", {name: torch.from_numpy(own) for name, own in arrays.items()})
    stored.write(folder)
    return [folder / stored.file.path]


def _offsets(texts: pa.LargeBinaryArray) -> np.ndarray:
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1)


def _open_all(files: Iterable[Path]) -> list[_Part]:
    return [part for part in map(_open, files) if part is not None]


def _open(path: Path) -> _Part | None:
    try:
        file = storage.File(path.name, path.stat().st_size, path.stem.removeprefix("texts-"))
        tensors = Attachment.open(path.parent, file).tensors
        if tensors["version"].tolist() != [VERSION]:
            raise InputError(f"{path} needs a newer Embedloom")
        keys, offsets, data = (tensors[name].numpy() for name in ("keys", "offsets", "bytes"))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        texts = pa.Array.from_buffers(pa.large_binary(), len(keys), buffers)
        texts.validate(full=True)
    except (InputError, OSError, KeyError, pa.ArrowInvalid) as error:
        log.warning("Some ids are known only by their keys, since %s is unusable: %s", path, error)
        return None
    return _Part(keys, texts) if len(keys) else None


@helper
def _spells(data: np.ndarray, start: int, end: int, key: int64) -> bool:
    """Whether the text starts with the key's own digits, so that it tells nothing new."""
    negative = data[start] == MINUS
    value, at = int64(0), start + negative
    while at < end and 0 <= int64(data[at]) - ZERO <= 9:
        value = value * 10 + int64(data[at]) - ZERO
        at += 1
    return negative == (key < 0) and (-value if negative else value) == key


@helper
def _is_hash(key: int64) -> bool:
    """A small key is an integer id, but for one hash in two billion."""
    return (key != MISSING_KEY) & (uint64(key + (1 << 32)) > uint64(1 << 33))


@instruction(types.int64(types.int64, types.int64))
def _matches(builder: Any, address: Any, key: Any) -> Any:
    """A mask of the ways of the set at `address` that hold `key`."""
    vector = ir.VectorType(key.type, _WAYS)
    wanted = vector(None)
    for way in range(_WAYS):
        wanted = builder.insert_element(wanted, key, ir.IntType(32)(way))
    ways = builder.load(builder.inttoptr(address, vector.as_pointer()), align=8)
    equal = builder.icmp_unsigned("==", ways, wanted)
    return builder.zext(builder.bitcast(equal, ir.IntType(_WAYS)), key.type)


@kernel
def _unseen(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    sources: np.ndarray,
    keys: np.ndarray,
    targets: np.ndarray,
    seen: np.ndarray,
    found: np.ndarray,
) -> int:
    """Writes the key, start and end of each text that is not in the cache `seen`, and adds it."""
    count, rows, address = 0, len(starts), int64(seen.ctypes.data)
    ahead = _PREFETCHED_KEYS // len(sources) + 1
    for row in range(rows):
        now, later = keys[row], keys[uint64(min(row + ahead, rows - 1))]
        for i in range(len(sources)):
            target = uint64(targets[i])
            prefetch(address + 8 * _WAYS * (later[target] & _SETS - 1))
            key = now[target]
            line = key & _SETS - 1
            # One branch, since neither the way nor a missing id can be predicted.
            if _matches(address + 8 * _WAYS * line, key) + (not _is_hash(key)):
                continue
            start, end = starts[row, sources[i]], ends[row, sources[i]]
            if start < end and not _spells(data, start, end, key):
                for way in range(_WAYS - 1, 0, -1):
                    seen[line, way] = seen[line, way - 1]
                seen[line, 0] = key
                found[0, count], found[1, count], found[2, count] = key, start, end
                count += 1
    return count
