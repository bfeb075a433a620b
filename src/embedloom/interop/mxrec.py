"""The tables of mxRec (RecSDK), in the layouts of its TensorFlow side and its PyTorch side."""

import itertools
import json
import math
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from embedloom.checkpoint.format import SLOT
from embedloom.errors import InputError, listed
from embedloom.interop import conversion
from embedloom.interop.conversion import ForeignCheckpoint, ForeignTable, RowSource, ShardFiles
from embedloom.storage import recover_folder

_DATA, _ATTRIBUTE = "slice.data", "slice.attribute"
_SLOT_PARTS = {
    "exp_avg": "LazyAdam_momentum",
    "exp_avg_sq": "LazyAdam_velocity",
    "sum": "Adagrad_accumulator",
    "accumulator": "ftrl_accum",
    "linear": "ftrl_linear",
}
_RANK_FOLDER = re.compile(r"rank(0|[1-9][0-9]*)")
_SAVE = re.compile(r"(delta-)?sparse-(.*)-([0-9]+)")
_INDEX = "model_index.json"
_META = "meta.ini"


def read_mxrec(
    path: Path, *, tables: Collection[str] = (), step: int | None = None, without_ssd: bool = False
) -> ForeignCheckpoint:
    """Find and check the tables of one save, or of a base and its deltas. No rows are read yet.

    Args:
        path: One save, or the folder that holds the saves.
        tables: The tables to read, or none for all.
        step: The step to read. By default, the newest.
        without_ssd: Go on without the rows that were on SSD.

    Raises:
        InputError: A file is missing or has the wrong size, or the save lacks some of the rows.
    """
    notes = ["dense weights are in the framework's own checkpoint, which is not read"]
    saves = _find_saves(path, step, notes)
    folders = defaultdict(list)
    for save in saves:
        _refuse_incremental(save / _META)
        for folder in _table_folders(save):
            folders[folder.name].append(folder)
    _check_ssd([saves[0].parent, *saves, *itertools.chain(*folders.values())], without_ssd, notes)
    found = {
        name: ForeignTable(_agreeing([_source(folder, notes) for folder in versions]))
        for name, versions in conversion.select_tables(folders, tables, path).items()
    }
    origin = {"system": "mxrec", "step": _step_of(saves[-1])}
    return ForeignCheckpoint(origin, found, list(dict.fromkeys(notes)))


def _step_of(folder: Path) -> int | None:
    match = _SAVE.fullmatch(folder.name)
    return int(match[3]) if match else None


def _table_folders(save: Path) -> list[Path]:
    def is_table(folder: Path) -> bool:
        return any(any(folder.glob(sign)) for sign in signs)

    signs = "key/slice.*", "embedding/slice.*", "rank[0-9]*/*/slice.*"
    return sorted(folder for folder in save.iterdir() if folder.is_dir() and is_table(folder))


def _find_saves(path: Path, step: int | None, notes: list[str]) -> list[Path]:
    """The folders to apply in order, given one of them or the folder that holds them all."""
    recover_folder(path)
    if not path.is_dir():
        raise InputError(f"{path} {'is a file' if path.exists() else 'does not exist'}")
    path = path.resolve()
    match = _SAVE.fullmatch(path.name)
    if match or _table_folders(path):
        if step not in (None, _step_of(path)):
            raise InputError(f"{path} is not the checkpoint of step {step}")
        if match and match[1]:
            return _chain(path.parent, match[2], int(match[3]), notes)
        if match and any(s > int(match[3]) for s in _saves(path.parent, match[2], "delta")):
            notes.append(f"later deltas were not applied: to apply them, import {path.parent}")
        return [_require_tables(path)]

    folders = [sub for sub in path.iterdir() if sub.is_dir()]
    prefixes = sorted({m[2] for sub in folders if (m := _SAVE.fullmatch(sub.name))})
    if len(prefixes) > 1:
        raise InputError(f"{path} holds saves with the prefixes {prefixes}: give one save's folder")
    if prefixes:
        return _chain(path, prefixes[0], step, notes)
    if any(path.glob("0/sparse*")):
        raise InputError(
            f"{path} is a save of tf_rec_v2, which is not read: its format is not public"
        )
    if stamped := [sub for sub in folders if sub.name.isdecimal()]:
        if step is not None:
            raise InputError(f"the saves in {path} have times, not steps: give one save's folder")
        newest = max(stamped, key=lambda sub: int(sub.name))
        notes.append(f"read {newest}")
        return [_require_tables(newest)]
    return [_require_tables(path)]


