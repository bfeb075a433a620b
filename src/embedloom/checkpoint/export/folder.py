"""Writing and opening an export's folder, and one interface to its weights and a checkpoint's."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, get_args

import msgspec
from torch import Tensor, nn

from embedloom import storage
from embedloom.checkpoint.bundles import read_bundle, write_bundle
from embedloom.checkpoint.export.layers import Layer
from embedloom.checkpoint.export.layout import (
    ExportLayout,
    RowType,
    TableShape,
    TableSource,
    dtype_for,
    encoded_batches,
    write_tables,
)
from embedloom.checkpoint.export.store import Store, Version, is_store
from embedloom.checkpoint.export.tables import ExportedBackend, ExportedTables
from embedloom.checkpoint.format import Bundle, parse_manifest
from embedloom.checkpoint.loading import load, open_checkpoint
from embedloom.checkpoint.shards import TableReader
from embedloom.errors import InputError
from embedloom.nn import load_dense_state_dict, tables_of
from embedloom.storage import File, PathLike

Texts = Mapping[str, str | Iterable[Any]]
"""The files that describe a model, by name: text, or a binary file's buffers."""

VERSION = 2
_MANIFEST = "export.json"
_TABLES = "tables.safetensors"
_DENSE = "dense.safetensors"


class Weights(Protocol):
    """Trained weights on disk. Whatever is read has been checked against its checksum."""

    root: Path
    id: str
    sources: Mapping[str, TableSource]

    def dense(self) -> dict[str, Any]:
        """Return the `state_dict` without tables."""

    def load_into(self, model: nn.Module) -> None:
        """Give a model these weights. For a parallelized model, every rank must call this."""


