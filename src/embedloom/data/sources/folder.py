"""A growing folder as a stream: new files, and rows that are appended to old ones."""

import collections
import contextlib
import io
import os
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pyarrow as pa
import xxhash
from pyarrow import fs

from embedloom.data.chunks import Chunk
from embedloom.data.formats import ChunkReader, Hints, InputFile, open_reader
from embedloom.data.formats.streams import TextReader
from embedloom.data.sources.base import DataSource
from embedloom.data.sources.files import FileSource, NoFiles, Paths, find_files
from embedloom.data.sources.stream import SAMPLE_ROWS, BadEvent, Events, Stream, log
from embedloom.errors import InputError

# The names under which usual writers keep a file until it is whole.
_UNFINISHED = re.compile(r"(?i).*\.(tmp|temp|part|partial|inprogress|crdownload|_copying_)")
# A file that has not changed for this long is taken as it is, even if it ends in mid-line.
_QUIET_SECONDS = 30.0
# A folder may look empty for a while, as when a mount is lost.
_REMEMBERED_SECONDS = 7 * 24 * 3600.0
_LOCAL_LISTING_SECONDS, _REMOTE_LISTING_SECONDS = 0.1, 2.0
# Listing a large folder, or finding the place in a large file, takes one part in so many.
_PATIENCE = 10
_MARKED_BYTES = 64 << 10
_DISTINCTIVE_BYTES = 4096
_ROTATED_FILES = 8
_SAMPLE_BYTES = 32 << 20


def file_mark(file: InputFile, size: int | None = None) -> str:
    """Returns what tells a file's first `size` bytes from other data, whatever its name.

    Raises:
        InputError: The file cannot be read.
    """
    size = file.size if size is None else size
    digest, span = xxhash.xxh3_64(repr((size, file.partition)).encode()), min(size, _MARKED_BYTES)
    with file.explained(), file.open() as source:
        digest.update(source.read_at(span, 0) + source.read_at(span, size - span))
    return digest.hexdigest()


def prefix_of(file: InputFile, size: int) -> InputFile:
    """Returns a file as it was when it had `size` bytes, before rows were appended."""
    fields: dict[str, Any] = vars(file) | {"size": size}
    return file if size == file.size else _Prefix(**fields)


def present_files(paths: Paths) -> list[InputFile]:
    """Returns the files that a stream would read now, which may be none.

    Raises:
        InputError: A folder does not exist.
    """
    files: dict[str, InputFile] = {}
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        with contextlib.suppress(NoFiles):
            files |= {file.path: file for file in find_files(path)}
    return [file for file in files.values() if not _UNFINISHED.fullmatch(file.path)]


def finished_marks(state: Mapping[str, Any]) -> list[str]:
    """Returns the marks of the files that a stream's `state_dict` has read to their end."""
    files = (_Progress(*own) for own in state.get("files", {}).values())
    return [own.mark for own in files if own.done]


@dataclass
class _Progress:
    """How far a file has been read, and what it was like then."""

    size: int
    modified: float
    mark: str
    rows: int = 0
    done: bool = False
    gone_since: float | None = None


