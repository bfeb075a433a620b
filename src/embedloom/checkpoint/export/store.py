"""A store of numbered versions of a model: its format, reading it, and committing a change.

A version is a manifest that lists files which never change, and which it may share with other
versions. Rewriting `store.json` is the one step that changes what a store serves.
"""

import contextlib
import logging
import re
import secrets
import weakref
from collections.abc import Iterator
from datetime import datetime
from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from embedloom import storage
from embedloom.checkpoint.export.layers import Layer
from embedloom.checkpoint.export.layout import ExportLayout, RowType, TableShape
from embedloom.checkpoint.format import Bundle
from embedloom.errors import InputError
from embedloom.storage import DamagedManifest, File, PathLike

T = TypeVar("T")

log = logging.getLogger(__name__)

VERSION = 1
INDEX = "store.json"
DEFAULT_KEEP = 10

_DATA_FILE = re.compile(r"data/[0-9a-f]{16}/[^/]+")
_MANIFEST = re.compile(r"versions/(\d{8,})\.json")


class Index(Struct, frozen=True):
    """The contents of `store.json`."""

    versions: list[int] = msgspec.field(default_factory=list)
    """The numbers of the kept versions, in rising order."""
    history: list[int] = msgspec.field(default_factory=list)
    """The current version last, and before it those that `rollback` goes back to."""
    keep: Annotated[int, msgspec.Meta(ge=1)] = DEFAULT_KEEP
    id: str = ""
    """Random. A store that is removed and made again has another, and numbers its versions anew."""

    @property
    def current(self) -> int | None:
        return self.history[-1] if self.history else None


class StoredLayer(Struct, frozen=True):
    """A file of tables, as in an export. If their dim is 0, it lists the keys that were removed."""

    file: File
    id: str
    tables: dict[str, TableShape]

    @property
    def num_keys(self) -> int:
        return sum(shape.num_keys for shape in self.tables.values())


class Version(Struct, frozen=True):
    """The contents of a version's manifest. Paths are relative to the store."""

    number: int
    created: datetime
    kind: str
    id: str
    """The id of the checkpoint that it came from, or a random one."""
    dtype: RowType
    num_keys: dict[str, int]
    base: StoredLayer
    deltas: list[list[StoredLayer]]
    """Oldest first. Each has a layer of removed keys, then one of rows, unless they are empty."""
    dense: Bundle
    texts: list[File]
    """The files that describe the model, all in one folder."""

    def __post_init__(self) -> None:
        if outside := [file.path for file in self.files if not _DATA_FILE.fullmatch(file.path)]:
            raise ValueError(f"{outside[0]} is not a file of the store")
        for layer in self.layers:
            for name, shape in layer.tables.items():
                base = self.base.tables.get(name)
                if not base or (shape.dim and (shape.dim, shape.dtype) != (base.dim, base.dtype)):
                    raise ValueError(f"a delta of table {name!r} does not fit its base")
        if self.num_keys.keys() != self.base.tables.keys():
            raise ValueError("num_keys has other tables than the base")

    @property
    def layers(self) -> list[StoredLayer]:
        return [self.base, *(layer for delta in self.deltas for layer in delta)]

    @property
    def files(self) -> list[File]:
        layers = (layer.file for layer in self.layers)
        return [*self.texts, *filter(None, [self.dense.file]), *layers]

    @property
    def texts_folder(self) -> PurePosixPath:
        return PurePosixPath((self.texts or [self.base.file])[0].path).parent


def is_store(path: PathLike) -> bool:
    """Whether a path or URL is a store, even a damaged one."""
    folder = storage.open_folder(path)
    if folder.read(INDEX) is not None:
        return True
    return not storage.is_url(path) and all(
        (folder.root / n).is_dir() for n in ("versions", "data")
    )