class Checkpoint:
    """The `Weights` of a checkpoint or a run. Its optimizers' files are never opened."""

    def __init__(self, path: PathLike) -> None:
        self.root, self._manifest = open_checkpoint(path)
        self.id = self._manifest.id
        self.sources: Mapping[str, TableSource] = {
            name: TableSource(
                table.num_keys,
                table.dim,
                functools.partial(self._batches, name),
                table.columns["weight"].dtype,
            )
            for name, table in self._manifest.tables.items()
        }

    def dense(self) -> dict[str, Any]:
        return read_bundle(self.root, self._manifest.dense)

    def load_into(self, model: nn.Module) -> None:
        load(self.root, model)

    def keys(self, name: str) -> Iterator[Tensor]:
        """Yield a table's keys in batches, without reading its rows or verifying checksums."""
        reader = TableReader(self.root, self._manifest.tables[name], ("key",))
        return (batch["key"] for batch in reader.batches())

    def _batches(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        reader = TableReader(self.root, self._manifest.tables[name], ("key", "weight"))
        storage.verify_checksums(self.root, reader.files())
        for batch in reader.batches():
            yield batch["key"], batch["weight"]


class _ExportManifest(msgspec.Struct):
    kind: str
    id: str
    dtype: RowType
    tables: dict[str, TableShape]
    listed_files: list[File] = msgspec.field(name="files")
    dense: Any

    def files(self) -> list[File]:
        return self.listed_files

    def layer(self, root: Path) -> Layer:
        return Layer(root / _TABLES, ExportLayout(self.id, self.dtype, self.tables))


class Export:
    """The `Weights` of an export, or of a version in a store.

    Opening one verifies every file except the tables' contents.

    Args:
        source: An export, or a store for its current version. Either may be an S3 URL.
        version: Another of the store's versions.

    Attributes:
        root: The local folder with the files that describe the model.
        texts: The names of those files.
        version: The number of a store's version, or None for an export.
        created: When it was published or exported, in seconds since 1970.

    Raises:
        InputError: A file is missing or damaged, or has another format or a newer version.
    """

    root: Path
    version: int | None

    def __init__(self, source: PathLike | Store, version: int | None = None) -> None:
        if not isinstance(source, Store) and is_store(source):
            source = Store(source)
        self._name = source.name if isinstance(source, Store) else str(source)
        if isinstance(source, Store):
            num_keys = self._open_version(source, source.version(version or source.current()))
        else:
            num_keys = self._open_folder(storage.fetched(source))
        self.sources: Mapping[str, TableSource] = {
            name: TableSource(
                num_keys[name], shape.dim, functools.partial(self.tables.batches, name)
            )
            for name, shape in self.tables.layout.shapes.items()
        }

    def _open_folder(self, root: Path) -> dict[str, int]:
        manifest = _read_manifest(root)
        storage.verify_checksums(root, manifest.files())
        self.root, self.kind, self.id, self.version = root, manifest.kind, manifest.id, None
        self.created = (root / _MANIFEST).stat().st_mtime
        self.texts = [file.path for file in manifest.files() if file.path != _DENSE]
        self.tables = ExportedTables([manifest.layer(root)])
        dense_file = next((file for file in manifest.files() if file.path == _DENSE), None)
        self._dense_root, self._dense = root, Bundle(manifest.dense, dense_file)
        return {name: shape.num_keys for name, shape in manifest.tables.items()}

    def _open_version(self, store: Store, version: Version) -> dict[str, int]:
        store.folder.fetch(version.files)
        store.folder.forget_others({file.path for file in version.files})
        storage.verify_checksums(store.folder.root, version.texts)
        self.root, self.kind = store.folder.root / version.texts_folder, version.kind
        self.id, self.version = version.id, version.number
        self.created = version.created.timestamp()
        self.texts = [Path(file.path).name for file in version.texts]
        self.tables = ExportedTables(store.open_layers(version.layers))
        self._dense_root, self._dense = store.folder.root, version.dense
        return version.num_keys

    def __str__(self) -> str:
        return self._name

    def dense(self) -> dict[str, Any]:
        return read_bundle(self._dense_root, self._dense)

    def load_into(self, model: nn.Module, spare: Sequence[str] = ()) -> None:
        """Copy the dense weights into a model, and have its tables read the export's rows.

        The export may have the `spare` tables beside the model's.

        Raises:
            InputError: The model has other tables or dense weights.
        """
        tables = tables_of(model)
        own = {name: table.dim for name, table in tables.items()}
        stored = {name: source.dim for name, source in self.sources.items() if name not in spare}
        for name in own | stored:
            if own.get(name) != stored.get(name):
                here, there = (
                    f"of dim {dims[name]}" if name in dims else "absent" for dims in (own, stored)
                )
                raise InputError(
                    f"table {name!r} is {here} in the model, but {there} in {self.tables.path}"
                )
        try:
            load_dense_state_dict(model, self.dense())
        except RuntimeError as error:
            cause = str(error).split("\n\t")[:2][-1].strip()
            raise InputError(f"{self.root / _DENSE} does not fit the model: {cause}") from None
        backend = ExportedBackend(self.tables)
        for table in tables.values():
            table.backend = backend


def is_export(path: PathLike) -> bool:
    """Whether `path` is an export or a store, even a damaged one, whose damage opening names."""
    if storage.is_url(path):
        return is_store(path) or storage.open_folder(path).read(_MANIFEST) is not None
    return any((Path(path) / name).exists() for name in (_MANIFEST, _TABLES)) or is_store(path)


def check_dtype(dtype: str) -> None:
    """Raise `InputError` unless rows can be stored in this way."""
    if dtype not in get_args(RowType):
        raise InputError(f"rows are exported as fp32, fp16 or int8, not as {dtype!r}")


def buffers(text: str | Iterable[Any]) -> Iterable[Any]:
    """Return one of `Texts` as the buffers to write."""
    return [text.encode()] if isinstance(text, str) else text


def write_export(
    out: PathLike,
    weights: Weights,
    *,
    kind: str,
    dtype: RowType,
    texts: Texts,
) -> int:
    """Write an export, whole or not at all, and return its size in bytes.

    Args:
        out: A new or empty folder, here or in S3.
        weights: The tables and dense weights.
        kind: What sort of model it is.
        dtype: How rows are stored.
        texts: The model's other files. Each is read in full whenever the export is opened.

    Raises:
        InputError: `out` is taken or cannot be written, or a row is not finite as `dtype`.
    """
    check_dtype(dtype)
    dtypes = {name: dtype_for(name, dtype) for name in weights.sources}
    shapes = {
        n: TableShape.fitting(s.num_keys, s.dim, dtypes[n]) for n, s in weights.sources.items()
    }
    rows = {n: encoded_batches(n, source, dtypes[n]) for n, source in weights.sources.items()}
    with (
        storage.explained(f"export to {out}"),
        storage.mirrored(out) as folder,
        storage.atomic_folder(folder) as staged,
    ):
        files = [storage.write_file(staged, name, buffers(text)) for name, text in texts.items()]
        dense = write_bundle(staged, _DENSE, weights.dense())
        write_tables(staged / _TABLES, ExportLayout(weights.id, dtype, shapes), rows)
        fields = {
            "kind": kind,
            "id": weights.id,
            "dtype": dtype,
            "tables": shapes,
            "files": [*files, dense.file] if dense.file else files,
            "dense": dense.value,
        }
        manifest = storage.seal_fields("export", VERSION, fields, default=dataclasses.asdict)
        storage.write_file(staged, _MANIFEST, [manifest])
        return sum(file.stat().st_size for file in staged.iterdir())


def find_export_damage(path: PathLike) -> list[str]:
    """Read all of an export or a store, and return a line for each missing or damaged file.

    Raises:
        InputError: It has another format or a newer version.
    """
    try:
        if is_store(path):
            store = Store(path)
            return store.find_damage(store.index().versions)
        manifest = _read_manifest(root := storage.fetched(path))
    except storage.DamagedManifest as error:
        return [str(error)]
    problems = storage.find_damage(root, manifest.files())
    try:
        manifest.layer(root).verify()
    except InputError as error:
        problems.append(str(error))
    return problems


def _read_manifest(root: Path) -> _ExportManifest:
    if not (root / _MANIFEST).exists():
        raise storage.DamagedManifest(f"{root / _MANIFEST} is missing")
    return parse_manifest(root / _MANIFEST, "export", VERSION, _ExportManifest)