class FolderStream(Stream):
    """Reads files in natural order of name as they appear, in any format that training reads.

    A file is known by its content, so it may be renamed, and the folder moved. One that grows is
    read on from the row that it had reached. One whose content is replaced is a new file.

    Args:
        paths: Folders, globs or URLs, which may have no files yet.
        hints: How to read the files.
        since: Pass over the files that were last written before this time.
        learned: Gives the number of bytes at a file's start whose rows are to be passed over.

    Raises:
        InputError: A folder does not exist.
    """

    def __init__(
        self,
        paths: Paths,
        hints: Hints,
        since: datetime | None = None,
        learned: Callable[[InputFile], int] | None = None,
    ) -> None:
        self._paths = paths
        self._learned = learned or (lambda file: 0)
        self._counted: dict[str, int] = {}
        self._progress: dict[str, _Progress] = {}
        self._waiting: collections.deque[InputFile] = collections.deque()
        self._reading: Generator[Events | BadEvent, None, None] | None = None
        self._not_before: dict[str, float] = {}
        self._sampled: dict[str, InputFile] = {}
        self._most_rows = self._sampled_rows = 0
        self._next_listing = 0.0
        super().__init__("the folder", hints, since)
        present_files(self._paths)

    def poll(self, rows: int, seconds: float) -> Events | BadEvent | None:
        deadline, self._most_rows = time.monotonic() + seconds, rows
        while True:
            if self._reading and (events := next(self._reading, None)):
                return events
            if self._waiting:
                self._file = self._waiting.popleft()
                self._reading = self._read(self._file)
            elif self._next_listing > max(deadline, time.monotonic()):
                time.sleep(max(deadline - time.monotonic(), 0))
                return None
            else:
                time.sleep(max(self._next_listing - time.monotonic(), 0))
                self._look()

    def sample(self, seconds: float) -> tuple[DataSource | None, int]:
        deadline = time.monotonic() + seconds
        while self._sampled_rows < SAMPLE_ROWS and (left := deadline - time.monotonic()) > 0:
            if isinstance(events := self.poll(SAMPLE_ROWS, left), Events):
                self._sampled[self._file.path] = self._file
                self._sampled_rows += len(events.rows)
            elif events:
                log.warning("%s", events.cause)
                self._sampled.pop(self._file.path, None)
        files = [_as_it_is_now(file, self.hints) for file in self._sampled.values()]
        return (FileSource(files, self.hints), self._sampled_rows) if files else (None, 0)

    def state_dict(self) -> dict[str, Any]:
        return {"files": {path: [*vars(own).values()] for path, own in self._progress.items()}}

    def load_state_dict(self, state: Mapping[str, Any], *, may_differ: bool = False) -> None:
        if "files" not in state and not may_differ:
            raise InputError("the run followed a topic. To go on with a folder, add --new-data")
        self._progress = {path: _Progress(*own) for path, own in state.get("files", {}).items()}

    def close(self) -> None:
        if self._reading:
            self._reading.close()

    def _look(self) -> None:
        """Queues the files that have rows left."""
        started, files = time.monotonic(), []
        try:
            self._recognize(files := present_files(self._paths))
        except InputError as error:
            self._warn(error)
        else:
            self._waiting.extend(file for file in files if self._is_due(file))
        is_local = all(isinstance(file.system, fs.LocalFileSystem) for file in files[:1])
        least = _LOCAL_LISTING_SECONDS if is_local else _REMOTE_LISTING_SECONDS
        self._next_listing = time.monotonic() + max(least, _PATIENCE * (time.monotonic() - started))

    def _is_due(self, file: InputFile) -> bool:
        own = self._progress.get(file.path)
        if own is None or own.done or (self._since and file.modified < self._since):
            return False
        return time.monotonic() >= self._not_before.get(file.path, 0)

    def _recognize(self, files: list[InputFile]) -> None:
        """Gives each file that is new or has changed the progress of its content, if any."""
        now, listed, unknown = time.time(), {file.path for file in files}, []
        gone = {path: own for path, own in self._progress.items() if path not in listed}
        for file in files:
            if (own := self._progress.get(file.path)) is not None:
                own.gone_since = None
                if (own.size, own.modified) == (file.size, file.modified):
                    continue
            try:
                mark = file_mark(file)
                if own and _continues(file, own):
                    self._note(file, mark, own)
                    continue
            except InputError as error:
                self._warn(error)
                continue
            if own is not None:  # Its content may turn up under another name.
                key = f"{file.path} {own.mark}"
                gone[key] = self._progress[key] = self._progress.pop(file.path)
            unknown.append((file, mark))

        by_mark = {own.mark: path for path, own in gone.items()}
        newest = sorted(gone, key=lambda path: gone[path].modified)[-_ROTATED_FILES:]
        for file, mark in unknown:
            candidates = (path for path in (by_mark.get(mark), *newest) if path in gone)
            earlier = next((path for path in candidates if _was(file, mark, gone[path])), None)
            if earlier is None:
                self._progress[file.path] = _Progress(file.size, file.modified, mark)
            else:
                del self._progress[earlier]
                self._note(file, mark, gone.pop(earlier))
        for path, own in gone.items():
            own.gone_since = own.gone_since or now
            if now - own.gone_since > _REMEMBERED_SECONDS:
                del self._progress[path]
            self._not_before.pop(path, None)

    def _note(self, file: InputFile, mark: str, before: _Progress) -> None:
        done = before.done and before.size == file.size
        self._progress[file.path] = _Progress(file.size, file.modified, mark, before.rows, done)

    def _rows_in(self, file: InputFile, size: int) -> int:
        """Counts the rows in a file's first bytes, once."""
        if not size:
            return 0
        if (mark := file_mark(file, size)) not in self._counted:
            decoders = open_reader(prefix_of(file, size), self.hints).decoders()
            self._counted[mark] = sum(decode().rows for decode in decoders)
        return self._counted[mark]

    def _read(self, file: InputFile) -> Generator[Events | BadEvent, None, None]:
        own, is_quiet = self._progress[file.path], time.time() - file.modified > _QUIET_SECONDS
        started, seeking, first, is_whole = time.monotonic(), None, 0, True
        try:
            if file_mark(file) != own.mark:  # It was replaced while it waited for its turn.
                return
            if (learned := self._learned(file)) == file.size:
                own.done = True
                return
            own.rows = max(own.rows, self._rows_in(file, learned))
            reader = open_reader(file, self.hints)
            with contextlib.closing(reader.decoders()) as decoders:
                for chunk, is_last in _with_last(decode() for decode in decoders):
                    if is_last:
                        is_whole = _has_ended(file, reader, chunk, is_quiet)
                    while (start := own.rows - first) < (stop := chunk.rows - (not is_whole)):
                        rows = range(start, min(stop, start + self._most_rows))
                        own.rows += len(rows)
                        seeking = seeking or time.monotonic() - started
                        yield Events(reader.name, chunk, rows)
                    first += chunk.rows
            own.done = is_whole
        except InputError as error:
            if not _can_be_read(file):
                self._warn(error)
            elif is_quiet:
                own.done = True
                yield BadEvent(f"{error}. {own.rows:,} rows before that were read")
        wait = _PATIENCE * (seeking or time.monotonic() - started)
        self._not_before[file.path] = time.monotonic() + wait


