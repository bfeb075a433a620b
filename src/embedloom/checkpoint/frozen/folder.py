"""An export's folder: a manifest, tables, dense weights, and texts that describe the model."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from torch import nn

from embedloom.checkpoint.bundles import read_bundle, write_bundle
from embedloom.checkpoint.frozen.attaching import attach
from embedloom.checkpoint.frozen.layout import Layout, RowType, Shape
from embedloom.checkpoint.frozen.sources import TableSource, Weights
from embedloom.checkpoint.frozen.tables import FrozenTables
from embedloom.checkpoint.frozen.writing import write_tables
from embedloom.checkpoint.manifest import Bundle
from embedloom.errors import InputError
from embedloom.nn import load_dense_state_dict
from embedloom.storage import (
    DamagedManifest,
    File,
    PathLike,
    atomic_folder,
    explained,
    read_sealed,
    seal,
    verify_checksums,
    write_file,
)

FORMAT = "embedloom-export"
VERSION = 1
_MANIFEST = "export.json"
_TABLES = "tables.safetensors"
_DENSE = "dense.safetensors"


def is_export(path: PathLike) -> bool:
    """A damaged one too, so that opening it can say what is missing."""
    return any((Path(path) / name).exists() for name in (_MANIFEST, _TABLES))


def write_export(
    out: PathLike,
    weights: Weights,
    *,
    kind: str,
    dtype: RowType,
    texts: Mapping[str, str | Iterable[Any]],
) -> None:
    """`kind` says what sort of model it is, and `texts` are the files that describe it, by name.

    A binary file is given as its buffers. Each of these files is read in full on opening.
    """
    if "://" in str(out):
        raise InputError("an export is written to a local folder, not to a URL")
    if dtype not in get_args(RowType):
        raise InputError(f"rows are exported as fp32, fp16 or int8, not as {dtype!r}")
    shapes = {n: Shape.fitting(s.num_keys, s.dim, dtype) for n, s in weights.sources.items()}
    layout = Layout(weights.id, dtype, shapes)
    with explained(f"export to {out}"), atomic_folder(Path(out)) as draft:
        files = [
            write_file(draft, name, [text.encode()] if isinstance(text, str) else text)
            for name, text in texts.items()
        ]
        dense = write_bundle(draft, _DENSE, weights.dense())
        write_tables(draft / _TABLES, layout, weights.sources)
        fields = {
            "format": FORMAT,
            "version": VERSION,
            "kind": kind,
            "id": layout.id,
            "dtype": dtype,
            "tables": shapes,
            "files": [*files, dense.file] if dense.file else files,
            "dense": dense.value,
        }
        body = json.dumps(fields, indent=1, default=dataclasses.asdict).encode()[2:] + b"\n"
        write_file(draft, _MANIFEST, [seal(body)])


class Export:
    """The `Weights` of an export. Opening one checks every file, but for the tables' contents."""

    def __init__(self, path: PathLike) -> None:
        self.root = Path(path)
        fields = _read_manifest(self.root / _MANIFEST)
        try:
            self.kind, self.id = fields["kind"], fields["id"]
            shapes = {name: Shape(**shape) for name, shape in fields["tables"].items()}
            layout = Layout(self.id, fields["dtype"], shapes)
            self._files = {file["path"]: File(**file) for file in fields["files"]}
            self._dense = Bundle(fields["dense"], self._files.get(_DENSE))
            if any(Path(name).name != name for name in self._files):
                raise ValueError("a file lies outside the export")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.root / _MANIFEST} does not follow the format: {error!r}"
            ) from None
        verify_checksums(self.root, self._files.values())
        self.tables = FrozenTables(self.root / _TABLES, layout)
        self.sources: Mapping[str, TableSource] = {
            name: TableSource(
                shape.num_keys, shape.dim, functools.partial(self.tables.batches, name)
            )
            for name, shape in shapes.items()
        }

    def dense(self) -> dict[str, Any]:
        return read_bundle(self.root, self._dense)

    def load_into(self, model: nn.Module) -> None:
        """Copy the dense weights, and leave the rows where they are."""
        attach(model, self.tables)
        try:
            load_dense_state_dict(model, self.dense())
        except RuntimeError as error:
            cause = str(error).split("\n\t")[:2][-1].strip()
            raise InputError(f"{self.root / _DENSE} does not fit the model: {cause}") from None


def find_export_damage(root: Path) -> list[str]:
    """Read all of an export. One of another format or version is refused."""
    try:
        _read_manifest(root / _MANIFEST)
    except DamagedManifest as error:
        return [str(error)]
    try:
        Export(root).tables.verify()
    except InputError as error:
        return [str(error)]
    return []


def _read_manifest(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise DamagedManifest(f"{path} is missing")
    return read_sealed(path, "export", VERSION)
