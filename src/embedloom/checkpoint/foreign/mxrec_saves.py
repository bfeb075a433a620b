"""Which of mxRec's folders make up one state of a model: a base, and the deltas after it."""

import json
import re
from pathlib import Path

from embedloom.errors import InputError

_SAVE = re.compile(r"(delta-)?sparse-(.*)-([0-9]+)")
_INDEX = "model_index.json"


def step_of(folder: Path) -> int | None:
    match = _SAVE.fullmatch(folder.name)
    return int(match[3]) if match else None


def table_folders(save: Path) -> list[Path]:
    def is_table(folder: Path) -> bool:
        return any(any(folder.glob(sign)) for sign in signs)

    signs = "key/slice.*", "embedding/slice.*", "rank[0-9]*/*/slice.*"
    return sorted(folder for folder in save.iterdir() if folder.is_dir() and is_table(folder))


def find_saves(path: Path, step: int | None, notes: list[str]) -> list[Path]:
    """The folders to apply in order, given one of them or the folder that holds them all."""
    if not path.is_dir():
        raise InputError(f"{path} {'is a file' if path.exists() else 'does not exist'}")
    path = path.resolve()
    match = _SAVE.fullmatch(path.name)
    if match or table_folders(path):
        if step not in (None, step_of(path)):
            raise InputError(f"{path} is not the checkpoint of step {step}")
        if match and match[1]:
            return _chain(path.parent, match[2], int(match[3]), notes)
        if match and any(s > int(match[3]) for s in _saves(path.parent, match[2], "delta")):
            notes.append(f"later deltas were not applied: to apply them, import {path.parent}")
        return [_holding_tables(path)]

    folders = [sub for sub in path.iterdir() if sub.is_dir()]
    prefixes = sorted({m[2] for sub in folders if (m := _SAVE.fullmatch(sub.name))})
    if len(prefixes) > 1:
        raise InputError(f"{path} holds saves with the prefixes {prefixes}: give one save's folder")
    if prefixes:
        return _chain(path, prefixes[0], step, notes)
    if stamped := [sub for sub in folders if sub.name.isdecimal()]:
        if step is not None:
            raise InputError(f"the saves in {path} have times, not steps: give one save's folder")
        newest = max(stamped, key=lambda sub: int(sub.name))
        notes.append(f"read {newest}")
        return [_holding_tables(newest)]
    return [_holding_tables(path)]


def _holding_tables(save: Path) -> Path:
    if not table_folders(save):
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
        notes.append(f"there is no {_INDEX}, so a missing delta would go unnoticed")
    notes.append("read " + ", then ".join(save.name for save in chain))
    _holding_tables(chain[0])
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
