"""Reads EasyRec's embedding-parallel files: `embed-<variable>-part-<number>.<bin|key|val>`."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from embedloom.checkpoint.foreign.options import PerTable, chosen
from embedloom.checkpoint.foreign.sources import (
    ForeignCheckpoint,
    ForeignTable,
    Shard,
    Source,
    first_gap,
)
from embedloom.checkpoint.manifest import SLOT
from embedloom.checkpoint.reading import table_named
from embedloom.errors import InputError

PART_FILE = re.compile(r"embed-(.+?)(:0)?-part-(0|[1-9][0-9]*)\.(bin|key|val)")
_FOLDER = re.compile(r".*-([0-9]+)-embedding")

# TensorFlow names a slot's variable after its table and the optimizer.
SLOT_SUFFIXES = {
    "exp_avg": "__Adam",
    "exp_avg_sq": "__Adam_1",
    "sum": "__Adagrad",
    "accumulator": "__Ftrl",
    "linear": "__Ftrl_1",
}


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
        gap = first_gap(set(files))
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
    notes = ["dense weights are in TensorFlow's own checkpoint, which is not read"]
    folder = _find_folder(path, step, notes)
    variables = _variables(folder)
    slots_of = _assign_slots(variables, slots, folder)
    dim_of, rows_of = PerTable("--dim", dims, slots_of), PerTable("--rows", rows, slots_of)
    found = {}
    for name, its_slots in chosen(slots_of, tables, folder).items():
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
    return ForeignCheckpoint("easyrec", _step_of(folder), found, notes)


def _step_of(folder: Path) -> int | None:
    match = _FOLDER.fullmatch(folder.absolute().name)
    return int(match[1]) if match else None


def _find_folder(path: Path, step: int | None, notes: list[str]) -> Path:
    if not path.exists():  # TensorFlow's users name a checkpoint by its prefix.
        if not Path(f"{path}-embedding").is_dir():
            raise InputError(f"{path} does not exist")
        path = Path(f"{path}-embedding")
    if not path.is_dir():
        raise InputError(f"{path} is a file: give the folder model.ckpt-<step>-embedding")
    if any(PART_FILE.fullmatch(file.name) for file in path.iterdir()):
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
        if match := PART_FILE.fullmatch(path.name):
            name, output, number, extension = match.groups("")
            variables[name].title = str(folder / f"embed-{name}{output}")
            if variables[name].files[extension].setdefault(int(number), path) != path:
                raise InputError(f"{path} is there both with and without ':0' in its name")
    return dict(variables)


def _assign_slots(
    variables: dict[str, _Variable], texts: Sequence[str], folder: Path
) -> dict[str, dict[str, str]]:
    """For each table, the variable that holds each of its slots."""
    roles = {
        table + suffix: (table, slot)
        for table in variables
        for slot, suffix in SLOT_SUFFIXES.items()
        if table + suffix in variables
    }
    for text in texts:
        match = re.fullmatch(r"(.+?)(?::0)?=(.+?)(?::0)?:(\w+)", text)
        if not match or match[3] not in SLOT_SUFFIXES:
            raise InputError(
                f"--slot takes VARIABLE=TABLE:SLOT, where SLOT is one of "
                f"{', '.join(SLOT_SUFFIXES)}; not {text!r}"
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
    variable: _Variable, column: str, table: _Variable, weights: Source, length: int | None
) -> Source:
    (dim,) = weights.shapes["weight"]
    if not variable.fixed:
        return _key_value(variable, column, dim, if_empty=dim)
    # The only place where a lost last part shows.
    if table.fixed and len(variable.parts("bin")) != len(weights.shards):
        raise InputError(
            f"{variable.title} has {len(variable.parts('bin'))} part(s) and its table "
            f"{len(weights.shards)}: a part is missing"
        )
    source = _fixed(variable, column, dim, length)
    if table.fixed and source.nbytes != weights.nbytes:
        raise InputError(f"{variable.title} is not the size of its table, {table.title}")
    return source


def _fixed(variable: _Variable, column: str, dim: int | None, length: int | None) -> Source:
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
    shards = [Shard(n, len(n), {column: path}) for n, path in zip(numbers, paths, strict=True)]
    return Source(variable.title, {column: (dim,)}, shards)


def _key_value(variable: _Variable, column: str, dim: int | None, if_empty: int | None) -> Source:
    shards = []
    for keys, values in zip(variable.parts("key"), variable.parts("val"), strict=True):
        length, rest = divmod(keys.stat().st_size, 8)
        if rest:
            raise InputError(f"{keys} is cut off: its size is not a whole number of int64 keys")
        shards.append(Shard(keys, length, {column: values}))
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
    return Source(variable.title, {column: (dim,)}, shards)
