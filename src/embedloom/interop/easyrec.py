"""EasyRec's embedding-parallel files: `embed-<variable>:0-part-<number>.<bin|key|val>`."""

import dataclasses
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from embedloom.checkpoint.format import SLOT, table_named
from embedloom.errors import InputError, listed
from embedloom.interop import conversion
from embedloom.interop.conversion import (
    ForeignCheckpoint,
    ForeignTable,
    OutgoingTable,
    RowSource,
    ShardFiles,
    append,
)
from embedloom.storage import recover_folder

_PART_FILE = re.compile(r"embed-(.+?)(:0)?-part-(0|[1-9][0-9]*)\.(bin|key|val)")
_FOLDER = re.compile(r".*-([0-9]+)-embedding")

# TensorFlow names a slot's variable after its table and the optimizer.
_SUFFIXES = {
    "exp_avg": "__Adam",
    "exp_avg_sq": "__Adam_1",
    "sum": "__Adagrad",
    "accumulator": "__Ftrl",
    "linear": "__Ftrl_1",
}
_ADAMW_SUFFIXES = {"exp_avg": "__AdamW", "exp_avg_sq": "__AdamW_1"}
# A key-value variable, be it a table or a slot, is named after its handle op.
_HANDLE = "__DummyVarHandle"


class _PerTable:
    """An option given for all tables or for one, as `16` or `TABLE=16`."""

    def __init__(self, flag: str, texts: Iterable[str], tables: Collection[str]) -> None:
        self._values: dict[str | None, int] = {}
        for text in texts:
            name, equals, number = text.rpartition("=")
            if not number.isdecimal() or int(number) < 1:
                raise InputError(f"{flag} takes a positive number or TABLE=NUMBER, not {text!r}")
            if equals and name not in tables:
                raise InputError(f"{flag} {text}: no such table; the tables are: {listed(tables)}")
            self._values[name if equals else None] = int(number)

    def named(self, table: str) -> int | None:
        return self._values.get(table)

    def get(self, table: str) -> int | None:
        return self._values.get(table, self._values.get(None))


