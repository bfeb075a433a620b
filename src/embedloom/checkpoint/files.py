"""Files that carry a size and a checksum, and errors that name them."""

import contextlib
import fcntl
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import xxhash

from embedloom.errors import InputError
from embedloom.kernels.cpu.threads import work_alone

Result = TypeVar("Result")
PathLike = str | os.PathLike[str]

# Small enough to stay in a core's cache between the copy, the hash and the next copy.
CHUNK_BYTES = 1 << 19


@dataclass(frozen=True)
class File:
    """A file as the manifest lists it. The path is relative to the checkpoint's folder."""

    path: str
    size: int
    xxh3: str


def write_file(root: Path, path: str, chunks: Iterable[Any]) -> File:
    """Write buffers to a new file, and return once they are on the disk."""
    digest = xxhash.xxh3_64()
    with (root / path).open("xb") as stream:
        for chunk in chunks:
            digest.update(chunk)
            stream.write(chunk)
        stream.flush()
        os.fsync(stream.fileno())
        return File(path, stream.tell(), digest.hexdigest())


def find_damage(root: Path, file: File, *, contents: bool = True) -> str | None:
    """Say what is wrong with a file, if anything. Without `contents`, only its size is checked."""
    path = root / file.path
    try:
        size = path.stat().st_size
        if size != file.size:
            fault = "is cut off" if size < file.size else "was altered"
            return f"{path} {fault}: it has {size} bytes, and had {file.size} when it was saved"
        if contents and _checksum(path) != file.xxh3:
            return f"{path} was altered: its checksum is not the one in the manifest"
    except FileNotFoundError:
        return f"{path} is missing"
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}"
    return None


def find_all_damage(root: Path, files: Iterable[File], *, contents: bool = True) -> list[str]:
    faults = in_threads(lambda file: find_damage(root, file, contents=contents), files)
    return [fault for fault in faults if fault]


def require_whole(root: Path, files: Iterable[File], *, contents: bool = True) -> None:
    if faults := find_all_damage(root, files, contents=contents):
        others = f" (and {len(faults) - 1} more files are damaged)" if len(faults) > 1 else ""
        raise InputError(faults[0] + others)


def map_whole(root: Path, file: File) -> mmap.mmap:
    """A private mapping of a file, verified through that mapping so that it is read only once."""
    require_whole(root, [file], contents=False)
    with (root / file.path).open("rb") as stream:
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
    digest = xxhash.xxh3_64()
    digest.update(memory)  # Unlike the one-call form, this lets other threads run.
    if digest.hexdigest() != file.xxh3:
        require_whole(root, [file])  # It words the message.
    return memory


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    buffer = memoryview(bytearray(CHUNK_BYTES))
    with path.open("rb", buffering=0) as stream:
        while size := stream.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()


def sync(path: Path) -> None:
    """Put a file's contents, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Report what the system refuses, such as a full disk, as 'cannot <action>: <why>'."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise InputError(f"cannot {action}: {error.strerror or error}{where}") from error


def in_threads(
    work: Callable[[Any], Result], items: Iterable[Any], threads: int = 0
) -> list[Result]:
    """Map in order. By default with more threads than cores, as each often waits for the disk."""
    pool = ThreadPoolExecutor(
        threads or min(16, 2 * torch.get_num_threads()), initializer=work_alone
    )
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def lock_folder(handle: int, refusal: str) -> None:
    """Hold an open folder until it is closed, or refuse if another process holds it."""
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(refusal) from None
    except OSError:
        pass  # some network file systems cannot lock a folder
