"""What a checkpoint holds, and where. docs/checkpoints.md describes the stored form."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from embedloom.checkpoint.files import File, explained
from embedloom.checkpoint.tensors import Entry
from embedloom.errors import InputError

MANIFEST = "manifest.json"
FORMAT = "embedloom-checkpoint"
VERSION = 1
SLOT = "slot."  # What the name of an optimizer's column starts with.


@dataclass(frozen=True)
class Part:
    """A table's keys in a range of buckets. Slots lie apart, so that serving never reads them."""

    buckets: range
    num_keys: int
    rows: File
    slots: File | None


@dataclass(frozen=True)
class StoredColumns:
    """Named columns with one entry for each key, cut into parts by bucket."""

    columns: dict[str, Entry]
    parts: list[Part]

    @property
    def num_keys(self) -> int:
        return sum(part.num_keys for part in self.parts)

    def files(self) -> Iterator[File]:
        for part in self.parts:
            yield from filter(None, (part.rows, part.slots))


@dataclass(frozen=True)
class StoredTable(StoredColumns):
    seed: int = 0
    clock: int = 0
    now: int | None = None
    waiting: StoredColumns | None = None

    @property
    def dim(self) -> int:
        return self.columns["weight"].shape[0]

    @property
    def slots(self) -> list[str]:
        return [name.removeprefix(SLOT) for name in self.columns if name.startswith(SLOT)]

    def files(self) -> Iterator[File]:
        yield from super().files()
        if self.waiting:
            yield from self.waiting.files()


@dataclass(frozen=True)
class Bundle:
    """Nested values as JSON, and the file that holds the tensors among them."""

    value: Any
    file: File | None = None


@dataclass(frozen=True)
class Manifest:
    id: str
    created: datetime
    tables: dict[str, StoredTable]
    ranks: int = 1
    imported_from: dict[str, Any] | None = None
    state: Bundle = field(default_factory=lambda: Bundle({}))
    dense: Bundle = field(default_factory=lambda: Bundle({}))
    optimizers: Bundle = field(default_factory=lambda: Bundle([]))
    schedulers: Bundle = field(default_factory=lambda: Bundle([]))
    random: list[Bundle] = field(default_factory=list)

    def files(self) -> Iterator[File]:
        bundles = self.state, self.dense, self.optimizers, self.schedulers, *self.random
        yield from (bundle.file for bundle in bundles if bundle.file)
        for table in self.tables.values():
            yield from table.files()


class DamagedManifest(InputError):
    """The manifest is not as it was written, as opposed to being another format or version."""


def encode_manifest(manifest: Manifest) -> bytes:
    """One field to a line. The first line holds the checksum of all the others."""
    fields = {"format": FORMAT, "version": VERSION} | _plain(manifest)
    lines = (
        f' "{name}": {json.dumps(value, default=_plain, allow_nan=False)}'
        for name, value in fields.items()
    )
    body = (",\n".join(lines) + "}\n").encode()
    return f'{{"xxh3": "{xxhash.xxh3_64_hexdigest(body)}",\n'.encode() + body


def _plain(value: Any) -> Any:
    match value:
        case Entry():
            return value.to_json()
        case range():
            return [value.start, value.stop]
        case datetime():
            return value.isoformat()
    return {item.name: getattr(value, item.name) for item in dataclasses.fields(value)}


def read_manifest(root: Path) -> Manifest:
    path = root / MANIFEST
    with explained("read the checkpoint"):
        text = path.read_bytes()
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        raise DamagedManifest(f"{path} is cut off or was altered: it is not valid JSON") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(f"{path} is not the manifest of an Embedloom checkpoint")
    version = data.get("version")
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, and this Embedloom reads up to version "
            f"{VERSION}: upgrade Embedloom"
        )
    if data.get("xxh3") != xxhash.xxh3_64_hexdigest(text.partition(b"\n")[2]):
        raise DamagedManifest(f"{path} was altered: its checksum does not match its contents")
    try:
        return _manifest(data)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedManifest(f"{path} does not follow the format: {error!r}") from error


def _manifest(data: dict[str, Any]) -> Manifest:
    return Manifest(
        id=data["id"],
        created=datetime.fromisoformat(data["created"]),
        tables={name: _table(table) for name, table in data["tables"].items()},
        ranks=data["ranks"],
        imported_from=data["imported_from"],
        state=_bundle(data["state"]),
        dense=_bundle(data["dense"]),
        optimizers=_bundle(data["optimizers"]),
        schedulers=_bundle(data["schedulers"]),
        random=[_bundle(bundle) for bundle in data["random"]],
    )


def _table(data: dict[str, Any]) -> StoredTable:
    rows = _columns(data)
    waiting = data["waiting"] and _columns(data["waiting"])
    return StoredTable(rows.columns, rows.parts, data["seed"], data["clock"], data["now"], waiting)


def _columns(data: dict[str, Any]) -> StoredColumns:
    entries = {name: Entry.from_json(entry) for name, entry in data["columns"].items()}
    return StoredColumns(entries, [_part(part) for part in data["parts"]])


def _part(data: dict[str, Any]) -> Part:
    slots = data["slots"] and _file(data["slots"])
    return Part(range(*data["buckets"]), data["num_keys"], _file(data["rows"]), slots)


def _bundle(data: dict[str, Any]) -> Bundle:
    return Bundle(data["value"], data["file"] and _file(data["file"]))


def _file(data: dict[str, Any]) -> File:
    path = PurePosixPath(data["path"])
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{path} lies outside the checkpoint")
    return File(data["path"], data["size"], data["xxh3"])
