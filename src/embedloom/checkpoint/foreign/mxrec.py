"""Reads the tables of mxRec (RecSDK), as its TensorFlow side and its PyTorch side lay them out."""

import itertools
import math
import re
import struct
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from embedloom.checkpoint.foreign.mxrec_saves import find_saves, step_of, table_folders
from embedloom.checkpoint.foreign.options import chosen
from embedloom.checkpoint.foreign.sources import (
    ForeignCheckpoint,
    ForeignTable,
    Shard,
    Source,
    first_gap,
)
from embedloom.checkpoint.manifest import SLOT
from embedloom.checkpoint.reading import listed
from embedloom.errors import InputError

DATA, ATTRIBUTE = "slice.data", "slice.attribute"
SLOT_PARTS = {
    "exp_avg": "LazyAdam_momentum",
    "exp_avg_sq": "LazyAdam_velocity",
    "sum": "Adagrad_accumulator",
    "accumulator": "ftrl_accum",
    "linear": "ftrl_linear",
}
_RANK_FOLDER = re.compile(r"rank(0|[1-9][0-9]*)")


def read_mxrec(
    path: Path, *, tables: Collection[str] = (), step: int | None = None, without_ssd: bool = False
) -> ForeignCheckpoint:
    notes = ["dense weights are in the framework's own checkpoint, which is not read"]
    saves = find_saves(path, step, notes)
    folders = defaultdict(list)
    for save in saves:
        for folder in table_folders(save):
            folders[folder.name].append(folder)
    _check_ssd([saves[0].parent, *saves, *itertools.chain(*folders.values())], without_ssd, notes)
    found = {
        name: ForeignTable(_agreeing([_source(folder, notes) for folder in versions]))
        for name, versions in chosen(folders, tables, path).items()
    }
    return ForeignCheckpoint("mxrec", step_of(saves[-1]), found, list(dict.fromkeys(notes)))


def _check_ssd(places: list[Path], without_ssd: bool, notes: list[str]) -> None:
    found = [path for place in places for path in sorted(place.glob("ssd_sparse_model_rank_*"))]
    if found and not without_ssd:
        raise InputError(
            f"{found[0]} holds rows that were on SSD, which cannot be read: "
            "give --without-ssd to import the other rows alone"
        )
    notes += [f"the rows in {path} were left out" for path in found]


def _source(folder: Path, notes: list[str]) -> Source:
    ranks = {int(m[1]) for sub in folder.iterdir() if (m := _RANK_FOLDER.fullmatch(sub.name))}
    if not ranks:
        return _shard(folder, folder.name, notes, torch_side=False)
    if (gap := first_gap(ranks)) is not None:
        raise InputError(f"{folder / f'rank{gap}'} is missing")
    each = _agreeing(
        [_shard(folder / f"rank{r}", folder.name, notes, torch_side=True) for r in sorted(ranks)]
    )
    return Source(str(folder), each[0].shapes, [shard for one in each for shard in one.shards])


def _agreeing(sources: list[Source]) -> list[Source]:
    """Those that have rows, which must have the same columns. An empty one may say dim 0."""
    filled = [source for source in sources if source.nbytes] or sources[:1]
    for source in filled:
        if source.shapes != filled[0].shapes:
            raise InputError(
                f"{source.title} has columns {source.shapes}, "
                f"but {filled[0].title} has {filled[0].shapes}"
            )
    return filled


def _shard(folder: Path, table: str, notes: list[str], *, torch_side: bool) -> Source:
    present = {sub.name for sub in folder.iterdir()}
    if not torch_side:
        slots = SLOT_PARTS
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
    files = {column: folder / part / DATA for column, part in parts.items()}
    return Source(str(folder), shapes, [Shard(folder / "key" / DATA, length, files)])


def _shape(part: Path, axes: int, itemsize: int, size_first: bool) -> list[int]:
    for path in part / ATTRIBUTE, part / DATA:
        if not path.is_file():
            raise InputError(f"{path} is missing")
    size = (part / ATTRIBUTE).stat().st_size
    if size != 8 * (axes + 1):
        raise InputError(f"{part / ATTRIBUTE} has {size} bytes, not {axes + 1} int64s")
    shape = list(struct.unpack(f"<{axes + 1}q", (part / ATTRIBUTE).read_bytes()))
    stated = shape.pop(0 if size_first else -1)
    if stated != itemsize or min(shape) < 0:
        raise InputError(
            f"{part / ATTRIBUTE} describes {shape} elements of {stated} bytes, "
            f"where elements of {itemsize} bytes belong"
        )
    size, expected = (part / DATA).stat().st_size, itemsize * math.prod(shape)
    if size != expected:
        raise InputError(f"{part / DATA} has {size} bytes, and {ATTRIBUTE} calls for {expected}")
    return shape
