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

# Small enough to stay in a core's cache between the copy, the hash and the next copy.
CHUNK_BYTES = 1 << 19
_READ_THREADS = 8


class DamagedManifest(InputError):
    """The manifest is not as it was written, as opposed to being another format or version."""


@dataclass(frozen=True)
class File:
    """A file as a manifest lists it. The path is relative to the manifest's folder."""

    path: str
    size: int
    xxh3: str


def write_file(root: Path, path: str, chunks: Iterable[Any], *, sync: bool = True) -> File:
    """Write buffers to a new file, and return its manifest entry once they are on the disk.

    Without `sync` they are only on their way there, and the caller must `sync` the file later.
    That is much faster for many files, since the disk works on them all at once.
    """
    digest = xxhash.xxh3_64()
    with (root / path).open("xb") as stream:
        for chunk in chunks:
            digest.update(chunk)
            stream.write(chunk)
        stream.flush()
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


def find_damage(root: Path, files: Iterable[File], *, contents: bool = True) -> list[str]:
    """A line for each file that is missing or altered. Without `contents`, only sizes count."""

    def damage(file: File) -> str | None:
        path = root / file.path
        try:
            if (size := path.stat().st_size) != file.size:
                fault = "is cut off" if size < file.size else "was altered"
                return f"{path} {fault}: it has {size} bytes, and had {file.size} when it was saved"
            if contents and checksum(path) != file.xxh3:
                return f"{path} was altered: its checksum is not the one in the manifest"
        except FileNotFoundError:
            return f"{path} is missing"
        except OSError as error:
            return f"{path} cannot be read: {error.strerror}"
        return None

    with ThreadPoolExecutor(_READ_THREADS) as pool:
        return [fault for fault in (pool.map if contents else map)(damage, files) if fault]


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
