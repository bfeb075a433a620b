"""Reading and verifying a checkpoint, a run or an export without a model."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from embedloom.checkpoint.attachments import attached_to
from embedloom.checkpoint.bundles import read_bundle
from embedloom.checkpoint.delta import BrokenChain, chain_of, link
from embedloom.checkpoint.export import TableSource
from embedloom.checkpoint.export.folder import Checkpoint, Export, find_export_damage, is_export
from embedloom.checkpoint.format import (
    MANIFEST,
    StoredTable,
    count_keys,
    read_manifest,
    table_named,
)
from embedloom.checkpoint.history import (
    CHECKPOINTS,
    History,
    RunIndex,
    fetched_run,
    find_run_damage,
    resolve,
)
from embedloom.errors import InputError
from embedloom.storage import DamagedManifest, PathLike, explained, find_damage


def read_state(path: PathLike) -> dict[str, Any]:
    """Return the `state` that was given to `save`, from a checkpoint or a run's folder.

    Raises:
        InputError: There is no checkpoint, or its manifest or state is damaged.
    """
    root = resolve(path)
    return read_bundle(root, read_manifest(root).state)


def read_table(path: PathLike, name: str) -> tuple[Tensor, Tensor]:
    """Read one table without a model.

    Args:
        path: A checkpoint, a run's folder, or an export, whose rows come as float32.
        name: The table's name.

    Returns:
        The keys and their rows, row for row, in no particular order.

    Raises:
        InputError: There is no such table, or a file of it is damaged.
    """
    weights = Export(path) if is_export(path) else Checkpoint(path)
    return read_source(table_named(name, weights.sources, weights.root))


def read_source(source: TableSource) -> tuple[Tensor, Tensor]:
    """Return all of a table's keys and rows."""
    keys = torch.empty(source.num_keys, dtype=torch.int64, device="cpu")
    rows, done = keys.new_empty((source.num_keys, source.dim), dtype=source.dtype), 0
    with explained("read the checkpoint"):
        for some_keys, some_rows in source.batches():
            place = slice(done, done + len(some_keys))
            keys[place], rows[place], done = some_keys, some_rows, place.stop
    return keys, rows


def verify(path: PathLike) -> list[str]:
    """Read every file that a model at `path` depends on, and check it against its checksum.

    Args:
        path: A checkpoint, whose bases' rows are read too, or an export. Or a run's folder: its
            index, config and schema, every kept checkpoint, and the folder `export` in it.

    Returns:
        A line for each file that is missing or damaged.

    Raises:
        InputError: `path` is none of these, or has a newer format version.
    """
    with explained(f"verify {path}"):
        if is_export(path):
            return find_export_damage(path)
        path = fetched_run(path)
        if path.is_dir() and not (path / MANIFEST).exists():
            return _find_damage_in_run(path)
        return _find_damage_in_checkpoint(resolve(path), set())


def _find_damage_in_run(path: Path) -> list[str]:
    run = path.parent if path.name == CHECKPOINTS else path
    problems = find_run_damage(run)
    try:
        index = RunIndex.read(run)
    except InputError:  # Which checkpoints count is not known.
        return problems
    history = History(path)
    folders = [index.path(name) for name in index.kept()] or [*map(history.path, history.steps())]
    if index.good and not (manifest := index.path(index.good) / MANIFEST).exists():
        if not any(str(manifest) in problem for problem in problems):
            problems.append(f"{manifest} is missing, and it was the run's good model")
    elif not folders and not problems:
        resolve(path)  # It says that there is no checkpoint.
    checked: set[Path] = set()
    for folder in folders:
        try:
            found = _find_damage_in_checkpoint(folder, checked)
        except InputError as error:
            found = [str(error)]
        if (folder / MANIFEST).exists():  # A run that is still going may have pruned it.
            problems += found
    if is_export(path / "export"):
        problems += find_export_damage(path / "export")
    return list(dict.fromkeys(problems))


def _find_damage_in_checkpoint(root: Path, checked: set[Path]) -> list[str]:
    """Skips the files in `checked` and adds the others, so that a base is read only once."""
    try:
        manifest = link(chain_of(root))
    except (BrokenChain, DamagedManifest) as error:
        return [str(error)]
    folder = root.resolve()
    files = [file for file in manifest.files() if folder / file.path not in checked]
    checked.update(folder / file.path for file in files)
    if problems := find_damage(root, files):
        return problems
    run = folder.parent.parent
    shared = [file for file in attached_to(root) if run / file.path not in checked]
    checked.update(run / file.path for file in shared)
    return find_damage(run, shared)


def describe(path: PathLike) -> dict[str, Any]:
    """Summarize a checkpoint, or a run's, from its manifest and the sizes of its files.

    Returns:
        JSON values: tables, sizes, optimizers, `state`, bases, and any `problems` seen. A delta's
        `bytes` leave out its bases.

    Raises:
        InputError: There is no checkpoint, or its manifest is damaged.
    """
    if is_export(path):
        raise InputError(f"{path} is an export, not a checkpoint: its export.json lists its tables")
    root = resolve(path)
    manifest = copy.deepcopy(read_manifest(root))  # The caller gets parts of it.
    files = list(manifest.files())
    try:
        chain = chain_of(root)
        problems = find_damage(root, link(chain).files(), contents=False)
    except (BrokenChain, DamagedManifest) as error:
        chain, problems = [], [str(error)]
    return {
        "path": str(root),
        "version": manifest.version,
        "created": manifest.created.isoformat(timespec="seconds"),
        "ranks": manifest.ranks,
        "imported_from": manifest.imported_from,
        "bases": [str(folder) for folder, _ in chain[1:]],
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "keys": sum(table.num_keys for table in manifest.tables.values()),
        "tables": {name: _describe_table(table) for name, table in manifest.tables.items()},
        "dense_bytes": manifest.dense.file.size if manifest.dense.file else 0,
        "optimizers": [item["class"] for item in manifest.optimizers.value],
        "schedulers": [item["class"] for item in manifest.schedulers.value],
        "state": manifest.state.value,
        "problems": problems,
    }


def _describe_table(table: StoredTable) -> dict[str, Any]:
    delta = {"changed": count_keys(table.shards), "removed": count_keys(table.removed)}
    return {
        "keys": table.num_keys,
        "dim": table.dim,
        "dtype": str(table.columns["weight"].dtype).removeprefix("torch."),
        "slots": table.slots,
        "clock": table.clock,
        "parts": len(table.shards),
        "bytes": sum(file.size for file in table.files()),
        "delta": delta if table.delta else None,
        "waiting": table.waiting.num_keys if table.waiting else 0,
        "limits": table.limits,
        "stats": table.stats,
    }
