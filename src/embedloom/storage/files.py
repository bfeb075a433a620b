"""The one way to write a file or a folder whole, and to lock it.

Two patterns make a write whole or absent. A single file or a self-contained folder is staged and
then published (`atomic_file`, `atomic_folder`). Anything larger writes new files that nothing
refers to (`checksums.write_file`), and then publishes a manifest that lists them (`write_bytes`).
The second needs no rename of a folder, so it also suits an object store.
"""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from embedloom.errors import InputError

PathLike = str | os.PathLike[str]

LOCK_FILE = ".embedloom-lock"

# `Path` turns the two slashes of a URL into one.
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+:/")
_LOCK_FLAGS = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
_LOCK_ATTEMPTS = 100
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def is_url(path: PathLike) -> bool:
    """Whether a path is a URL, even one that has been through `Path`."""
    return bool(_URL.match(str(path)))


def refuse_url(path: PathLike, what: str) -> None:
    """Raise `InputError` for a URL, which would otherwise become a local folder called `s3:`."""
    if is_url(path):
        raise InputError(f"{what} needs a path on this machine, not a URL")


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Report what the system refuses, such as a full disk, as 'cannot <action>: <why>'."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise InputError(f"cannot {action}: {error.strerror or error}{where}") from error


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool = False, busy: str | None = None) -> Iterator[None]:
    """Keep other processes and threads out of a folder. A kill releases the lock.

    A missing folder is made, and is removed again if the block leaves it empty.

    Args:
        folder: The folder to hold.
        wait: Wait for the present holder instead of refusing.
        busy: The message of the refusal.

    Raises:
        InputError: Someone else holds the lock, or the folder cannot be written.
    """
    refuse_url(folder, "this output")
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    with explained(f"write to {folder}"):
        try:
            descriptor = _acquire(folder, wait)
        except BlockingIOError:
            raise InputError(busy or f"{folder} is being written by another process") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / LOCK_FILE).unlink()
            for path in missing:
                path.rmdir()
        _flock(descriptor, fcntl.LOCK_UN)  # A forked child would otherwise hold on to it.
        os.close(descriptor)


def _acquire(folder: Path, wait: bool) -> int:
    """Locks a file and not the folder, since NFS shares only the locks of files between hosts."""
    while True:
        with contextlib.ExitStack() as on_failure:
            descriptor = _open_lock(folder)
            try:
                on_failure.callback(os.close, descriptor)
                _flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                if os.path.samestat(os.fstat(descriptor), (folder / LOCK_FILE).stat()):
                    on_failure.pop_all()
                    return descriptor
            except FileNotFoundError:
                pass  # The last holder has just removed the file.


def _open_lock(folder: Path) -> int:
    # The last holder may remove the folder in between, but a deleted working folder fails always.
    for _ in range(_LOCK_ATTEMPTS - 1):
        with contextlib.suppress(FileNotFoundError):
            make_folder(folder)
            return os.open(folder / LOCK_FILE, _LOCK_FLAGS, 0o666)
    return os.open(folder / LOCK_FILE, _LOCK_FLAGS, 0o666)


def _flock(descriptor: int, operation: int) -> None:
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        # Lustre and FUSE can be mounted without locks, and must still be writable.
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK):
            raise


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, so that they outlast a power cut."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        if os.path.lexists(folder) and not folder.is_dir():
            raise
    for path in missing:
        sync(path.parent)


def sync(path: Path) -> None:
    """Put a file's contents, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    """Remove a folder, unless it has contents or is gone."""
    with contextlib.suppress(OSError):
        folder.rmdir()


def write_bytes(path: Path, data: bytes) -> None:
    """Replace a file's contents in one step."""
    with explained(f"write {path}"), atomic_file(path, wait=True) as staged:
        staged.write_bytes(data)


@contextlib.contextmanager
def atomic_file(path: Path, *, wait: bool = False) -> Iterator[Path]:
    """Yield a path to write a file at, which replaces `path` if the block ends without an error.

    `path` is locked for the whole block, so checks made inside it hold. A replaced file's
    permissions are kept.

    Raises:
        InputError: Another process is writing `path` and `wait` is false, or the system refuses.
    """
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is a {'folder' if target.is_dir() else 'device'}, not a file")
    with _staging(path, wait) as staged:
        with explained(f"write {path}"):
            staged.mkdir(0o700)  # No one else can read the file before it has its permissions.
        yield (staged := staged / "new")
        with explained(f"write {path}"):
            sync(staged)
            _copy_permissions(target, staged)
            staged.replace(target)
            sync(target.parent)


