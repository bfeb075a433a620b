"""The manifest: what a checkpoint holds, and in which files. See docs/reference/formats.md."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import torch
from msgspec import Struct, field

from embedloom.checkpoint.tensors import DTYPE_CODES, DTYPES, TensorSpec
from embedloom.errors import InputError, listed
from embedloom.storage import DamagedManifest, File, explained, parse_sealed, read_sealed, seal

T = TypeVar("T")

MANIFEST = "manifest.json"
VERSION = 2
SLOT = "slot."
"""The prefix of the columns that hold an optimizer's slots."""


class Shard(Struct, frozen=True):
    """A table's keys in a range of buckets. Slots are in a file that inference never reads."""

    buckets: range
    num_keys: int
    rows: File
    slots: File | None


class Delta(Struct, frozen=True):
    """The keys that were removed since the base, and how many keys the table has now."""

    removed: list[Shard]
    num_keys: int


class StoredColumns(Struct, frozen=True):
    """Named columns with one entry for each key, cut into shards by bucket.

    Attributes:
        delta: If set, `shards` hold only the rows that differ from the base's.
        bases: What a delta applies to, oldest first. It is not stored: `delta.link` fills it in.
    """

    columns: dict[str, TensorSpec]
    shards: list[Shard] = field(name="parts")
    delta: Delta | None = None
    bases: tuple["StoredColumns", ...] = ()

    @property
    def num_keys(self) -> int:
        return self.delta.num_keys if self.delta else count_keys(self.shards)

    @property
    def removed(self) -> list[Shard]:
        return self.delta.removed if self.delta else []

    def files(self) -> Iterator[File]:
        """Yield the files of every shard, those of the bases included."""
        for layer in *self.bases, self:
            for shard in *layer.shards, *layer.removed:
                yield from filter(None, (shard.rows, shard.slots))


class StoredTable(StoredColumns, frozen=True):
    """A table's rows, with its clocks, limits, statistics and keys that wait for admission."""

    seed: int = 0
    clock: int = 0
    now: int | None = None
    waiting: StoredColumns | None = None
    limits: dict[str, Any] = field(default_factory=dict)
    stats: dict[str, int] = field(default_factory=dict)
    row_scale: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not {"key", "weight"} <= self.columns.keys():
            raise ValueError("a table needs the columns key and weight")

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


class Bundle(Struct, frozen=True):
    """Nested values as JSON, and the file that holds the tensors among them."""

    value: Any
    file: File | None = None


class BaseReference(Struct, frozen=True):
    """The checkpoint that a delta applies to. The path is relative to the delta's folder."""

    path: str
    id: str


class Manifest(Struct, frozen=True):
    """The contents of `manifest.json`."""

    id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
    created: datetime
    tables: dict[str, StoredTable]
    ranks: int = 1
    imported_from: dict[str, Any] | None = None
    state: Bundle = field(default_factory=lambda: Bundle({}))
    dense: Bundle = field(default_factory=lambda: Bundle({}))
    optimizers: Bundle = field(default_factory=lambda: Bundle([]))
    schedulers: Bundle = field(default_factory=lambda: Bundle([]))
    random: list[Bundle] = field(default_factory=list)
    base: BaseReference | None = None
    merged_from: str | None = None
    version: Literal[2] = 2

    @property
    def save_id(self) -> str:
        """Identifies the saved state of the model. Unlike `id`, it survives a merge."""
        return self.merged_from or self.id

    def files(self) -> Iterator[File]:
        """Yield every file that the manifest lists."""
        bundles = self.state, self.dense, self.optimizers, self.schedulers, *self.random
        yield from (bundle.file for bundle in bundles if bundle.file)
        for table in self.tables.values():
            yield from table.files()


def count_keys(shards: Iterable[Shard]) -> int:
    return sum(shard.num_keys for shard in shards)


def table_named(name: str, tables: Mapping[str, T], owner: object) -> T:
    """Return `tables[name]`, or raise an `InputError` that lists the tables of `owner`."""
    if name not in tables:
        raise InputError(f"{owner} has no table {name!r}; its tables are: {listed(tables)}")
    return tables[name]


def encode_manifest(manifest: Manifest) -> bytes:
    """Return the file's bytes: a line with the checksum, and then one line for each field."""
    fields = {"format": "embedloom-checkpoint", "version": VERSION} | _to_json(manifest)
    lines = (
        f' "{name}": {json.dumps(value, default=_to_json, allow_nan=False)}'
        for name, value in fields.items()
    )
    return seal((",\n".join(lines) + "}\n").encode())


def read_manifest(root: Path, name: str = MANIFEST) -> Manifest:
    """Read and validate the manifest in the folder `root`. Callers may share the result.

    Raises:
        DamagedManifest: It was altered, or does not follow the format.
        InputError: It cannot be read, or has another format or a newer version.
    """
    with explained("read the checkpoint"):
        return _parse_checkpoint((root / name).read_bytes(), root / name)


@functools.lru_cache(maxsize=64)
def _parse_checkpoint(text: bytes, path: Path) -> Manifest:
    """A save and its pruning read each kept manifest several times, at a cost for every table."""
    return _convert(parse_sealed(text, path, "checkpoint", VERSION), path, "checkpoint", Manifest)


def parse_manifest(path: Path, kind: str, newest_version: int, schema: type[T]) -> T:
    """Read a sealed manifest as a `schema`, whose method `files` gives the files that it lists."""
    return _convert(read_sealed(path, kind, newest_version), path, kind, schema)


def _convert(fields: dict[str, Any], path: Path, kind: str, schema: type[T]) -> T:
    try:
        manifest: Any = msgspec.convert(fields, schema, dec_hook=_from_json)
        for file in manifest.files():
            if (name := PurePosixPath(file.path)).is_absolute() or ".." in name.parts:
                raise ValueError(f"{name} lies outside the {kind}")
    except ValueError as error:
        raise DamagedManifest(f"{path} does not follow the format: {error}") from error
    return manifest


def _to_json(value: Any) -> Any:
    match value:
        case torch.dtype():
            return DTYPE_CODES[value]
        case range():
            return [value.start, value.stop]
        case datetime():
            return value.isoformat()
        case Struct():
            pairs = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
            return {name: item for name, item in pairs if name != "bases"}
    return vars(value)


def _from_json(kind: type, value: Any) -> Any:
    if kind is range:
        return range(*value)
    if value not in DTYPES:
        raise ValueError(f"unknown dtype {value!r}")
    return DTYPES[value]
