"""A recording's folder and files. docs/compare.md describes the format.

Each rank keeps its own index and lock, so recording needs no communication between ranks.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from embedloom import storage
from embedloom.errors import InputError

Kind = Literal["table", "dense", "argument", "loss"]

KEY = "key"
FORMAT = "embedloom-recording"
VERSION = 1
_INDEX = re.compile(r"rank-(0|[1-9][0-9]*)\.jsonl")
_STEP_FILE = re.compile(r"rank-(0|[1-9][0-9]*)-step-([0-9]+)\.safetensors")
_LOCK = re.compile(r"\.rank-(0|[1-9][0-9]*)\.lock")


@dataclass
class RecordedItem:
    """One table, weight, argument or loss at one stage.

    A table's parts are its columns, `key` among them. An argument has a part for each call of the
    model, and a loss for each backward pass.
    """

    stage: str
    kind: Kind
    name: str
    parts: dict[str, Tensor]


@dataclass
class Snapshot:
    """What one rank saw in one step."""

    items: list[RecordedItem] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each table's options."""
    loss_divisor: int = 1
    """The step's loss is the sum over all ranks and backward passes, divided by this."""

    def to_bytes(self) -> bytes:
        """The contents of a safetensors file."""
        tensors = {
            f"{number}/{part}": values
            for number, item in enumerate(self.items)
            for part, values in item.parts.items()
        }
        items = [vars(item) | {"parts": list(item.parts)} for item in self.items]
        contents = json.dumps(vars(self) | {"items": items})
        return safetensors.torch.save(tensors, {"contents": contents})

    @classmethod
    def from_file(cls, file: Any) -> "Snapshot":
        """Read an open safetensors file."""
        contents = json.loads(file.metadata()["contents"])
        items = [
            RecordedItem(
                **item | {"parts": {p: file.get_tensor(f"{number}/{p}") for p in item["parts"]}}
            )
            for number, item in enumerate(contents["items"])
        ]
        return cls(**contents | {"items": items})