class Store:
    """A folder or an S3 URL with versions. Opening reads nothing, and readers take no lock.

    Every method raises `InputError` if what it needs is damaged or cannot be reached.
    """

    def __init__(self, path: PathLike) -> None:
        self.folder = storage.open_folder(path)
        self.name = self.folder.name
        self._open = weakref.WeakValueDictionary[File, Layer]()

    def index(self) -> Index:
        """Read which versions there are now."""
        try:
            return self._read(INDEX, "store", Index)
        except DamagedManifest as error:
            raise DamagedManifest(f"{error}. To repair it, publish or roll back") from None

    def current(self) -> int:
        """Return the number of the version that the store serves."""
        if (number := self.index().current) is None:
            raise InputError(f"{self.name} has no version yet")
        return number

    def version(self, number: int) -> Version:
        """Read a version's manifest."""
        version = self._read(_manifest_name(number), "version", Version)
        if version.number != number:
            raise DamagedManifest(f"{self.name}/{_manifest_name(number)} is another version's")
        return version

    def open_layers(self, listed: list[StoredLayer]) -> list[Layer]:
        """Map fetched layers. Those that are open already are shared, and stay verified."""
        layers = []
        for own in listed:
            if (layer := self._open.get(own.file)) is None:
                layout = ExportLayout(own.id, "fp32", own.tables)
                layer = Layer(self.folder.root / own.file.path, layout, own.file.xxh3)
            layers.append(self._open.setdefault(own.file, layer))
        return layers

    def find_damage(self, numbers: list[int]) -> list[str]:
        """Read all of these versions, and return a line for each missing or damaged file."""
        problems, seen = [], set[File]()
        for number in numbers:
            try:
                files = [file for file in self.version(number).files if file not in seen]
                seen.update(files)
                self.folder.forget(file.path for file in files)  # A copy proves nothing.
                self.folder.fetch(files)
                problems += storage.find_damage(self.folder.root, files)
            except InputError as error:
                problems.append(str(error))
        return problems

    def forget_damaged(self, number: int) -> None:
        """Drop the copies and mappings of a version's damaged files, so that a repair is seen."""
        for file in self.version(number).files:
            is_verified = (layer := self._open.get(file)) is not None and layer.checked.all()
            if not is_verified and storage.find_damage(self.folder.root, [file]):
                self._open.pop(file, None)
                self.folder.forget([file.path])

    @contextlib.contextmanager
    def changing(self) -> Iterator[Index]:
        """Wait for other writers, and yield the index. A new or empty folder becomes a store."""
        with self.folder.locked():
            try:
                index = self._read(INDEX, "store", Index)
            except DamagedManifest as error:
                index = self._start_index(error)
            self.folder.tidy()
            yield index

    def add(self, index: Index, version: Version) -> None:
        """Make a version, whose files are all there, the current one. For use in `changing`."""
        self._write(_manifest_name(version.number), "version", version)
        numbers = [*index.versions, version.number][-index.keep :]
        history = [number for number in (*index.history, version.number) if number in numbers]
        self._write(INDEX, "store", index := replace(index, versions=numbers, history=history))
        try:
            self._prune(index)
        except InputError as error:
            log.warning("Old versions are left for the next publication to remove: %s", error)

    def roll_back(self, to: int | None = None) -> tuple[int | None, int]:
        """Make a kept version current: by default, the one that the current one replaced.

        Returns:
            The versions that were current before and after.
        """
        with self.changing() as index:
            if to is None and len(index.history) < 2:
                raise InputError(f"{self.name} has kept no earlier version to go back to")
            number = index.history[-2] if to is None else to
            if number not in index.versions:
                kept = ", ".join(map(str, index.versions)) or "none"
                raise InputError(f"{self.name} has no version {number}; its versions are: {kept}")
            if problems := self.find_damage([number]):
                raise InputError(
                    f"version {number} is damaged: {problems[0]}. Choose one with --to"
                )
            history = [*index.history, number]
            self._write(
                INDEX, "store", replace(index, history=history[: history.index(number) + 1])
            )
            return index.current, number

    def _start_index(self, fault: DamagedManifest) -> Index:
        names = self.folder.sizes()
        numbers = sorted(int(found[1]) for found in map(_MANIFEST.fullmatch, names) if found)
        if numbers:
            log.warning("%s. It is rebuilt from the versions' manifests", fault)
        elif names:
            raise InputError(
                f"{self.name} holds other files, and is not a store: choose a new name"
            )
        index = Index(numbers, numbers, max(len(numbers), DEFAULT_KEEP), secrets.token_hex(8))
        if not numbers:
            self._write(INDEX, "store", index)
        return index

    def _prune(self, index: Index) -> None:
        """Remove old versions, and what killed writers left."""
        needed = set(map(_manifest_name, index.versions))
        for number in index.versions:
            with contextlib.suppress(DamagedManifest):  # It cannot be served, so it needs nothing.
                needed.update(file.path for file in self.version(number).files)
        unused = self.folder.sizes().keys() - needed
        self.folder.remove(n for n in unused if _MANIFEST.fullmatch(n) or _DATA_FILE.fullmatch(n))

    def _read(self, name: str, kind: str, schema: type[T]) -> T:
        path = f"{self.name}/{name}"
        if (text := self.folder.read(name)) is None:
            raise DamagedManifest(f"{path} is missing")
        fields: Any = storage.parse_sealed(text, path, kind, VERSION)
        try:
            return msgspec.convert(fields, schema)
        except ValueError as error:
            raise DamagedManifest(f"{path} does not follow the format: {error}") from None

    def _write(self, name: str, kind: str, value: Struct) -> None:
        self.folder.write(name, storage.seal_fields(kind, VERSION, msgspec.to_builtins(value)))


def _manifest_name(number: int) -> str:
    return f"versions/{number:08d}.json"