def _require_tables(save: Path) -> Path:
    if not _table_folders(save):
        raise InputError(
            f"{save} holds no mxRec tables (<table>/key/slice.data, or <table>/rank0/key/...)"
        )
    return save


def _saves(folder: Path, prefix: str, kind: str) -> dict[int, Path]:
    matches = ((_SAVE.fullmatch(sub.name), sub) for sub in folder.iterdir() if sub.is_dir())
    return {
        int(match[3]): sub
        for match, sub in matches
        if match and match[2] == prefix and bool(match[1]) == (kind == "delta")
    }


def _chain(folder: Path, prefix: str, step: int | None, notes: list[str]) -> list[Path]:
    present = {kind: _saves(folder, prefix, kind) for kind in ("base", "delta")}
    indexed = _read_index(folder / _INDEX)
    # A save that only the index knows still counts: skipping it would lose its rows.
    known = {(s, kind) for kind, saves in present.items() for s in saves} | (indexed or set())
    steps = sorted({s for s, _ in known})
    if step is not None and step not in steps:
        raise InputError(f"{folder} has no checkpoint of step {step}, only of {steps}")
    last = steps[-1] if step is None else step
    base = max((s for s, kind in known if kind == "base" and s <= last), default=None)
    if base is None:
        raise InputError(f"{folder} has no base (sparse-{prefix}-<step>) for delta {last}")
    chain = []
    for s in (s for s in steps if base <= s <= last):
        kind = "base" if s == base else "delta"
        if s not in present[kind]:
            raise InputError(f"{folder / _INDEX} lists a {kind} of step {s}, which is missing")
        if indexed is not None and (s, kind) not in indexed:
            notes.append(f"{present[kind][s].name} is not in {_INDEX}, and was applied as well")
        chain.append(present[kind][s])
    if indexed is None and len(chain) > 1:
        notes.append(f"there is no {_INDEX}, so it is unknown whether a delta is missing")
    notes.append("read " + ", then ".join(save.name for save in chain))
    _require_tables(chain[0])
    return chain


def _read_index(path: Path) -> set[tuple[int, str]] | None:
    if not path.exists():
        return None
    try:
        saves = {(int(item["global_step"]), item["type"]) for item in json.loads(path.read_bytes())}
        if all(kind in ("base", "delta") for _, kind in saves):
            return saves
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
        pass
    raise InputError(
        f"{path} is not a JSON list of objects with a 'global_step' and a 'type', base or delta"
    )


def _refuse_incremental(meta: Path) -> None:
    if not meta.exists():
        return
    lines = [line.replace(b" ", b"").lower() for line in meta.read_bytes().splitlines()]
    if b"incremental=true" in lines:
        raise InputError(
            f"{meta} says incremental=True: this save holds only the rows that had changed, "
            "not whole tables. Import a full save"
        )
    if b"incremental=false" not in lines:
        raise InputError(f"{meta} is damaged: it does not say whether the save is incremental")


def _check_ssd(places: list[Path], without_ssd: bool, notes: list[str]) -> None:
    found = [path for place in places for path in sorted(place.glob("ssd_sparse_model_rank_*"))]
    if found and not without_ssd:
        raise InputError(
            f"{found[0]} holds rows that were on SSD, which cannot be read: "
            "give --without-ssd to import the other rows alone"
        )
    notes += [f"the rows in {path} were left out" for path in found]


def _source(folder: Path, notes: list[str]) -> RowSource:
    ranks = {int(m[1]) for sub in folder.iterdir() if (m := _RANK_FOLDER.fullmatch(sub.name))}
    if not ranks:
        merged = (folder.parent / _META).exists()
        return _shard(folder, folder.name, notes, torch_side=merged)
    if (folder / "key").exists():
        raise InputError(f"{folder} has merged files and rank folders: its save did not finish")
    if (gap := conversion.first_gap(ranks)) is not None:
        raise InputError(f"{folder / f'rank{gap}'} is missing")
    each = _agreeing(
        [_shard(folder / f"rank{r}", folder.name, notes, torch_side=True) for r in sorted(ranks)]
    )
    return RowSource(str(folder), each[0].shapes, [shard for one in each for shard in one.shards])


def _agreeing(sources: list[RowSource]) -> list[RowSource]:
    """The sources that have rows. Their columns must match; an empty source may state dim 0."""
    filled = [source for source in sources if source.nbytes] or sources[:1]
    for source in filled:
        if source.shapes != filled[0].shapes:
            raise InputError(
                f"{source.title} has columns {source.shapes}, "
                f"but {filled[0].title} has {filled[0].shapes}"
            )
    return filled


