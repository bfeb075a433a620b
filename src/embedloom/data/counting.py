"""Counting rows, and cutting files at a row."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from embedloom.data.cells import Chunk
from embedloom.data.files import File
from embedloom.data.formats import Decode, Reader
from embedloom.data.threads import StoppedError
from embedloom.errors import InputError

_EXACT_BYTES = 64 << 20


class Part(NamedTuple):
    """A range of a file's rows, good or bad."""

    file: File
    start: int = 0
    stop: int | None = None
    """None until the rows have been counted."""
    whole: bool = True


Open = Callable[[Part], Reader]


def estimate(parts: Sequence[Part], open_part: Open) -> int:
    """Count the rows in the first 64 MB, and take the rest to be as dense."""
    if parts[0].stop is not None:
        return sum((part.stop or 0) - part.start for part in parts)
    rows = size = 0
    for part in parts:
        more_rows, more_size = _count(open_part(part), _EXACT_BYTES - size)
        rows, size = rows + more_rows, size + more_size
        if size >= _EXACT_BYTES:
            break
    return round(rows * sum(part.file.size for part in parts) / size)


def split(parts: Sequence[Part], open_part: Open, share: float) -> tuple[list[Part], list[Part]]:
    """The rows before the last `share` of them, and those."""
    stops = [_count(open_part(p))[0] if p.stop is None else p.stop for p in parts]
    total = sum(stops) - sum(part.start for part in parts)
    if total < 2:
        raise InputError(f"{parts[0].file.name}: {total} row(s) are too few to hold some out")
    left = total - min(max(round(total * share), 1), total - 1)
    before, after = [], []
    for part, stop in zip(parts, stops, strict=True):
        cut = min(part.start + left, stop)
        left -= cut - part.start
        if cut > part.start:
            before.append(Part(part.file, part.start, cut, part.whole and cut == stop))
        if cut < stop:
            after.append(Part(part.file, cut, stop, part.whole and cut == part.start))
    return before, after


def clip(
    decoders: Iterator[Decode], part: Part, stop: threading.Event
) -> Iterator[tuple[Decode, slice]]:
    """The chunks that hold a part's rows, and which of their rows those are."""
    if part.whole or part.stop is None:
        yield from ((decode, slice(None)) for decode in decoders)
        return
    first = 0
    for decode in decoders:
        if stop.is_set():
            raise StoppedError
        chunk = decode()
        if first + chunk.rows > part.start:
            yield _decoded(chunk), slice(max(part.start - first, 0), part.stop - first)
        first += chunk.rows
        if first >= part.stop:
            return


def _decoded(chunk: Chunk) -> Decode:
    return lambda: chunk


def _count(reader: Reader, most_bytes: int | None = None) -> tuple[int, int]:
    """A number of rows, and the bytes of the file that they take."""
    if (rows := reader.stated_rows()) is not None:
        return rows, reader.file.size
    rows = size = 0
    with contextlib.closing(reader.decoders(())) as decoders:
        for decode in decoders:
            if most_bytes is not None and most_bytes <= size < reader.bytes_read:
                return rows, size
            rows, size = rows + decode().rows, reader.bytes_read
    return rows, reader.file.size