def first_of_each(keys: Tensor) -> Tensor:
    """The place where each distinct key first occurs, in order of key."""
    ordered, order = keys.sort(stable=True)
    is_first = torch.ones_like(ordered, dtype=torch.bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return order[is_first]


def count_by_key(keys: Tensor, counts: Tensor) -> dict[str, Tensor]:
    """The columns of a table's input: its distinct keys, and how often each was asked for."""
    distinct, inverse = keys.unique(return_inverse=True)
    return {KEY: distinct, "count": torch.zeros_like(distinct).index_add_(0, inverse, counts)}


@dataclass(frozen=True)
class IndexEntry:
    """One step in a rank's index."""

    step: int
    ranks: int
    """How many ranks must have a file for this step."""
    size: int
    xxh3: str

    def file(self, rank: int) -> storage.File:
        return storage.File(_step_file(rank, self.step), self.size, self.xxh3)


class RecordingWriter:
    """Writes one rank's files, and holds that rank's lock until it is closed.

    Steps before `first_step` are kept, and later ones removed. A step's file counts only once the
    index lists it, and the index is replaced in one step. `close` seals the index, which marks the
    recording as complete.

    Args:
        root: The recording's folder.
        rank: This process's rank.
        world: The number of ranks. Rank 0 also rewinds the ranks that an earlier run had beyond it.
        first_step: The first step to replace.
        complete: No step will be added, so the index is sealed at once.

    Raises:
        InputError: Another process is recording to the folder, or it cannot be written.
    """

    def __init__(
        self, root: Path, rank: int, world: int, first_step: int, *, complete: bool = False
    ) -> None:
        self.root, self._rank = root, rank
        with storage.explained(f"record to {root}"), contextlib.ExitStack() as lock:
            storage.make_folder(root)
            lock.enter_context(_locked(root, rank))
            self._lines = _rewind(root, rank, first_step, sealed=complete)
            for former in _ranks_in(root, _INDEX, _STEP_FILE, _LOCK) if rank == 0 else ():
                if former >= world:
                    with _locked(root, former):
                        if not _rewind(root, former, first_step, sealed=True):
                            storage.remove(_index(root, former))
            self._lock = lock.pop_all()

    def add(self, step: int, ranks: int, snapshot: Snapshot) -> None:
        """Store a step, for which `ranks` ranks must have a file."""
        with storage.explained(f"record to {self.root}"):
            name = _step_file(self._rank, step)
            file = storage.write_file(self.root, name, [snapshot.to_bytes()])
        self._lines.append(IndexEntry(step, ranks, file.size, file.xxh3))
        _write_index(_index(self.root, self._rank), self._lines, sealed=False)

    def close(self) -> None:
        """Seal the index and release the lock."""
        with self._lock:
            _write_index(_index(self.root, self._rank), self._lines, sealed=True)


@contextlib.contextmanager
def _locked(root: Path, rank: int) -> Iterator[None]:
    folder = root / f".rank-{rank}.lock"
    with storage.locked(folder, busy=f"another process is recording to {root}"):
        yield
    storage.remove_if_empty(folder)  # It is still there only if a killed run had made it.


def _rewind(root: Path, rank: int, first_step: int, *, sealed: bool) -> list[IndexEntry]:
    """Keep a rank's steps before `first_step`, and remove the files of all others."""
    index, kept = _index(root, rank), []
    for text in index.read_bytes().splitlines() if index.exists() else ():
        try:
            line = _line(text)
        except (TypeError, ValueError):  # The header or the seal.
            continue
        if line.step < first_step:
            kept.append(line)
    _write_index(index, kept, sealed=sealed)
    names = {line.file(rank).path for line in kept}
    for path in root.glob(f"rank-{rank}-step-*"):
        if _STEP_FILE.fullmatch(path.name) and path.name not in names:
            storage.remove(path)
    return kept


def _write_index(path: Path, lines: list[IndexEntry], *, sealed: bool) -> None:
    records = [{"format": FORMAT, "version": VERSION}, *map(vars, lines)]
    body = "".join(json.dumps(record) + "\n" for record in records).encode()
    storage.write_bytes(path, body + _seal_of(body) if sealed else body)


def _seal_of(body: bytes) -> bytes:
    return (json.dumps({"xxh3": xxhash.xxh3_64_hexdigest(body)}) + "\n").encode()


class Recording:
    """An open recording, with all its files verified.

    Raises:
        InputError: A file is missing or damaged, or the recording is not complete.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        with storage.explained("read the recording"):
            indexes = {r: _read_index(_index(root, r)) for r in _ranks_in(root, _INDEX, _STEP_FILE)}
        self._files: dict[int, dict[int, storage.File]] = {}
        needed: dict[int, int] = {}
        for rank, lines in indexes.items():
            for line in lines:
                self._files.setdefault(line.step, {})[rank] = line.file(rank)
                needed[line.step] = max(line.ranks, needed.get(line.step, 0))
        for step, ranks in needed.items():
            for rank in range(ranks) if ranks > 1 else ():
                if rank not in indexes:
                    raise InputError(
                        f"{_index(root, rank)} is missing: all {ranks} ranks must record, "
                        "to the same folder"
                    )
                if rank not in self._files[step]:
                    raise InputError(f"{_index(root, rank)} lacks step {step}, unlike other ranks")
        storage.verify_checksums(
            root, [file for files in self._files.values() for file in files.values()]
        )

    @property
    def steps(self) -> list[int]:
        return sorted(self._files)

    def __contains__(self, step: int) -> bool:
        return step in self._files

    def read(self, step: int) -> dict[int, Snapshot]:
        """The step as each rank saw it."""
        return {rank: _read_snapshot(self.root / f.path) for rank, f in self._files[step].items()}


def is_recording(folder: Path) -> bool:
    """Whether the folder holds any file of a recording."""
    return folder.is_dir() and bool(_ranks_in(folder, _INDEX, _STEP_FILE))


def _ranks_in(root: Path, *names: re.Pattern[str]) -> list[int]:
    matches = (name.fullmatch(p.name) for p in root.iterdir() for name in names)
    return sorted({int(match[1]) for match in matches if match})


def _index(root: Path, rank: int) -> Path:
    return root / f"rank-{rank}.jsonl"


def _step_file(rank: int, step: int) -> str:
    return f"rank-{rank}-step-{step:08d}.safetensors"


def _line(text: bytes) -> IndexEntry:
    line = IndexEntry(**json.loads(text))
    if not all(isinstance(number, int) for number in (line.step, line.ranks, line.size)):
        raise TypeError(f"{line} must hold whole numbers")
    return line


def _read_index(path: Path) -> list[IndexEntry]:
    *body, seal = path.read_bytes().splitlines(keepends=True) or [b""]
    try:
        header = json.loads(body[0] if body else seal)
        if header["format"] == FORMAT:
            storage.refuse_newer(path, header["version"], VERSION)
        if seal == _seal_of(b"".join(body)):
            return [_line(text) for text in body[1:]]
    except InputError:
        raise
    except (KeyError, RecursionError, TypeError, ValueError):
        pass
    raise InputError(f"{path} is incomplete or damaged. Is its run still going, or was it killed?")


def _read_snapshot(path: Path) -> Snapshot:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return Snapshot.from_file(file)
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} does not follow the format: {error}") from None
