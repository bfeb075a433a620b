"""The files that a run has learned from, so that no later command counts them again."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from embedloom.data import Data
from embedloom.data.formats import InputFile
from embedloom.data.sources import open_source
from embedloom.data.sources.base import DataSource
from embedloom.data.sources.files import FileSource
from embedloom.data.sources.folder import file_mark, finished_marks
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.training.run_folder import SavedModel
from embedloom.training.state import RunState

log = logging.getLogger(__name__)

FILES_FILE = "files.json"

_VERSION = 1
_REMEMBERED_FILES = 20_000


@dataclass
class LearnedFiles:
    """The marks of a run's training files, which each checkpoint carries."""

    earlier: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)
    """Those that the run's position refers to."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Each file's size, by that and the mark of its start, to find it once it has grown."""
    holds_out: bool = False
    """Some rows of the present files are trained on only after the last epoch."""
    rows: dict[str, Any] = field(default_factory=dict)
    """Samples of the rows, as `learned_rows` keeps them."""

    @classmethod
    def read(cls, saved: SavedModel | None) -> "LearnedFiles":
        """Return what a checkpoint records. A new run has no files."""
        if saved is None or FILES_FILE not in saved.texts:
            return cls()
        fields = json.loads(saved.texts[FILES_FILE])
        return cls(**{name: fields[name] for name in vars(cls()) if name in fields})

    @classmethod
    def so_far(cls, saved: SavedModel | None) -> "LearnedFiles":
        """Return the record for other data to start with. Unfinished files do not count."""
        if saved is None:
            return cls()
        own, state = cls.read(saved), saved.state
        followed = finished_marks(state.stream.position.get("stream", {})) if state.stream else []
        finished = own.present if own.is_whole(state) else []
        marks = dict.fromkeys([*own.earlier, *followed, *finished])
        most = max(_REMEMBERED_FILES, len(own.present))
        return cls([*marks][-most:], sizes=dict([*own.sizes.items()][-most:]), rows=own.rows)

    def is_whole(self, state: RunState) -> bool:
        """Return whether the model in that state has been through all rows of the present files."""
        if state.held_out is not None:
            return state.held_out.done
        return bool(state.epoch) and (state.concluded or not (state.batch or self.holds_out))

    def add(self, source: DataSource) -> None:
        """Count a source's files as learned. It is collective."""
        self.earlier += marks_of(source)
        if isinstance(source, FileSource):
            self.sizes |= world().run_on_first(lambda: _sizes_of(source.files))

    def prefix_sizes(self) -> Callable[[InputFile], int]:
        """Return a function from a file to how many of its first bytes are an earlier file."""
        marks, by_start = set(self.earlier), defaultdict(list)
        for key, size in self.sizes.items():
            by_start[key.partition("-")[0]].append(size)
        lengths = {_start_length(size) for size in self.sizes.values()}

        def prefix_size(file: InputFile) -> int:
            if not marks:
                return 0
            if file_mark(file) in marks:
                return file.size
            starts = (file_mark(file, length) for length in lengths if length < file.size)
            possible = (size for start in starts for size in by_start.get(start, ()))
            shorter = sorted((size for size in possible if size < file.size), reverse=True)
            return next((size for size in shorter if file_mark(file, size) in marks), 0)

        return prefix_size

    def texts(self) -> dict[str, str]:
        """Return the file that holds the record, by name."""
        return {FILES_FILE: json.dumps({"version": _VERSION, **vars(self)})}


def unlearned(data: Data, saved: SavedModel | None, skip: bool) -> tuple[Data, LearnedFiles]:
    """Return the data to train on, and the record that has it as present. Collective.

    Args:
        data: What the caller gave.
        saved: The checkpoint that the run goes on from, if any.
        skip: Leave out the files that were learned before the present ones were begun.

    Raises:
        InputError: A file cannot be read, or has grown since it was learned, or none is left.
    """
    source, record = open_source(data), LearnedFiles.read(saved)
    if not isinstance(source, FileSource):
        return source, LearnedFiles.so_far(saved)
    marks = marks_of(source)
    if (
        set(marks).difference(record.earlier if skip else ()) != set(record.present)
        or not record.present
    ):
        record = LearnedFiles.so_far(saved)
    known = set(record.earlier if skip else ())
    fresh = [file for file, mark in zip(source.files, marks, strict=True) if mark not in known]
    record.present = [mark for mark in marks if mark not in known]
    if not fresh:
        raise InputError(
            f"{source.name}: the run has learned from all of these files already, and its counts "
            "of labels would give their rows away. To train on them again, start a new run"
        )
    if skip:
        world().run_on_first(lambda: _refuse_grown(fresh, record))
    record.sizes |= world().run_on_first(lambda: _sizes_of(fresh))
    if left_out := len(marks) - len(fresh):
        log.info("Left out %s file(s) that the run has learned from already", f"{left_out:,}")
    return FileSource(fresh, source.hints), record


def unfinished(data: Data, saved: SavedModel) -> FileSource | None:
    """Return the files that the run stopped within, if the data has them and new ones. Collective.

    Started over among the new files, their rows would meet their own labels in the counts.
    """
    record = LearnedFiles.read(saved)
    if record.is_whole(saved.state) or not record.present:
        return None
    if not isinstance(source := open_source(data), FileSource):
        return None
    marks, present = marks_of(source), set(record.present)
    if not present < set(marks).difference(record.earlier):
        return None
    begun = [file for file, mark in zip(source.files, marks, strict=True) if mark in present]
    return FileSource(begun, source.hints)


def marks_of(source: DataSource) -> list[str]:
    """Return the mark of each of a source's files, if it has files. It is collective."""
    if not isinstance(source, FileSource):
        return []
    marks = world().run_on_first(lambda: [file_mark(file) for file in source.files])
    if len(marks) != len(source.files):
        raise InputError("its data files differ from rank 0's. Every rank needs all of them")
    return marks


def _start_length(size: int) -> int:
    """A power of two, so that few need trying, and over half of the file, so past its header."""
    return 1 << size.bit_length() >> 1


def _sizes_of(files: Sequence[InputFile]) -> dict[str, int]:
    return {f"{file_mark(f, _start_length(f.size))}-{f.size}": f.size for f in files}


def _refuse_grown(files: Sequence[InputFile], record: LearnedFiles) -> None:
    prefix_size = record.prefix_sizes()
    for file in files:
        if before := prefix_size(file):
            raise InputError(
                f"{file.name}: the run has learned from its first {before:,} bytes already, and "
                "its counts of labels would give those rows away. Give the later rows in a file "
                "of their own, or start a new run"
            )
