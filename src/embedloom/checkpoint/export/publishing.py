"""Adding a version to a store: a base, or a delta that is merged with earlier ones when due."""

import functools
import itertools
import logging
import secrets
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import xxhash
from msgspec.structs import replace

from embedloom import storage
from embedloom.checkpoint.bundles import write_bundle
from embedloom.checkpoint.export import changes as changing
from embedloom.checkpoint.export.changes import Change, Spool
from embedloom.checkpoint.export.folder import Checkpoint, Texts, Weights, buffers, check_dtype
from embedloom.checkpoint.export.layers import Layer, merged_batches
from embedloom.checkpoint.export.layout import (
    EncodedRows,
    ExportLayout,
    RowType,
    TableShape,
    TableSource,
    dtype_for,
    encoded_batches,
    write_tables,
)
from embedloom.checkpoint.export.store import Index, Store, StoredLayer, Version
from embedloom.checkpoint.format import Bundle
from embedloom.errors import Diverged, InputError
from embedloom.storage import File

log = logging.getLogger(__name__)

# Each delta costs a lookup one more probe.
_MOST_DELTAS = 8
_BYTES_VERIFIED = 16 << 20


class DamagedVersion(InputError):
    """The rows that a delta would rest on are damaged."""


class Contents:
    """What describes a model in a store, and is the same from one delta to the next.

    Args:
        kind: What sort of model it is.
        texts: As for `write_export`. A version shares them with the last if all are the same.
    """

    def __init__(self, kind: str, texts: Texts) -> None:
        self.kind, self.texts = kind, {name: list(buffers(text)) for name, text in texts.items()}

    @functools.cached_property
    def checksums(self) -> dict[str, str]:
        digests = {name: xxhash.xxh3_64() for name in self.texts}
        for name, chunks in self.texts.items():
            for chunk in chunks:
                digests[name].update(chunk)
        return {name: digest.hexdigest() for name, digest in digests.items()}


def publish_weights(
    store: Store,
    weights: Weights,
    contents: Contents,
    *,
    dtype: RowType | None = None,
    keep: int | None = None,
    full: bool = False,
) -> dict[str, Any]:
    """Add a version with these weights, as a delta on the current one where that can be.

    Args:
        store: A store, or a new or empty folder.
        weights: The tables and dense weights.
        contents: The model's other files.
        dtype: How rows are stored. By default as in the current version, or else as fp32.
        keep: How many versions the store keeps from now on.
        full: Write every row and file, whatever the store has.

    Returns:
        As `NewVersion.commit`.

    Raises:
        InputError: The weights are damaged or not finite, or the store cannot be written. It then
            serves what it served before.
    """
    if dtype is not None:
        check_dtype(dtype)
    if keep is not None and keep < 1:
        raise InputError(f"a store keeps at least one version, not {keep}")
    with store.changing() as index, store.folder.staging() as staged:
        new = NewVersion(store, replace(index, keep=keep or index.keep), staged, dtype, full)
        dims = {name: source.dim for name, source in weights.sources.items()}
        if new.can_build_on(contents.kind, dims):
            num_keys = {name: source.num_keys for name, source in weights.sources.items()}
            try:
                new.write_delta(new.changes_in(weights), num_keys)
            except DamagedVersion as error:
                new.start_over(error)
        if not new.can_build_on(contents.kind, dims):
            new.write_base(weights.sources)
        return new.commit(weights.id, weights.dense(), contents)