def _with_last(chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, bool]]:
    """Yields each chunk with whether it is the last. One before an error is not."""
    held = None
    try:
        for chunk in (chunk for chunk in chunks if chunk.rows):
            if held is not None:
                yield held, False
            held = chunk
    except InputError:
        if held is not None:
            yield held, False
        raise
    if held is not None:
        yield held, True


def _is_plain_text(reader: ChunkReader) -> bool:
    return isinstance(reader, TextReader) and not reader.packed


def _has_ended(file: InputFile, reader: ChunkReader, last: Chunk, is_quiet: bool) -> bool:
    """Whether the file's last row is whole, and not one that is still being written."""
    with file.explained(), file.open() as source:
        if source.size() != file.size:
            return False
        ends_line = source.read_at(1, file.size - 1) in b"\r\n" or not _is_plain_text(reader)
    return is_quiet or (ends_line and last.rows - 1 not in last.faults)


def _can_be_read(file: InputFile) -> bool:
    """If not, an error was the file system's and may pass."""
    try:
        return bool(file_mark(file))
    except InputError:
        return False


def _continues(file: InputFile, before: _Progress) -> bool:
    """Whether a file begins with what an earlier one held."""
    return file.size >= before.size and file_mark(file, before.size) == before.mark


def _was(file: InputFile, mark: str, gone: _Progress) -> bool:
    """Whether a file is one that was known by another name."""
    if file.size == gone.size:  # Two small files may be alike by chance.
        is_distinct = file.size >= _DISTINCTIVE_BYTES or file.modified == gone.modified
        return mark == gone.mark and is_distinct
    return gone.rows > 0 and _can_be_read(file) and _continues(file, gone)


@dataclass(frozen=True)
class _Prefix(InputFile):
    def open(self) -> pa.NativeFile:
        return pa.PythonFile(_Limited(super().open(), self.size), "r")


class _Limited(io.RawIOBase):
    """An open file that seems to end after `size` bytes."""

    def __init__(self, source: pa.NativeFile, size: int) -> None:
        self._source, self._size = source, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._source.readinto(memoryview(buffer)[: max(self._size - self.tell(), 0)])

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._source.seek(offset + (0, self._source.tell(), self._size)[whence])

    def close(self) -> None:
        self._source.close()
        super().close()


@dataclass(frozen=True)
class _Copy(InputFile):
    data: bytes = b""

    def open(self) -> pa.NativeFile:
        return pa.BufferReader(self.data)


def _as_it_is_now(file: InputFile, hints: Hints) -> InputFile:
    """Copies the first whole lines of a text file, which may grow while the ranks read it."""
    if not _is_plain_text(open_reader(file, hints)):
        return file
    with file.explained(), file.open() as source:
        data = source.read(_SAMPLE_BYTES)
    data = data[: (data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1)]
    fields: dict[str, Any] = vars(file) | {"size": len(data), "data": data}
    return _Copy(**fields)