@contextlib.contextmanager
def atomic_folder(
    path: Path,
    *,
    replace: bool = False,
    wait: bool = False,
    keep: Callable[[str], bool] = lambda name: True,
) -> Iterator[Path]:
    """Yield an empty folder, which becomes `path` if the block ends without an error.

    `path` is locked for the whole block, so an edit may read the old folder inside it.

    Args:
        path: The folder's final name.
        replace: Take the place of a folder that has contents, instead of refusing.
        wait: Wait for another writer of `path`, instead of refusing.
        keep: Whether to carry over an entry that only the old folder has, given its name.

    Raises:
        InputError: `path` is taken or is being written, or the system refuses.
    """
    target = path.resolve()
    with _staging(path, wait) as staged:
        with explained(f"write {path}"):
            occupied = target.exists() and (not target.is_dir() or any(target.iterdir()))
            if occupied and not (replace and target.is_dir()):
                raise InputError(f"{path} already exists, and is not replaced: choose a new name")
            if target.is_mount() or (not occupied and target.exists() and target.samefile(".")):
                raise InputError(
                    f"{path} is in use as a mount or working folder: name a new folder in it"
                )
            staged.mkdir()
            _copy_permissions(target, staged)
        yield staged
        with explained(f"write {path}"):
            if occupied:
                _carry_over(target, staged, keep)
            for entry in [*staged.rglob("*"), staged]:
                if not entry.is_symlink():
                    sync(entry)
            if occupied:
                _swap(staged, target)
            else:
                staged.rename(target)
            sync(target.parent)


def _copy_permissions(old: Path, new: Path) -> None:
    if old.exists():
        stat = old.stat()
        for owner, group in (-1, stat.st_gid), (stat.st_uid, -1):
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.chown(new, owner, group)
        shutil.copymode(old, new)


def recover_folder(path: Path) -> None:
    """Bring back a folder that is missing because a kill interrupted its replacement.

    That happens only on a file system that cannot swap two folders in one step, such as NFS.
    """
    target = path.resolve()
    if target.exists():
        return
    if (_staging_folder(target) / "old").exists():
        with _staging(path, wait=True):
            return
    # Embedloom 0.1 staged under these names.
    new, old = (target.with_name(f".{target.name}.{which}") for which in ("new", "old"))
    if new.exists() and old.exists():
        with _staging(path, wait=True), explained(f"restore {path}"):
            if not target.exists():
                _carry_over(old, new, lambda name: True)
                new.rename(target)
                remove(old)


def remove_leftovers(path: Path) -> None:
    """Remove what a killed write of `path` left beside it, as the next write would."""
    if _staging_folder(path.resolve()).exists():
        with _staging(path, wait=True):
            return


def _staging_folder(target: Path) -> Path:
    """Always the same for a target, so the next write finds what a killed one left."""
    name = target.name
    if len(encoded := os.fsencode(name)) > 200:
        name = xxhash.xxh3_64_hexdigest(encoded)
    return target.parent / f".{name}.staging"


@contextlib.contextmanager
def _staging(path: Path, wait: bool) -> Iterator[Path]:
    refuse_url(path, "this output")
    target = path.resolve()
    folder = _staging_folder(target)
    if folder.is_symlink():
        raise InputError(f"{folder} is a link, and writing {path} needs that name")

    def clean() -> None:
        if (folder / "old").exists() and not target.exists():
            (folder / "old").rename(target)
        for entry in folder.iterdir():
            if entry.name != LOCK_FILE:
                remove(entry)

    try:
        with locked(folder, wait=wait, busy=f"{path} is being written by another process"):
            with explained(f"write {path}"):
                clean()
            try:
                yield folder / "new"
            finally:
                with contextlib.suppress(OSError):
                    clean()
    finally:
        remove_if_empty(folder)  # It is not empty while another writer holds it.


def _carry_over(old: Path, new: Path, keep: Callable[[str], bool]) -> None:
    """Hard links leave the old folder whole until the swap."""
    for entry in old.iterdir():
        copy = new / entry.name
        if os.path.lexists(copy) or not keep(entry.name):
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, copy, symlinks=True, copy_function=os.link)
        else:
            os.link(entry, copy, follow_symlinks=False)


def _swap(new: Path, target: Path) -> None:
    if exchange := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None):
        if not exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE):
            return
        if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise OSError(code, os.strerror(code), str(target))
    target.rename(new.with_name("old"))
    new.rename(target)


def write_scattered(path: Path, pieces: Iterable[tuple[int, Any]]) -> None:
    """Write a new file from pairs of an offset and a buffer, and return once it is on the disk."""
    with path.open("xb") as stream:
        for offset, buffer in pieces:
            stream.seek(offset)
            stream.write(buffer)
        stream.flush()
        os.fsync(stream.fileno())


def publish(source: Path, target: Path) -> None:
    """Move a file from `write_file` to `target` in one step, replacing what is there.

    The other files in the source's folder are durable before `target` changes.
    """
    sync(source.parent)
    sync(target.parent)
    source.replace(target)
    sync(target.parent)


class FileReader:
    """Reads byte ranges of a file, even after its removal. Threads and forks may share it.

    Its methods raise `InputError` if the file ends before the range does.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.close.atexit = False

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset` on."""
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            raise self._cut_off()
        return data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the bytes from `offset` on."""
        while buffer:
            if not (size := os.preadv(self._descriptor, [buffer[: 1 << 30]], offset)):
                raise self._cut_off()
            buffer, offset = buffer[size:], offset + size

    def map(self, size: int) -> mmap.mmap:
        """Map the first `size` bytes for random reads. Processes that map them share the memory."""
        mapping = mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_RANDOM)
        return mapping

    def _cut_off(self) -> InputError:
        return InputError(f"{self._path} was cut off while it was being read")