class NewVersion:
    """A version in the making. Its files are staged until `commit`. The caller holds the lock.

    Attributes:
        previous: The current version, unless there is none to build on.
    """

    def __init__(
        self, store: Store, index: Index, staged: Path, dtype: RowType | None, full: bool = False
    ) -> None:
        self._store, self._index, self._staged = store, index, staged
        self._folder = f"data/{secrets.token_hex(8)}"
        self.previous: Version | None = None
        if index.current is not None:
            try:
                self.previous = store.version(index.current)
            except storage.DamagedManifest as error:
                self.start_over(error)
        self.dtype: RowType = dtype or (self.previous.dtype if self.previous else "fp32")
        if full:
            self.previous = None
        elif self.previous and (problems := self._find_damage(self.previous)):
            self.start_over(problems[0])

    def start_over(self, cause: object) -> None:
        """Build nothing on the current version, which is damaged."""
        log.warning(
            "Version %s is damaged, so every row is written: %s", self._index.current, cause
        )
        self.previous = None

    def can_build_on(self, kind: str, dims: Mapping[str, int]) -> bool:
        """Whether a delta can lead from the current version to a model with these tables."""
        if (old := self.previous) is None:
            return False
        old_dims = {name: shape.dim for name, shape in old.base.tables.items()}
        return (old.kind, old.dtype, old_dims) == (kind, self.dtype, dims)

    def changes_in(self, weights: Weights) -> Iterable[Change]:
        """Return how the weights differ from the current version. May raise `DamagedVersion`."""
        assert self.previous is not None
        if isinstance(weights, Checkpoint):
            saved = changing.saved_since(weights.root, self.previous.id, self.dtype)
            if saved is not None:
                return saved
        layers = self._open(self.previous.layers)
        tables = (changing.compared(name, own, layers) for name, own in weights.sources.items())
        return itertools.chain.from_iterable(tables)

    def write_base(self, sources: Mapping[str, TableSource]) -> None:
        """Write every row."""
        self._num_keys = {name: source.num_keys for name, source in sources.items()}
        rows = {n: encoded_batches(n, own, dtype_for(n, self.dtype)) for n, own in sources.items()}
        dims = {name: source.dim for name, source in sources.items()}
        self._base = self._write_layer("base", self._num_keys, dims, rows)
        self._deltas: list[list[StoredLayer]] = []
        self._changed, self._removed = self._base.num_keys, 0

    def write_delta(self, changes: Iterable[Change], num_keys: dict[str, int]) -> None:
        """Write changes to the current version, after which its tables have so many keys.

        Raises:
            DamagedVersion: Layers were due to be merged, and one of them is damaged.
        """
        assert self.previous is not None
        self._num_keys, self._base = num_keys, self.previous.base
        with changing.spooled(changes, self._staged) as (removed, written):
            self._removed, self._changed = (sum(s.num_keys().values()) for s in (removed, written))
            delta = self._write_spools("delta", removed, written)
        self._deltas = [*self.previous.deltas, delta] if delta else self.previous.deltas
        self._compact()

    def commit(self, id: str, dense: dict[str, Any], contents: Contents) -> dict[str, Any]:
        """Write the rest, and make the version current.

        Returns:
            Its number as `version`; whether it is a `delta`; how many rows have `changed`, were
            `removed` and are there in all (`keys`); and the `bytes` that it added to the store.

        Raises:
            Diverged: A dense weight is not finite.
        """
        for name, value in dense.items():
            # A buffer may hold infinities on purpose, as a mask does.
            if torch.is_tensor(value) and value.isnan().any():
                raise Diverged(f"the weights of {name} are not numbers: training has diverged")
        bundle = write_bundle(self._staged, "dense.safetensors", dense)
        version = Version(
            number=max(self._index.versions, default=0) + 1,
            created=datetime.now(UTC),
            kind=contents.kind,
            id=id,
            dtype=self.dtype,
            num_keys=self._num_keys,
            base=self._base,
            deltas=self._deltas,
            dense=Bundle(bundle.value, bundle.file and self._in_store(bundle.file)),
            texts=self._write_texts(contents),
        )
        added = {Path(file.path).name: file.size for file in version.files if self._is_new(file)}
        for path in list(self._staged.iterdir()):
            if path.name not in added:  # a delta that was merged
                storage.remove(path)
        self._store.folder.add(self._staged, self._folder)
        self._store.add(self._index, version)
        self._store.folder.forget_others({file.path for file in version.files})
        return {
            "version": version.number,
            "delta": not self._is_new(self._base.file),
            "changed": self._changed,
            "removed": self._removed,
            "keys": sum(self._num_keys.values()),
            "bytes": sum(added.values()),
        }

    def _compact(self) -> None:
        """Merge layers, so that lookups stay quick and each row is rewritten only a few times."""
        sizes = [sum(layer.num_keys for layer in delta) for delta in self._deltas]
        widths = ExportLayout("", self.dtype, self._base.tables).row_bytes
        if sum(sizes) > max(self._base.num_keys, sum(self._num_keys.values())):
            layers = self._open([self._base, *itertools.chain(*self._deltas)])
            rows = {
                name: (written for written, _ in merged_batches(layers, name, width))
                for name, width in widths.items()
            }
            self._base = self._write_layer("base", self._num_keys, self._dims(), rows)
            self._deltas = []
        elif len(sizes) > _MOST_DELTAS:
            first = len(sizes) - 2
            while first and sizes[first - 1] <= sum(sizes[first:]):
                first -= 1
            layers = self._open([*itertools.chain(*self._deltas[first:])])
            with changing.spooled(changing.merged(layers, widths), self._staged) as spools:
                self._deltas = [*self._deltas[:first], self._write_spools("merged", *spools)]

    def _dims(self) -> dict[str, int]:
        return {name: shape.dim for name, shape in self._base.tables.items()}

    def _write_spools(self, stem: str, removed: Spool, written: Spool) -> list[StoredLayer]:
        no_rows: dict[str, int] = {}
        parts = (f"{stem}-removed", removed, no_rows), (stem, written, self._dims())
        return [
            self._write_layer(name, sizes, dims, {table: spool.batches(table) for table in sizes})
            for name, spool, dims in parts
            if (sizes := spool.num_keys())
        ]

    def _write_layer(
        self,
        stem: str,
        num_keys: Mapping[str, int],
        dims: Mapping[str, int],
        rows: Mapping[str, Iterable[EncodedRows]],
    ) -> StoredLayer:
        """A table that `dims` lacks lists removed keys."""
        shapes = {
            name: TableShape.fitting(size, dims[name], dtype_for(name, self.dtype))
            if name in dims
            else TableShape.fitting(size, 0, "fp32")
            for name, size in num_keys.items()
        }
        layout = ExportLayout(secrets.token_hex(8), self.dtype, shapes)
        write_tables(path := self._staged / f"{stem}.safetensors", layout, rows)
        file = File(path.name, layout.header.file_size, storage.checksum(path))
        return StoredLayer(self._in_store(file), layout.id, shapes)

    def _write_texts(self, contents: Contents) -> list[File]:
        old = self.previous.texts if self.previous else []
        if {PurePosixPath(file.path).name: file.xxh3 for file in old} == contents.checksums:
            return old
        written = (storage.write_file(self._staged, *text) for text in contents.texts.items())
        return list(map(self._in_store, written))

    def _open(self, listed: list[StoredLayer]) -> list[Layer]:
        """Open and verify layers, of which the newest may still be staged."""
        stored = [own for own in listed if not self._is_new(own.file)]
        self._store.folder.fetch(own.file for own in stored)
        try:
            layers = self._store.open_layers(stored)
            for own in listed[len(layers) :]:
                layout = ExportLayout(own.id, self.dtype, own.tables)
                layers.append(Layer(self._staged / Path(own.file.path).name, layout, own.file.xxh3))
            for layer in layers:
                layer.verify()
        except InputError as error:
            raise DamagedVersion(str(error)) from None
        return layers

    def _find_damage(self, version: Version) -> list[str]:
        """Check all sizes, and the smallest files' contents, so a large table costs no time."""
        folder, files = self._store.folder, sorted(version.files, key=lambda file: file.size)
        sizes = folder.sizes()
        if lost := [file.path for file in files if sizes.get(file.path) != file.size]:
            return [f"{folder.name}/{lost[0]} is missing or has another size"]
        totals = itertools.accumulate(file.size for file in files)
        small = files[: sum(total <= _BYTES_VERIFIED for total in totals)]
        folder.fetch(small)
        return storage.find_damage(folder.root, small)

    def _in_store(self, file: File) -> File:
        return File(f"{self._folder}/{file.path}", file.size, file.xxh3)

    def _is_new(self, file: File) -> bool:
        return file.path.startswith(self._folder)
