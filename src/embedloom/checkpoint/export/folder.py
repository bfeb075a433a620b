"""Writing and opening an export's folder, and one interface to its weights and a checkpoint's."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, get_args

import msgspec
from torch import Tensor, nn

from embedloom import storage
from embedloom.checkpoint.bundles import read_bundle, write_bundle
from embedloom.checkpoint.export.layout import (
    ExportLayout,
    RowType,
    TableShape,
    TableSource,
    write_tables,
)
from embedloom.checkpoint.export.tables import ExportedBackend, ExportedTables
from embedloom.checkpoint.format import Bundle, parse_manifest
from embedloom.checkpoint.loading import load, open_checkpoint
from embedloom.checkpoint.shards import TableReader
from embedloom.errors import InputError
from embedloom.nn import load_dense_state_dict, tables_of
from embedloom.storage import File, PathLike

VERSION = 1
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


class Export:
    """The `Weights` of an export. Opening one verifies every file except the tables' contents.

    Raises:
        InputError: A file is missing or damaged, or has another format or a newer version.
    """

    def __init__(self, path: PathLike) -> None:
        self.root = Path(path)
        manifest = _read_manifest(self.root)
        storage.verify_checksums(self.root, manifest.files())
        self.kind, self.id = manifest.kind, manifest.id
        layout = ExportLayout(self.id, manifest.dtype, manifest.tables)
        self.tables = ExportedTables(self.root / _TABLES, layout)
        self.sources: Mapping[str, TableSource] = {
            name: TableSource(
                shape.num_keys, shape.dim, functools.partial(self.tables.batches, name)
            )
            for name, shape in manifest.tables.items()
        }
        dense_file = next((file for file in manifest.files() if file.path == _DENSE), None)
        self._dense = Bundle(manifest.dense, dense_file)

    def dense(self) -> dict[str, Any]:
        return read_bundle(self.root, self._dense)

    def load_into(self, model: nn.Module) -> None:
        """Copy the dense weights into a model, and have its tables read the export's rows.

        Raises:
            InputError: The model has other tables or dense weights.
        """
        tables = tables_of(model)
        own = {name: table.dim for name, table in tables.items()}
        stored = {name: source.dim for name, source in self.sources.items()}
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
    """Whether `path` is an export, even a damaged one, so that opening it can name the damage."""
    return any((Path(path) / name).exists() for name in (_MANIFEST, _TABLES))


def write_export(
    out: PathLike,
    weights: Weights,
    *,
    kind: str,
    dtype: RowType,
    texts: Mapping[str, str | Iterable[Any]],
) -> None:
    """Write an export, whole or not at all.

    Args:
        out: A new or empty folder.
        weights: The tables and dense weights.
        kind: What sort of model it is.
        dtype: How rows are stored.
        texts: The files that describe the model, by name: text, or a binary file's buffers. Each
            is read in full whenever the export is opened.

    Raises:
        InputError: `out` is taken or cannot be written, or a row is not finite as `dtype`.
    """
    if "://" in str(out):
        raise InputError("an export is written to a local folder, not to a URL")
    if dtype not in get_args(RowType):
        raise InputError(f"rows are exported as fp32, fp16 or int8, not as {dtype!r}")
    shapes = {n: TableShape.fitting(s.num_keys, s.dim, dtype) for n, s in weights.sources.items()}
    with storage.explained(f"export to {out}"), storage.atomic_folder(Path(out)) as staged:
        files = [
            storage.write_file(staged, name, [text.encode()] if isinstance(text, str) else text)
            for name, text in texts.items()
        ]
        dense = write_bundle(staged, _DENSE, weights.dense())
        write_tables(staged / _TABLES, ExportLayout(weights.id, dtype, shapes), weights.sources)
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


def find_export_damage(root: Path) -> list[str]:
    """Read all of an export, and return a line for each file that is missing or damaged.

    Raises:
        InputError: It has another format or a newer version.
    """
    try:
        manifest = _read_manifest(root)
    except storage.DamagedManifest as error:
        return [str(error)]
    problems = storage.find_damage(root, manifest.files())
    layout = ExportLayout(manifest.id, manifest.dtype, manifest.tables)
    try:
        ExportedTables(root / _TABLES, layout).verify()
    except InputError as error:
        problems.append(str(error))
    return problems


def _read_manifest(root: Path) -> _ExportManifest:
    if not (root / _MANIFEST).exists():
        raise storage.DamagedManifest(f"{root / _MANIFEST} is missing")
    return parse_manifest(root / _MANIFEST, "export", VERSION, _ExportManifest)
