"""What exports to every system share: which columns go, and replacing an earlier export."""

import contextlib
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedloom.checkpoint.foreign.options import chosen
from embedloom.checkpoint.manifest import SLOT
from embedloom.checkpoint.parts import TableReader
from embedloom.checkpoint.reading import listed, open_checkpoint
from embedloom.errors import InputError
from embedloom.storage import PathLike, explained, sync, verify_checksums


@dataclass(frozen=True)
class Outgoing:
    name: str
    file_name: str
    dim: int
    slots: list[str]
    reader: TableReader

    def batches(self) -> Iterator[dict[str, np.ndarray]]:
        """Keys, and float32 rows under `weight` and each slot's name."""
        for batch in self.reader.batches():
            keys = batch.pop("key").numpy()
            rows = {name.removeprefix(SLOT): rows.float().numpy() for name, rows in batch.items()}
            yield {"key": keys} | rows


def open_tables(
    path: PathLike, names: Collection[str], known_slots: Collection[str], notes: list[str]
) -> list[Outgoing]:
    """Verified tables, each with those of its slots that the other system has a place for."""
    root, manifest = open_checkpoint(path)
    if not manifest.tables:
        raise InputError(f"{root} holds no table")
    tables = []
    left_out: dict[str, None] = {}
    for name, table in chosen(manifest.tables, names, root).items():
        if name in ("", ".", "..") or "\0" in name:
            raise InputError(f"no file can be named after table {name!r}")
        slots = [s for s in table.slots if s in known_slots and table.columns[SLOT + s].shape]
        columns = ["key", "weight", *(SLOT + slot for slot in slots)]
        left_out |= {column: None for column in table.columns if column not in columns}
        reader = TableReader(root, table, columns)
        tables.append(Outgoing(name, name.replace("/", "__"), table.dim, slots, reader))
    require_distinct(table.file_name for table in tables)
    verify_checksums(root, [file for table in tables for file in table.reader.files()])
    if left_out:
        notes.append(f"the layout has no place for the columns {listed(left_out)}")
    if manifest.dense.file:
        notes.append(
            f"dense weights are not exported; they are in {root / manifest.dense.file.path}"
        )
    return tables


def require_distinct(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(f"two tables would be written as {name!r}: choose one with --table")
        seen.add(name)


@contextlib.contextmanager
def staged(out: Path, stale: Iterable[Path]) -> Iterator[Path]:
    """A folder to write in. Only once all is written does it take the place of `stale` in `out`."""
    with explained(f"export to {out}"):
        out.mkdir(parents=True, exist_ok=True)
        stale = list(stale)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as name:
            stage = Path(name)
            yield stage
            for path in stage.rglob("*"):
                sync(path)
            for path in stale:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            for path in list(stage.iterdir()):
                path.replace(out / path.name)
        sync(out)


def append(path: Path, values: np.ndarray) -> None:
    """Opening the file each time keeps any number of parts under the limit on open files."""
    with path.open("ab") as stream:
        stream.write(np.ascontiguousarray(values).reshape(-1).data)