@dataclass
class _Variable:
    title: str = ""
    files: dict[str, dict[int, Path]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def fixed(self) -> bool:
        return "bin" in self.files

    def parts(self, extension: str) -> list[Path]:
        if self.fixed and len(self.files) > 1:
            raise InputError(f"{self.title} has both fixed-size (.bin) and key-value parts")
        numbers = {number for files in self.files.values() for number in files}
        files = self.files.get(extension, {})
        gap = conversion.first_gap(set(files))
        if gap is not None or len(files) < len(numbers):
            missing = len(files) if gap is None else gap
            raise InputError(f"{self.title}: part-{missing}.{extension} is missing")
        return [files[number] for number in range(len(files))]


def read_easyrec(
    path: Path,
    *,
    tables: Collection[str] = (),
    step: int | None = None,
    dims: Sequence[str] = (),
    rows: Sequence[str] = (),
    slots: Sequence[str] = (),
) -> ForeignCheckpoint:
    """Find and check the tables of one step. No rows are read yet.

    Args:
        path: A `model.ckpt-<step>-embedding` folder, its prefix, or the model's folder.
        tables: The tables to read, or none for all.
        step: The step to read. By default, the newest.
        dims: `N` or `TABLE=N`: the dims of fixed-size tables.
        rows: `N` or `TABLE=N`: the true sizes of fixed-size tables.
        slots: `VARIABLE=TABLE:SLOT`, for slots whose names are not the usual ones.

    Raises:
        InputError: A file is missing or has the wrong size, or an option does not fit.
    """
    notes = ["dense weights are in TensorFlow's own checkpoint, which is not read"]
    folder = _find_folder(path, step, notes)
    variables = _variables(folder)
    slots_of = _assign_slots(variables, slots, folder)
    dim_of, rows_of = _PerTable("--dim", dims, slots_of), _PerTable("--rows", rows, slots_of)
    found = {}
    for name, its_slots in conversion.select_tables(slots_of, tables, folder).items():
        variable = variables[name]
        dim, length = dim_of.get(name), rows_of.get(name)
        if variable.fixed:
            weights = _fixed(variable, "weight", dim, length)
            if length is None and len(weights.shards) > 1:
                notes.append(
                    f"{name}: its last {len(weights.shards) - 1} row(s) may be padding; "
                    "give --rows to leave padding out"
                )
        else:
            weights = _key_value(variable, "weight", dim_of.named(name), if_empty=dim)
        joined = [
            _slot(variables[other], SLOT + slot, variable, weights, length)
            for slot, other in its_slots.items()
        ]
        found[name] = ForeignTable([weights], joined)
    origin: dict[str, Any] = {"system": "easyrec", "step": _step_of(folder)}
    if adamw := [n for n in found if slots_of[n].get("exp_avg", "").startswith(f"{n}__AdamW")]:
        origin["adamw"] = adamw
    return ForeignCheckpoint(origin, found, notes)


def _step_of(folder: Path) -> int | None:
    match = _FOLDER.fullmatch(folder.absolute().name)
    return int(match[1]) if match else None


def _find_folder(path: Path, step: int | None, notes: list[str]) -> Path:
    recover_folder(path)
    if not path.exists():  # TensorFlow's users name a checkpoint by its prefix.
        if not Path(f"{path}-embedding").is_dir():
            raise InputError(f"{path} does not exist")
        path = Path(f"{path}-embedding")
    if not path.is_dir():
        raise InputError(f"{path} is a file: give the folder model.ckpt-<step>-embedding")
    if any(_PART_FILE.fullmatch(file.name) for file in path.iterdir()):
        if step not in (None, _step_of(path)):
            raise InputError(f"{path} is not the checkpoint of step {step}")
        return path
    saves = {s: sub for sub in path.iterdir() if sub.is_dir() and (s := _step_of(sub)) is not None}
    if not saves:
        raise InputError(f"{path} holds no EasyRec files (embed-<variable>-part-<number>.*)")
    if step is not None and step not in saves:
        raise InputError(f"{path} has no checkpoint of step {step}, only of {sorted(saves)}")
    folder = saves[max(saves) if step is None else step]
    notes.append(f"read {folder}")
    return _find_folder(folder, step, notes)


def _variables(folder: Path) -> dict[str, _Variable]:
    variables: dict[str, _Variable] = defaultdict(_Variable)
    for path in sorted(folder.iterdir()):
        if match := _PART_FILE.fullmatch(path.name):
            name, output, number, extension = match.groups("")
            variables[name].title = str(folder / f"embed-{name}{output}")
            if variables[name].files[extension].setdefault(int(number), path) != path:
                raise InputError(f"{path} is there both with and without ':0' in its name")
    return dict(variables)


def _slot_names(table: str) -> dict[str, str]:
    """Every name that a slot of this table can have, with the slot's role."""
    return {
        table + suffix + handle: slot
        for slot, suffix in (*_SUFFIXES.items(), *_ADAMW_SUFFIXES.items())
        for handle in ("", _HANDLE)
    }


def _assign_slots(
    variables: dict[str, _Variable], texts: Sequence[str], folder: Path
) -> dict[str, dict[str, str]]:
    """For each table, the variable that holds each of its slots."""
    roles = {
        name: (table, slot)
        for table in variables
        for name, slot in _slot_names(table).items()
        if name in variables
    }
    for text in texts:
        match = re.fullmatch(r"(.+?)(?::0)?=(.+?)(?::0)?:(\w+)", text)
        if not match or match[3] not in _SUFFIXES:
            raise InputError(
                f"--slot takes VARIABLE=TABLE:SLOT, where SLOT is one of "
                f"{', '.join(_SUFFIXES)}; not {text!r}"
            )
        for name in match[1], match[2]:
            table_named(name, variables, folder)
        roles[match[1]] = match[2], match[3]
    slots: dict[str, dict[str, str]] = {name: {} for name in variables if name not in roles}
    for variable, (table, slot) in roles.items():
        if table in roles:
            raise InputError(f"{variable!r} cannot be a slot of {table!r}, which is itself a slot")
        if (other := slots[table].setdefault(slot, variable)) != variable:
            raise InputError(f"both {other!r} and {variable!r} are slot {slot} of {table!r}")
    return slots


def _slot(
    variable: _Variable, column: str, table: _Variable, weights: RowSource, length: int | None
) -> RowSource:
    (dim,) = weights.shapes["weight"]
    if not variable.fixed:
        return _key_value(variable, column, dim, if_empty=dim)
    # Only here can a missing last part be noticed.
    if table.fixed and len(variable.parts("bin")) != len(weights.shards):
        raise InputError(
            f"{variable.title} has {len(variable.parts('bin'))} part(s) and its table "
            f"{len(weights.shards)}: a part is missing"
        )
    source = _fixed(variable, column, dim, length)
    if table.fixed and source.nbytes != weights.nbytes:
        raise InputError(f"{variable.title} is not the size of its table, {table.title}")
    return source


def _fixed(variable: _Variable, column: str, dim: int | None, length: int | None) -> RowSource:
    paths = variable.parts("bin")
    if dim is None:
        raise InputError(
            f"{variable.title} is a fixed-size table, whose files do not store its dim: "
            "give --dim N, or --dim TABLE=N"
        )
    sizes = {path: path.stat().st_size for path in paths}
    size = max(sizes.values())
    for path in paths:
        if sizes[path] != size:
            raise InputError(f"{path} is cut off: it has {sizes[path]} bytes, another part {size}")
    each, rest = divmod(size, 4 * dim)
    if rest:
        raise InputError(f"{paths[0]} has {size} bytes, which is not whole rows of dim {dim}")
    if length is None:
        length = each * len(paths)
    elif math.ceil(length / len(paths)) != each:
        raise InputError(
            f"{variable.title} has {len(paths)} part(s) of {each} rows at dim {dim}, which is "
            f"not a table of {length} rows: --rows or --dim is wrong, or the last part is missing"
        )
    numbers = [range(part, length, len(paths)) for part in range(len(paths))]
    shards = [ShardFiles(n, len(n), {column: path}) for n, path in zip(numbers, paths, strict=True)]
    return RowSource(variable.title, {column: (dim,)}, shards)


def _key_value(
    variable: _Variable, column: str, dim: int | None, if_empty: int | None
) -> RowSource:
    shards = []
    for keys, values in zip(variable.parts("key"), variable.parts("val"), strict=True):
        length, rest = divmod(keys.stat().st_size, 8)
        if rest:
            raise InputError(f"{keys} is cut off: its size is not a whole number of int64 keys")
        shards.append(ShardFiles(keys, length, {column: values}))
    if dim is None:
        # A cut-off file can only make the dim look smaller.
        widths = (s.columns[column].stat().st_size // (4 * s.length) for s in shards if s.length)
        dim = max(widths, default=if_empty)
    if dim is None:
        raise InputError(f"{variable.title} has no keys, so its dim is unknown: give --dim")
    for shard in shards:
        size = shard.columns[column].stat().st_size
        if size != 4 * dim * shard.length or not dim:
            raise InputError(
                f"{shard.columns[column]} has {size} bytes, which is not a row of dim {dim} for "
                f"each of the {shard.length} keys in {shard.keys}"
            )
    _require_last_part(variable)
    return RowSource(variable.title, {column: (dim,)}, shards)


def _require_last_part(variable: _Variable) -> None:
    """EasyRec writes a key to part `key mod P`, so the keys tell P if there are enough of them."""
    samples = [np.fromfile(path, "<i8", 100).tolist() for path in variable.parts("key")]
    stride = math.gcd(*(key - part for part, keys in enumerate(samples) for key in keys))
    if sum(map(len, samples[1:])) >= 30 and stride > len(samples) and stride % len(samples):
        raise InputError(
            f"{variable.title}: part-{len(samples)} is missing, since its keys are spread as over "
            f"{stride} parts"
        )


def export_easyrec(
    path: Path,
    out: Path,
    *,
    tables: Collection[str] = (),
    renames: Sequence[str] = (),
    parts: int = 1,
    fixed_size: bool = False,
    rows: Sequence[str] = (),
) -> list[str]:
    """Write a checkpoint's tables and slots, in place of earlier files of the same tables.

    Args:
        path: A checkpoint, or a run.
        out: The folder to write. Other files in it are kept.
        tables: The tables to write, or none for all.
        renames: `TABLE=NAME`: the variable's name, where it is not the table's.
        parts: The number of parts of each variable.
        fixed_size: Write `.bin` files. The keys must be row numbers.
        rows: `N` or `TABLE=N`: the sizes of fixed-size tables.

    Returns:
        Notes for the user.

    Raises:
        InputError: The checkpoint is damaged, an option does not fit, or `out` is being written.
    """
    if parts < 1:
        raise InputError(f"--parts must be at least 1, not {parts}")
    if rows and not fixed_size:
        raise InputError("--rows is the size of a fixed-size table: give --fixed-size too")
    notes: list[str] = []
    outgoing = conversion.open_export(path, tables, renames, _SUFFIXES, notes)
    rows_of = _PerTable("--rows", rows, [table.name for table in outgoing])
    conversion.require_distinct(
        name for table in outgoing for name in _variable_names(table, fixed_size).values()
    )
    replaced = {name for t in outgoing for name in (t.file_name, *_slot_names(t.file_name))}
    unusual = [table.file_name for table in outgoing if not table.file_name.endswith(_HANDLE)]
    if unusual and not fixed_size:
        notes.append(
            f"EasyRec's key-value variables end in {_HANDLE}, so it will not look for "
            f"{listed(unusual)}: give each variable's name with --rename TABLE=NAME"
        )

    def is_stale(name: str) -> bool:
        match = _PART_FILE.fullmatch(name)
        return match is not None and match[1] in replaced

    with conversion.replacing(out, is_stale) as stage:
        for table in outgoing:
            if fixed_size:
                length = _fixed_length(table, rows_of.get(table.name), notes)
                _write_fixed(table, stage, parts, length)
            else:
                _write_key_value(table, stage, parts)
    return notes


def _variable_names(table: OutgoingTable, fixed_size: bool) -> dict[str, str]:
    """The variable that holds each column."""
    name = table.file_name
    suffixes = _SUFFIXES | _ADAMW_SUFFIXES if table.adamw else _SUFFIXES
    handle = _HANDLE if name.endswith(_HANDLE) and not fixed_size else ""
    return {"weight": name} | {slot: name + suffixes[slot] + handle for slot in table.slots}


def _create(table: OutgoingTable, stage: Path, parts: int, extension: str) -> dict[str, list[Path]]:
    """Each column's part files, empty: a part that gets no rows must still be there."""
    paths = {
        column: [stage / f"embed-{variable}:0-part-{part}.{extension}" for part in range(parts)]
        for column, variable in _variable_names(table, extension == "bin").items()
    }
    for files in paths.values():
        for file in files:
            file.touch()
    return paths


def _write_key_value(table: OutgoingTable, stage: Path, parts: int) -> None:
    key_files, value_files = (_create(table, stage, parts, kind) for kind in ("key", "val"))
    for batch in table.batches():
        owners = batch["key"] % parts  # Floor modulo, as in EasyRec.
        for part, rows in conversion.group_rows(owners):
            for column in key_files:
                append(key_files[column][part], batch["key"][rows])
                append(value_files[column][part], batch[column][rows])


def _fixed_length(table: OutgoingTable, given: int | None, notes: list[str]) -> int:
    num_keys = table.reader.table.num_keys
    length = num_keys if given is None else given
    for batch in dataclasses.replace(table.reader, columns=["key"]).batches():
        keys = batch["key"].numpy()
        if len(outside := keys[(keys < 0) | (keys >= length)]):
            raise InputError(
                f"table {table.name!r} has key {outside[0]}, which is not a row number from 0 to "
                f"{length - 1}: give its size with --rows, or export it without --fixed-size"
            )
    if length > num_keys:
        notes.append(f"{table.name}: {length - num_keys:,} rows have no key, and are zeros")
    return length


def _write_fixed(table: OutgoingTable, stage: Path, parts: int, length: int) -> None:
    files = _create(table, stage, parts, "bin")
    dim = table.dim
    dtype = np.dtype([("key", "<i8"), *((column, "<f4", (dim,)) for column in files)])
    block_rows = parts * max(1, conversion.GROUP_BYTES // (dtype.itemsize * parts))
    padded = parts * math.ceil(length / parts)
    with tempfile.TemporaryDirectory(dir=stage) as scratch:
        blocks = conversion.Spill(Path(scratch), dtype)
        for batch in table.batches():
            records = np.empty(len(batch["key"]), dtype)
            for column, values in batch.items():
                records[column] = values
            blocks.add(batch["key"] // block_rows, records)
        for start in range(0, padded, block_rows):
            records = blocks.pop(start // block_rows)
            for column, paths in files.items():
                block = np.zeros((min(block_rows, padded - start), dim), "<f4")
                block[records["key"] - start] = records[column]
                for part, path in enumerate(paths):
                    append(path, block[part::parts])
