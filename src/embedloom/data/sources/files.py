"""Files as a source: from paths, folders, globs and URLs, with Hive partitions."""

import fnmatch
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

import pyarrow as pa
import xxhash
from pyarrow import fs

from embedloom.data.formats import ChunkReader, Hints, InputFile, open_reader
from embedloom.data.names import natural_order
from embedloom.data.parts import Part, divide, map_parts
from embedloom.data.sources.base import DataSource, Split
from embedloom.distributed.collectives import Group
from embedloom.errors import InputError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# A `?` starts the query only if `key=` follows it. Any other is a wildcard.
_URL = re.compile(
    r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+]+://)(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?[\w.-]+=.*)?",
    re.DOTALL,
)
_WILDCARD = re.compile(r"[*?\[]")
_COMPANION = re.compile(r"(?i)(readme|licen[cs]e)(\.\w+)?|thumbs\.db|desktop\.ini|.*_\$folder\$")
_STATE_1_FINGERPRINT = re.compile("[0-9a-f]{32}")
_HASH_BLOCK_BYTES = 4 << 20
"""Also the least size of the parts that are hashed. Stored fingerprints depend on it."""
_COMPARED_FILES = _COMPARED_SAMPLES = 4
_SAMPLED_ABOVE_BYTES = 256 << 20
_SAMPLE_BYTES = 64 << 10


class NoFiles(InputError):
    """A folder or a glob has no data files, or none yet."""


