"""A recording's folder. docs/compare.md describes the stored form.

Each rank keeps an index of its own, so recording needs no agreement between the ranks.
"""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors
import xxhash

from embedloom.compare.recording.snapshot import Snapshot
from embedloom.errors import InputError
from embedloom.storage import File, explained, refuse_newer, verify_checksums, write_file

FORMAT = "embedloom-recording"
VERSION = 1
_INDEX = re.compile(r"rank-(0|[1-9][0-9]*)\.jsonl")
_STEP_FILE = re.compile(r"rank-(0|[1-9][0-9]*)-step-([0-9]+)\.safetensors")


@dataclass(frozen=True)
class Line:
    """One step in a rank's index."""

    step: int
    ranks: int
    """How many ranks must have a file for this step."""
    size: int
    xxh3: str

    def file(self, rank: int) -> File:
        return File(_step_file(rank, self.step), self.size, self.xxh3)


class Writer:
    """One rank's files. Steps before `first_step` stay, and later ones are replaced."""

    def __init__(self, root: Path, rank: int, world: int, first_step: int) -> None:
        self.root, self._rank = root, rank
        with explained(f"record to {root}"):
            root.mkdir(parents=True, exist_ok=True)
            for former in _ranks_in(root) if rank == 0 else ():
                if former >= world:
                    if _rewind(root, former, first_step):
                        _seal(_index(root, former))
                    else:
                        _index(root, former).unlink()
            _rewind(root, rank, first_step)

    def add(self, step: int, ranks: int, snapshot: Snapshot) -> None:
        with explained(f"record to {self.root}"):
            file = write_file(self.root, _step_file(self._rank, step), [snapshot.to_bytes()])
            _append(_index(self.root, self._rank), asdict(Line(step, ranks, file.size, file.xxh3)))

    def close(self) -> None:
        with explained(f"record to {self.root}"):
            _seal(_index(self.root, self._rank))


def _rewind(root: Path, rank: int, first_step: int) -> list[Line]:
    """Leave the rank an open index of its steps before `first_step`."""
    index, kept = _index(root, rank), []
    for text in index.read_bytes().splitlines() if index.exists() else ():
        try:
            line = _line(text)
        except (TypeError, ValueError):  # The header, the seal, or what a killed run left.
            continue
        if line.step < first_step:
            kept.append(line)
    records = [{"format": FORMAT, "version": VERSION}, *map(asdict, kept)]
    index.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    names = {line.file(rank).path for line in kept}
    for path in root.glob(f"rank-{rank}-step-*"):
        if _STEP_FILE.fullmatch(path.name) and path.name not in names:
            path.unlink()
    return kept


def _append(index: Path, record: dict[str, object]) -> None:
    with index.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(record) + "\n")


def _seal(index: Path) -> None:
    with index.open("rb+") as stream:
        stream.write(_seal_of(stream.read()))


def _seal_of(body: bytes) -> bytes:
    return (json.dumps({"xxh3": xxhash.xxh3_64_hexdigest(body)}) + "\n").encode()


class Recording:
    """A folder whose indexes and files have all been verified."""

    def __init__(self, root: Path) -> None:
        self.root = root
        with explained("read the recording"):
            indexes = {rank: _read_index(_index(root, rank)) for rank in _ranks_in(root)}
        self._files: dict[int, dict[int, File]] = {}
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
        verify_checksums(root, [file for files in self._files.values() for file in files.values()])

    @property
    def steps(self) -> list[int]:
        return sorted(self._files)

    def __contains__(self, step: int) -> bool:
        return step in self._files

    def read(self, step: int) -> dict[int, Snapshot]:
        """The step as each rank saw it."""
        return {rank: _read_snapshot(self.root / f.path) for rank, f in self._files[step].items()}


def is_recording(folder: Path) -> bool:
    return folder.is_dir() and bool(_ranks_in(folder))


def _ranks_in(root: Path) -> list[int]:
    matches = (_INDEX.fullmatch(p.name) or _STEP_FILE.fullmatch(p.name) for p in root.iterdir())
    return sorted({int(match[1]) for match in matches if match})


def _index(root: Path, rank: int) -> Path:
    return root / f"rank-{rank}.jsonl"


def _step_file(rank: int, step: int) -> str:
    return f"rank-{rank}-step-{step:08d}.safetensors"


def _line(text: bytes) -> Line:
    line = Line(**json.loads(text))
    if not all(isinstance(number, int) for number in (line.step, line.ranks, line.size)):
        raise TypeError(f"{line} must hold whole numbers")
    return line


def _read_index(path: Path) -> list[Line]:
    *body, seal = path.read_bytes().splitlines(keepends=True) or [b""]
    try:
        header = json.loads(body[0] if body else seal)
        if header["format"] == FORMAT:
            refuse_newer(path, header["version"], VERSION)
        if seal == _seal_of(b"".join(body)):
            return [_line(text) for text in body[1:]]
    except InputError:
        raise
    except (KeyError, RecursionError, TypeError, ValueError):
        pass
    raise InputError(f"{path} is cut off or was altered. Is its run still going, or was it killed?")


def _read_snapshot(path: Path) -> Snapshot:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return Snapshot.from_file(file)
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} does not follow the format: {error}") from None
