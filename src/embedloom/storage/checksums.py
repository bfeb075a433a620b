"""Files with checksums, and the sealed manifests that list them: writing and verifying both."""

import json
import mmap
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from embedloom.errors import InputError
from embedloom.storage.files import PathLike, explained
from embedloom.storage.uncached import UncachedWriter, open_for_one_pass

# Small enough to stay in a core's cache between the copy, the hash and the next copy.
CHUNK_BYTES = 1 << 19
_READ_THREADS = 8
_ALTERED = "was altered: its checksum is not the one in the manifest"


class DamagedManifest(InputError):
    """The manifest is not as it was written, as opposed to being another format or version."""


@dataclass(frozen=True)
class File:
    """A file as a manifest lists it. The path is relative to the manifest's folder."""

    path: str
    size: int
    xxh3: str


def write_file(
    root: Path, path: str, chunks: Iterable[Any], *, sync: bool = True, cached: bool = True
) -> File:
    """Write buffers to a new file, and return its manifest entry.

    Args:
        root: The manifest's folder.
        path: The file, relative to `root`.
        chunks: Its contents.
        sync: Return once it is on the disk. Otherwise it is only on its way, and the caller must
            `sync` it later, which is much faster for many files.
        cached: Leave a copy in the page cache.
    """
    digest = xxhash.xxh3_64()
    with (root / path).open("xb") as stream:
        writer = stream if cached else UncachedWriter(stream)
        for chunk in chunks:
            digest.update(chunk)
            writer.write(chunk)
        writer.flush()
        if sync:
            os.fsync(stream.fileno())
        elif hasattr(os, "posix_fadvise"):  # Linux starts to write the pages, and keeps them.
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return File(path, stream.tell(), digest.hexdigest())


def copy_file(source: Path, root: Path, path: str) -> File:
    """Copy a file as `write_file` writes one."""
    with source.open("rb") as stream:
        return write_file(root, path, iter(lambda: stream.read(CHUNK_BYTES), b""))


def checksum(path: Path) -> str:
    """A file's XXH3, as manifests list it."""
    digest = xxhash.xxh3_64()
    buffer = memoryview(bytearray(CHUNK_BYTES))
    with path.open("rb", buffering=0) as stream:
        while size := stream.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()


class VerifyingReader:
    """Computes a file's checksum as it is read, from front to back. One thread may use it.

    What it returns is unverified until `verify` has returned.
    """

    def __init__(self, root: Path, file: File) -> None:
        self._path = root / file.path
        self._reader = open_for_one_pass(self._path, file.size)
        self.close = self._reader.close
        self._file, self._digest, self._position = file, xxhash.xxh3_64(), 0

    def read(self, offset: int, size: int) -> bytes:
        """As `FileReader.read`."""
        self.read_into(offset, memoryview(data := bytearray(min(size, self._file.size))))
        return bytes(data)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """As `FileReader.read_into`."""
        self._skip_to(offset)
        for start in range(0, len(buffer), CHUNK_BYTES):
            self._reader.read_into(self._position, chunk := buffer[start : start + CHUNK_BYTES])
            self._digest.update(chunk)
            self._position += len(chunk)

    def verify(self) -> None:
        """Read the rest, and raise `InputError` if the file is not as the manifest lists it."""
        self._skip_to(self._file.size)
        if self._digest.hexdigest() != self._file.xxh3:
            raise InputError(f"{self._path} {_ALTERED}")

    def _skip_to(self, offset: int) -> None:
        if offset < self._position:
            raise InputError(f"{self._path} does not follow the format: its tensors overlap")
        buffer = memoryview(bytearray(min(offset - self._position, CHUNK_BYTES)))
        while self._position < offset:
            self.read_into(self._position, buffer[: offset - self._position])


def find_damage(root: Path, files: Iterable[File], *, contents: bool = True) -> list[str]:
    """A line for each file that is missing or altered. Without `contents`, only sizes count."""

    def damage(file: File) -> str | None:
        path = root / file.path
        try:
            if (size := path.stat().st_size) != file.size:
                fault = "is cut off" if size < file.size else "was altered"
                return f"{path} {fault}: it has {size} bytes, and had {file.size} when it was saved"
            if contents and checksum(path) != file.xxh3:
                return f"{path} {_ALTERED}"
        except FileNotFoundError:
            return f"{path} is missing"
        except OSError as error:
            return f"{path} cannot be read: {error.strerror}"
        return None

    files = list(files)
    if not contents or sum(file.size for file in files) <= CHUNK_BYTES:
        return list(filter(None, map(damage, files)))
    with ThreadPoolExecutor(_READ_THREADS) as pool:
        return list(filter(None, pool.map(damage, files)))


def verify_checksums(root: Path, files: Iterable[File], *, contents: bool = True) -> None:
    """Raise `InputError` naming the first damaged file. Without `contents`, only sizes count."""
    if faults := find_damage(root, files, contents=contents):
        others = f" (and {len(faults) - 1} more files are damaged)" if len(faults) > 1 else ""
        raise InputError(faults[0] + others)


def map_verified(root: Path, file: File) -> mmap.mmap:
    """A private mapping of a file, verified through that mapping so that it is read only once."""
    verify_checksums(root, [file], contents=False)
    with (root / file.path).open("rb") as stream:
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
    digest = xxhash.xxh3_64()
    digest.update(memory)  # Unlike the one-call form, this lets other threads run.
    if digest.hexdigest() != file.xxh3:
        verify_checksums(root, [file])  # It words the message.
    return memory


def seal(body: bytes) -> bytes:
    """Start a manifest with the checksum of its `body`: a JSON object less its opening brace."""
    return f'{{"xxh3": "{xxhash.xxh3_64_hexdigest(body)}",\n'.encode() + body


def seal_fields(kind: str, version: int, fields: dict[str, Any], **options: Any) -> bytes:
    """A manifest of the format `embedloom-<kind>`. `options` go to `json.dumps`."""
    fields = {"format": f"embedloom-{kind}", "version": version, **fields}
    return seal(json.dumps(fields, indent=1, **options).encode()[2:] + b"\n")


def read_sealed(path: Path, kind: str, newest_version: int) -> dict[str, Any]:
    """The fields of a manifest whose format is `embedloom-<kind>`.

    Raises:
        DamagedManifest: It is not as it was written.
        InputError: It cannot be read, or has another format or a newer version.
    """
    with explained(f"read the {kind}"):
        return parse_sealed(path.read_bytes(), path, kind, newest_version)


def is_sealed(path: Path) -> bool:
    """Whether a file starts as a manifest does."""
    with path.open("rb") as stream:
        return stream.read(8) == seal(b"")[:8]


def parse_sealed(text: bytes, path: PathLike, kind: str, newest_version: int) -> dict[str, Any]:
    """As `read_sealed`, for the contents of the file that messages call `path`."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise DamagedManifest(f"{path} is cut off or was altered: it is not valid JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != f"embedloom-{kind}":
        raise InputError(f"{path} is not the manifest of an Embedloom {kind}")
    refuse_newer(path, fields.get("version"), newest_version)
    if fields.get("xxh3") != xxhash.xxh3_64_hexdigest(text.partition(b"\n")[2]):
        raise DamagedManifest(f"{path} was altered: its checksum does not match its contents")
    return fields


def refuse_newer(path: PathLike, version: object, newest_version: int) -> None:
    """Raise `InputError` if a later Embedloom wrote the file."""
    if isinstance(version, int) and version > newest_version:
        raise InputError(
            f"{path} has format version {version}, and this Embedloom reads up to version "
            f"{newest_version}: upgrade Embedloom"
        )