class FileSource(DataSource):
    """Files that `find_files` has found, with one split for each."""

    def __init__(self, files: Sequence[InputFile], hints: Hints) -> None:
        self.files = files
        super().__init__(self.files[0].name, (file.size for file in self.files), hints)

    def open(self, split: Split) -> ChunkReader:
        return open_reader(self.files[split.number], self.hints)

    def check_same(self, group: Group) -> None:
        """Compares the sizes of all files, and samples of some."""
        if group.size > 1:
            some = self.files[:: -(-len(self.files) // _COMPARED_FILES)]
            sizes = xxhash.xxh3_64_hexdigest(repr([file.size for file in self.files]).encode())
            if len(set(group.run_and_gather(lambda: sizes + _hash(some, _COMPARED_SAMPLES)))) > 1:
                raise InputError("the ranks' data files differ. Every rank needs all of them")

    def matches(self, stored: str, group: Group | None = None) -> bool:
        """Also accepts the fingerprints in run state 1, which hashed only samples of large data."""
        if not _STATE_1_FINGERPRINT.fullmatch(stored):
            return super().matches(stored, group)
        files, samples = [self.files[split.number] for split in self.splits], None
        if sum(file.size for file in files) > _SAMPLED_ABOVE_BYTES:
            samples = max(2, min(256, _SAMPLED_ABOVE_BYTES // _SAMPLE_BYTES // len(files)))
        return stored == (group or Group()).run_on_first(lambda: _hash(files, samples))

    def _digest(self, numbers: Sequence[int], group: Group) -> str:
        self.check_same(group)
        files = [self.files[number] for number in numbers]
        parts = divide([file.size for file in files], _HASH_BLOCK_BYTES)
        hashes = map_parts(lambda part: _hash_part(files[part.file], part), parts, group)
        return "parts-" + xxhash.xxh3_128_hexdigest(b"".join(hashes))


def find_files(paths: Paths) -> list[InputFile]:
    """Returns the data files that are not empty, with those of each path in natural order.

    Args:
        paths: A file, folder, glob or URL, or a list of them.

    Raises:
        InputError: A path has no data files, or cannot be listed.
    """
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not listed:
        raise InputError("no data path was given")
    if others := [path for path in listed if not isinstance(path, str | os.PathLike)]:
        raise InputError(f"expected a list of paths, not of {type(others[0]).__name__}")
    return [file for path in listed for file in _expand(os.fspath(path))]


def _hash_part(file: InputFile, part: Part) -> bytes:
    digest = xxhash.xxh3_128(repr((file.size, file.partition)).encode())
    with file.explained(), file.open() as source:
        for at in range(0, part.size, _HASH_BLOCK_BYTES):
            size = min(_HASH_BLOCK_BYTES, part.size - at)
            source.seek(part.start + at)
            digest.update(source.read_buffer(size))
    return digest.digest()


def _hash(files: Iterable[InputFile], samples: int | None = None) -> str:
    """Hashes whole files, or a number of evenly spaced samples of each."""
    digest = xxhash.xxh3_128()
    block = memoryview(bytearray(_HASH_BLOCK_BYTES))
    for file in files:
        digest.update(repr((file.size, file.partition)).encode())
        with file.explained(), file.open() as source:
            if samples is None or file.size <= samples * _SAMPLE_BYTES:
                while size := source.readinto(block):
                    digest.update(block[:size])
            else:
                for i in range(samples):
                    position = i * (file.size - _SAMPLE_BYTES) // (samples - 1)
                    digest.update(source.read_at(_SAMPLE_BYTES, position))
    return digest.hexdigest()


def _locate(path: str) -> tuple[fs.FileSystem, str, str]:
    """Returns the file system of a path or URL, the path within it, and the scheme to show."""
    if not (url := _URL.fullmatch(path)):
        return fs.LocalFileSystem(), os.path.expanduser(path), ""  # noqa: PTH111
    scheme = url["scheme"]
    if scheme == "odps://":
        raise InputError("MaxCompute (odps://) is not supported: export the table to Parquet")
    # Wildcards are not valid in a URL, and PyArrow undoes the quoting.
    escaped = quote(re.sub("%(?![0-9a-fA-F]{2})", "%25", url["path"]), safe="/%=@:")
    try:
        system, inner = fs.FileSystem.from_uri(
            scheme + url["host"] + escaped + (url["query"] or "")
        )
    except (OSError, ImportError, ValueError, pa.ArrowException) as error:
        cause = re.sub(r"://\S*@", "://", str(error))
        raise InputError(f"cannot open the {scheme} path: {cause}") from None
    return system, inner, scheme


def _expand(path: str) -> list[InputFile]:
    system, inner, scheme = _locate(path)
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
                raise NoFiles(f"{name}: no file matches")
        elif not scheme and Path(inner).exists():
            raise InputError(f"{name}: not a regular file; data is read more than once")
        else:
            raise InputError(f"{name}: no such file or folder")
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{name}: cannot be listed ({error})") from None
    found = sorted((info for info in found if info.size), key=lambda i: natural_order(i.path))
    if not found:
        what = "the file is empty" if info.type == fs.FileType.File else "it holds no data files"
        raise NoFiles(f"{name}: {what}")
    root = _fixed_part(inner) if info.type == fs.FileType.NotFound else inner
    return [
        InputFile(system, i.path, scheme + i.path, i.size, _partition(i.path, root), _modified(i))
        for i in found
    ]


def _modified(info: fs.FileInfo) -> float:
    return (info.mtime_ns or 0) / 1e9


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
    """Matches level by level, so only the folders that match are listed. They are read whole."""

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
    """Parses the `column=value` folders below `root`, and those that `root` itself ends with."""
    above = [part for part in root.split("/") if part not in ("", ".")]
    folders = [part for part in path.split("/")[:-1] if part not in ("", ".")]
    first = min(len(above), len(folders))
    while first and "=" in folders[first - 1]:
        first -= 1
    return tuple(_parse_folder(folder) for folder in folders[first:] if folder.find("=") > 0)


@functools.lru_cache(maxsize=4096)
def _parse_folder(folder: str) -> tuple[str, str]:
    """Values stay text, since `007` and `7` are different ids. A null is the empty text."""
    from pyarrow import dataset  # It is slow to import, and most data has no partitions.

    try:
        name = unquote_to_bytes(folder.partition("=")[0]).decode()
        partitioning = dataset.HivePartitioning(pa.schema([(name, pa.string())]))
        return name, dataset.get_partition_keys(partitioning.parse(f"/{folder}/"))[name] or ""
    except (UnicodeError, pa.ArrowInvalid):
        raise InputError(f"the partition folder {folder!r} does not decode to UTF-8") from None
