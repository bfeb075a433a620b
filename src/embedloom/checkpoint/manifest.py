"""What a checkpoint holds, and where. docs/checkpoints.md describes the stored form."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

from embedloom.checkpoint.tensors import Entry
from embedloom.storage import DamagedManifest, File, read_sealed, seal

MANIFEST = "manifest.json"
FORMAT = "embedloom-checkpoint"
VERSION = 2
SLOT = "slot."  # What the name of an optimizer's column starts with.


@dataclass(frozen=True)
class Part:
    """A table's keys in a range of buckets. Slots lie apart, so that serving never reads them."""

    buckets: range
    num_keys: int
    rows: File
    slots: File | None


@dataclass(frozen=True)
class Delta:
    """The keys that have left since the base, and how many keys there are now."""

    removed: list[Part]
    num_keys: int


@dataclass(frozen=True)
class StoredColumns:
    """Named columns with one entry for each key, cut into parts by bucket."""

    columns: dict[str, Entry]
    parts: list[Part]
    _: KW_ONLY
    delta: Delta | None = None
    """If set, `parts` hold only the rows that differ from the base's."""
    bases: tuple["StoredColumns", ...] = field(default=(), metadata={"stored": False})
    """What a delta rests on, oldest first. `chain.link` fills it in."""

    @property
    def num_keys(self) -> int:
        return self.delta.num_keys if self.delta else count_keys(self.parts)

    @property
    def removed(self) -> list[Part]:
        return self.delta.removed if self.delta else []

    def files(self) -> Iterator[File]:
        for layer in *self.bases, self:
            for part in *layer.parts, *layer.removed:
                yield from filter(None, (part.rows, part.slots))


def count_keys(parts: list[Part]) -> int:
    return sum(part.num_keys for part in parts)


@dataclass(frozen=True)
class StoredTable(StoredColumns):
    seed: int = 0
    clock: int = 0
    now: int | None = None
    waiting: StoredColumns | None = None
    limits: dict[str, Any] = field(default_factory=dict)
    stats: dict[str, int] = field(default_factory=dict)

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
class Base:
    """The checkpoint that a delta follows. The path is relative to the delta's folder."""

    path: str
    id: str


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
    base: Base | None = None
    merged_from: str | None = None
    version: int = VERSION

    @property
    def save_id(self) -> str:
        """Names the state of the model, which a merge does not change."""
        return self.merged_from or self.id

    def files(self) -> Iterator[File]:
        bundles = self.state, self.dense, self.optimizers, self.schedulers, *self.random
        yield from (bundle.file for bundle in bundles if bundle.file)
        for table in self.tables.values():
            yield from table.files()


def encode_manifest(manifest: Manifest) -> bytes:
    """One field to a line. The first line holds the checksum of all the others."""
    fields = {"format": FORMAT, "version": VERSION} | _plain(manifest)
    lines = (
        f' "{name}": {json.dumps(value, default=_plain, allow_nan=False)}'
        for name, value in fields.items()
    )
    return seal((",\n".join(lines) + "}\n").encode())


def _plain(value: Any) -> Any:
    match value:
        case Entry():
            return value.to_json()
        case range():
            return [value.start, value.stop]
        case datetime():
            return value.isoformat()
    stored = (item for item in dataclasses.fields(value) if item.metadata.get("stored", True))
    return {item.name: getattr(value, item.name) for item in stored}


def read_manifest(root: Path) -> Manifest:
    path = root / MANIFEST
    data = read_sealed(path, "checkpoint", VERSION)
    try:
        return _manifest(data)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedManifest(f"{path} does not follow the format: {error!r}") from error


def _manifest(data: dict[str, Any]) -> Manifest:
    """The fields that are read with `get` came with version 2."""
    base = data.get("base")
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
        base=base and Base(base["path"], base["id"]),
        merged_from=data.get("merged_from"),
        version=data["version"],
    )


def _table(data: dict[str, Any]) -> StoredTable:
    rows = _columns(data)
    return StoredTable(
        rows.columns,
        rows.parts,
        delta=rows.delta,
        seed=data["seed"],
        clock=data["clock"],
        now=data["now"],
        waiting=data["waiting"] and _columns(data["waiting"]),
        limits=data.get("limits", {}),
        stats=data.get("stats", {}),
    )


def _columns(data: dict[str, Any]) -> StoredColumns:
    entries = {name: Entry.from_json(entry) for name, entry in data["columns"].items()}
    delta = data.get("delta")
    delta = delta and Delta([_part(part) for part in delta["removed"]], delta["num_keys"])
    return StoredColumns(entries, [_part(part) for part in data["parts"]], delta=delta)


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
