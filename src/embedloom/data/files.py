"""From a path, folder, glob or URL to the files that it stands for."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import xxhash
from pyarrow import fs

from embedloom.data.names import natural_order
from embedloom.errors import InputError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_WILDCARD = re.compile(r"[*?\[]")
_COMPANION = re.compile(r"(?i)(readme|licen[cs]e)(\.\w+)?|thumbs\.db|desktop\.ini|.*_\$folder\$")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_FINGERPRINT_BYTES = 256 << 20
_PIECE_BYTES = 64 << 10


@dataclass(frozen=True)
class File:
    system: fs.FileSystem
    path: str
    name: str
    """For messages: as the user would write it, without a URL's credentials."""
    size: int
    partition: tuple[tuple[str, str], ...]
    """The `column=value` folders above it."""

    def open(self) -> pa.NativeFile:
        return self.system.open_input_file(self.path)

    @contextlib.contextmanager
    def blamed(self, place: str = "") -> Iterator[None]:
        """Turn what libraries raise about this file into one message."""
        where = f"{self.name}, {place}" if place else self.name
        try:
            yield
        except PermissionError:
            raise InputError(f"{self.name}: permission denied") from None
        except UnicodeError as error:
            raise InputError(f"{where}: the text cannot be decoded ({error})") from None
        except MemoryError:
            raise
        except (OSError, pa.ArrowException) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{where}: damaged, cut off or unreadable ({cause})") from None


def find_files(paths: Paths) -> list[File]:
    """The non-empty data files, with those of each path in natural order of name."""
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not listed:
        raise InputError("no data path was given")
    return [file for path in listed for file in _expand(os.fspath(path))]


def locate(path: str) -> tuple[fs.FileSystem, str, str]:
    """The file system of a path or URL, the path within it, and the scheme to show before it."""
    scheme = re.match(r"([a-zA-Z][a-zA-Z0-9+]+)://", path)
    if not scheme:
        return fs.LocalFileSystem(), os.path.expanduser(path), ""  # noqa: PTH111
    if scheme[1] == "odps":
        raise InputError("MaxCompute (odps://) is not supported: export the table to Parquet")
    try:
        system, inner = fs.FileSystem.from_uri(path)
    except (OSError, ImportError, ValueError, pa.ArrowException) as error:
        cause = re.sub(r"://\S*@", "://", str(error))
        raise InputError(f"cannot open the {scheme[0]} path: {cause}") from None
    return system, inner, scheme[0]


def fingerprint(files: Sequence[File]) -> str:
    """A digest of content, not of names or times, so that data may be copied or moved.

    Beyond 256 MB in all it takes sizes and evenly spaced pieces, the first and last among them.
    """
    digest = xxhash.xxh3_128()
    total = sum(file.size for file in files)
    pieces = max(2, min(256, _FINGERPRINT_BYTES // _PIECE_BYTES // len(files)))
    for file in files:
        digest.update(repr((file.size, file.partition)).encode())
        with file.blamed(), file.open() as source:
            if total <= _FINGERPRINT_BYTES or file.size <= pieces * _PIECE_BYTES:
                while block := source.read(8 << 20):
                    digest.update(block)
            else:
                for i in range(pieces):
                    position = i * (file.size - _PIECE_BYTES) // (pieces - 1)
                    digest.update(source.read_at(_PIECE_BYTES, position))
    return digest.hexdigest()


def _expand(path: str) -> list[File]:
    system, inner, scheme = locate(path)
    name = scheme + inner
    try:
        info = system.get_file_info(inner)
        if info.type == fs.FileType.File:
            found = [info]
        elif info.type == fs.FileType.Directory:
            found = list(_walk(system, inner))
        elif _WILDCARD.search(inner):
            found = list({info.path: info for info in _glob(system, inner)}.values())
            if not found:
                raise InputError(f"{name}: no file matches")
        elif not scheme and Path(inner).exists():
            raise InputError(f"{name}: not a regular file; data is read more than once")
        else:
            raise InputError(f"{name}: no such file or folder")
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{name}: cannot be listed ({error})") from None
    found = sorted((info for info in found if info.size), key=lambda i: natural_order(i.path))
    if not found:
        what = "the file is empty" if info.type == fs.FileType.File else "it holds no data files"
        raise InputError(f"{name}: {what}")
    root = _fixed_part(inner) if info.type == fs.FileType.NotFound else inner
    return [File(system, i.path, scheme + i.path, i.size, _partition(i.path, root)) for i in found]


def _children(system: fs.FileSystem, folder: str) -> Iterator[fs.FileInfo]:
    for info in system.get_file_info(fs.FileSelector(folder or ".", allow_not_found=True)):
        name = info.base_name
        is_partition = info.type == fs.FileType.Directory and "=" in name
        hidden = name.startswith((".", "~$")) or (name.startswith("_") and not is_partition)
        if not hidden and not _COMPANION.fullmatch(name):
            yield info


def _walk(system: fs.FileSystem, folder: str) -> Iterator[fs.FileInfo]:
    for info in _children(system, folder):
        if info.type == fs.FileType.Directory:
            yield from _walk(system, info.path)
        elif info.type == fs.FileType.File:
            yield info
        else:
            raise InputError(f"{info.path}: a broken link, or not a regular file")


def _fixed_part(pattern: str) -> str:
    head = _WILDCARD.split(pattern)[0]
    return head[: head.rfind("/") + 1]


def _glob(system: fs.FileSystem, pattern: str) -> Iterator[fs.FileInfo]:
    def descend(folder: str, parts: list[str]) -> Iterator[fs.FileInfo]:
        if not parts or parts == ["**"]:
            yield from _walk(system, folder)
            return
        if parts[0] == "**":
            yield from descend(folder, parts[1:])
        for info in _children(system, folder):
            if fnmatch.fnmatchcase(info.base_name, parts[0]):
                if info.type == fs.FileType.Directory:
                    yield from descend(info.path, parts if parts[0] == "**" else parts[1:])
                elif len(parts) == 1:
                    yield info

    root = _fixed_part(pattern)
    return descend(root, [part for part in pattern[len(root) :].split("/") if part])


def _partition(path: str, root: str) -> tuple[tuple[str, str], ...]:
    """Folders named `column=value`: all below `root`, and the unbroken run that ends it."""
    above = [part for part in root.split("/") if part not in ("", ".")]
    folders = [part for part in path.split("/")[:-1] if part not in ("", ".")]
    first = min(len(above), len(folders))
    while first and "=" in folders[first - 1]:
        first -= 1
    pairs = (folder.partition("=") for folder in folders[first:])
    return tuple(
        (unquote(key), "" if value == _HIVE_NULL else unquote(value))
        for key, equals, value in pairs
        if key and equals
    )