def _shard(folder: Path, table: str, notes: list[str], *, torch_side: bool) -> RowSource:
    present = {sub.name for sub in folder.iterdir()}
    if not torch_side:
        slots = _SLOT_PARTS
    elif "momentum2" in present:
        slots = {"exp_avg": "momentum1", "exp_avg_sq": "momentum2"}
        present.add("momentum1")
    else:
        slots = {"sum": "momentum1"}
    parts = {"weight": "embedding"} | {SLOT + s: p for s, p in slots.items() if p in present}
    if others := sorted(present - {"key", *parts.values()}):
        notes.append(f"{table}: left out {listed(others)}, not being keys, weights or slots")

    (length,) = _shape(folder / "key", 1, 8, torch_side)
    shapes: dict[str, tuple[int, ...]] = {}
    for column, part in parts.items():
        rows, width = _shape(folder / part, 2, 4, torch_side)
        if rows != length:
            raise InputError(f"{folder / part} has {rows} rows for {length} keys")
        shapes[column] = (width,)
        if column == SLOT + "sum" and width == 1 and shapes["weight"] != (1,):
            shapes[column] = ()  # Row-wise Adagrad.
        elif length and (not width or shapes[column] != shapes["weight"]):
            raise InputError(f"{folder / part} has dim {width}, which does not fit the table")
    files = {column: folder / part / _DATA for column, part in parts.items()}
    return RowSource(str(folder), shapes, [ShardFiles(folder / "key" / _DATA, length, files)])


def _shape(part: Path, axes: int, itemsize: int, size_first: bool) -> list[int]:
    for path in part / _ATTRIBUTE, part / _DATA:
        if not path.is_file():
            raise InputError(f"{path} is missing")
    size = (part / _ATTRIBUTE).stat().st_size
    if size != 8 * (axes + 1):
        raise InputError(f"{part / _ATTRIBUTE} has {size} bytes, not {axes + 1} int64s")
    shape = list(struct.unpack(f"<{axes + 1}q", (part / _ATTRIBUTE).read_bytes()))
    if not size_first and axes == 1 and shape[0] == itemsize != shape[1]:
        raise InputError(
            f"{part} has the PyTorch side's layout, but there is no {_META} beside the table to "
            "say whether the save is full or incremental"
        )
    stated = shape.pop(0 if size_first else -1)
    if stated != itemsize or min(shape) < 0:
        raise InputError(
            f"{part / _ATTRIBUTE} describes {shape} elements of {stated} bytes, "
            f"but elements of {itemsize} bytes were expected"
        )
    size, expected = (part / _DATA).stat().st_size, itemsize * math.prod(shape)
    if size != expected:
        raise InputError(f"{part / _DATA} has {size} bytes, and {_ATTRIBUTE} calls for {expected}")
    return shape


def export_mxrec(
    path: Path, out: Path, *, tables: Collection[str] = (), renames: Sequence[str] = ()
) -> list[str]:
    """Write a checkpoint's tables as `out/<table>/<part>/slice.*`, the TensorFlow side's layout.

    Args:
        path: A checkpoint, or a run.
        out: The folder to write. Earlier exports of these tables are replaced; the rest is kept.
        tables: The tables to write, or none for all.
        renames: `TABLE=NAME`: the name to write a table under.

    Returns:
        Notes for the user.

    Raises:
        InputError: The checkpoint is damaged, something else is in the way, or `out` is being
            written.
    """
    notes: list[str] = []
    outgoing = conversion.open_export(path, tables, renames, _SLOT_PARTS, notes)
    with conversion.replacing(out) as stage:
        if (out / _META).exists():
            raise InputError(f"{out} holds a save of the PyTorch side, which has another layout")
        for folder in (out / table.file_name for table in outgoing):
            if folder.exists() and not (folder / "key" / _DATA).exists():
                raise InputError(f"{folder} is in the way: it is no earlier export of that table")
        for table in outgoing:
            parts = {"key": "key", "weight": "embedding"} | {s: _SLOT_PARTS[s] for s in table.slots}
            folders = {column: stage / table.file_name / part for column, part in parts.items()}
            length, dim = table.reader.table.num_keys, table.dim
            for column, folder in folders.items():
                folder.mkdir(parents=True)
                (folder / _DATA).touch()
                attribute = (length, 8) if column == "key" else (length, dim, 4)
                conversion.append(folder / _ATTRIBUTE, np.array(attribute, "<i8"))
            for batch in table.batches():
                for column, folder in folders.items():
                    conversion.append(folder / _DATA, batch[column])
    return notes
