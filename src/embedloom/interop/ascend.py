"""mxRec's precision dumps, as a run on Ascend hardware leaves them."""

import json
import os
import re
import shlex
import subprocess
import sys
import tokenize
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedloom.errors import InputError, listed
from embedloom.keys import to_keys
from embedloom.storage import atomic_folder

INFO = "dump_info.json"
_BATCH = re.compile(r"data_rank_([0-9]+)_batch_([0-9]+)_(.+)\.npy", re.DOTALL)
_MODEL = re.compile(r"sparse-model-([0-9]+)")
_LOSS = re.compile(r"([0-9]+)_rank_loss\.json")
_OPS = re.compile(r"[0-9]{14}/([0-9]+)/ge_default_[0-9]{14}_[0-9]+/[^/]+/([0-9]+)")
_CONVERTED = "dump_op_np"
# The op types of a fixed-size run and of a growing one, and where an update op takes its values.
_UPDATE_INPUTS = {
    frozenset({"GatherV2", "ScatterNdAdd"}): "2",
    frozenset({"EmbeddingLookupByAddress", "EmbeddingUpdateByAddress"}): "1",
}


@dataclass(frozen=True)
class DumpLayout:
    """The folder of the ops, and the keys that list them in `dump_info.json`."""

    folder: str
    lookup: str
    update: str


CURRENT = DumpLayout("04dump_op", "lookup_table", "update_grad")
OLDER = DumpLayout("03dump_op", "emb_look_ops", "emb_update_ops")


def is_dump(folder: Path) -> bool:
    """Whether the folder holds a dump."""
    return (folder / INFO).is_file()


class Dump:
    """The files of a dump, by step and rank.

    Raises:
        InputError: `dump_info.json` or a file of losses is damaged.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        info = _read_json(root / INFO)
        try:
            config, tables = info["task_config"], info["dump_emb_op_info"]
            self.steps = {_whole(step) for step in config["precision_dump_step"]}
            self.ranks = _whole(config["global_rank_size"])
            self.layout = OLDER if any(OLDER.lookup in ops for ops in tables.values()) else CURRENT
            self.ops = {
                table: {
                    "lookup": _op_names(ops[self.layout.lookup]),
                    "update": _op_names(ops[self.layout.update]),
                }
                for table, ops in tables.items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{root / INFO} does not describe a dump: {error!r}") from None
        self.settings = {"task_config": config, "dump_op_info": info.get("dump_op_info", {})}

        self.batches: dict[tuple[int, int], dict[str, Path]] = defaultdict(dict)
        """By step and rank, then by feature."""
        for path in sorted(root.glob("01dump_dataset/*")):
            if match := _BATCH.fullmatch(path.name):
                self.batches[int(match[2]), int(match[1])][match[3]] = path
        saves = ((_MODEL.fullmatch(path.name), path) for path in root.glob("02dump_model/*"))
        self.models = {int(match[1]): path for match, path in saves if match}
        self.losses: dict[tuple[int, int], float] = {}
        for path in sorted(root.glob("*dump_loss/*")):
            if match := _LOSS.fullmatch(path.name):
                self.losses |= {(step, int(match[1])): loss for step, loss in _losses(path).items()}
        self._op_folders: dict[tuple[int, int], list[Path]] = defaultdict(list)
        for path in sorted((root / self.layout.folder).glob("*/*/*/*/*")):
            if match := _OPS.fullmatch("/".join(path.parts[-5:])):
                self._op_folders[int(match[2]) + 1, int(match[1])].append(path)

    @property
    def has_ops(self) -> bool:
        return (self.root / self.layout.folder).is_dir()

    @property
    def unlisted_steps(self) -> set[int]:
        """Steps that have files, but that `dump_info.json` does not list."""
        found = {step for step, _ in (*self.batches, *self._op_folders)} | self.models.keys()
        return found - self.steps

    def op_folder(self, step: int, rank: int) -> Path:
        """The folder of a step's ops. Raises `InputError` unless there is exactly one."""
        match self._op_folders.get((step, rank), []):
            case [folder]:
                return folder
            case []:
                raise InputError(
                    f"{self.root / self.layout.folder} is damaged: it has no folder for step "
                    f"{step} of rank {rank} (<time>/{rank}/ge_default_*/<model>/{step - 1})"
                )
            case folders:
                raise InputError(
                    f"step {step} of rank {rank} is ambiguous: it may be {folders[0]} or "
                    f"{folders[1]}. Move the one that is not meant out of the dump"
                )


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _losses(path: Path) -> dict[int, float]:
    losses = _read_json(path)
    try:
        return {int(step): float(loss) for step, loss in losses.items()}
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise InputError(f'{path} must hold a loss for each step, as {{"1": 0.69}}') from None


def _whole(value: Any) -> int:
    if type(value) is not int or not 1 <= value < 2**31:
        raise ValueError(f"{value!r} is not a step or a number of ranks")
    return value


def _op_names(names: Any) -> list[str]:
    """The ops' names as file names spell them."""
    if not isinstance(names, list):
        raise TypeError(f"{names!r} is not a list of ops")
    return [name.replace("/", "_") for name in names]


def read_array(path: Path) -> Tensor:
    """Read a `.npy` file without unpickling. Text is mapped to keys, so that it can be compared."""
    try:
        # Mapped, so that a damaged header cannot claim memory that the file does not have.
        stored = np.lib.format.open_memmap(path, mode="r")
        values = np.array(stored, stored.dtype.newbyteorder("="), order="C")
        if values.dtype.kind in "SU":
            return to_keys(values.ravel().tolist()).view(values.shape)
        return torch.from_numpy(values)
    except (OverflowError, SyntaxError, TypeError, ValueError, tokenize.TokenError) as error:
        raise InputError(f"{path} is damaged, or is no array of numbers or text: {error}") from None


class DumpedOps:
    """The dumped ops of one step and rank. A raw dump is converted first, with `converter`.

    Raises:
        InputError: The ops are damaged, or are raw and cannot be converted.
    """

    def __init__(
        self,
        step_folder: Path,
        tables: Mapping[str, Mapping[str, list[str]]],
        converter: Path | None,
    ) -> None:
        self._folder, self._tables = step_folder / _CONVERTED, tables
        if not self._folder.exists():
            _convert(step_folder.absolute(), converter)
        self._files: dict[tuple[str, str, str], list[Path]] = defaultdict(list)
        types = set()
        for path in sorted(self._folder.iterdir()):
            if len(fields := path.name.split(".")) != 8:
                raise InputError(f"{path} means a damaged dump: its name does not have eight parts")
            types.add(fields[0])
            self._files[fields[1], fields[5], fields[6]].append(path)
        if not types:
            raise self._damaged("it is empty")
        if frozenset(types) not in _UPDATE_INPUTS:
            raise self._damaged(
                f"its op types are {listed(sorted(types))}, which are neither those of fixed-size "
                "tables nor those of growing ones"
            )
        self._slots = {
            "lookup": ("output", "0"),
            "update": ("input", _UPDATE_INPUTS[frozenset(types)]),
        }
        named = {op for stages in tables.values() for ops in stages.values() for op in ops}
        present = {op for op, _, _ in self._files}
        if missing := sorted(named - present):
            raise self._damaged(f"it has no file for {listed(missing)}")
        if unlisted := sorted(present - named):
            raise self._damaged(f"dump_info.json does not list {listed(unlisted)}")

    def read(self, table: str, stage: str) -> Tensor | None:
        """The table's ops side by side, in the listed order. None if it lists none."""
        paths = [self._file(op, *self._slots[stage]) for op in self._tables[table][stage]]
        arrays = [read_array(path) for path in paths]
        if len(arrays) < 2:
            return arrays[0] if arrays else None
        forms = {(array.dtype, array.dim(), array.shape[:1], array.shape[2:]) for array in arrays}
        if len(forms) > 1 or arrays[0].dim() < 2:
            found = ", ".join(f"{array.dtype} {[*array.shape]}" for array in arrays)
            raise self._damaged(f"the {stage} ops of {table!r} do not fit side by side: {found}")
        return torch.cat(arrays, dim=1)

    def _file(self, op: str, direction: str, index: str) -> Path:
        paths = self._files.get((op, direction, index), [])
        if not paths:
            raise self._damaged(f"it lacks {direction} {index} of {op!r}")
        if len(paths) > 1:
            raise InputError(
                f"{direction} {index} of {op!r} is ambiguous: it may be {paths[0]} or {paths[1]}"
            )
        return paths[0]

    def _damaged(self, why: str) -> InputError:
        return InputError(f"{self._folder} is damaged: {why}")


def _convert(folder: Path, converter: Path | None) -> None:
    out = folder / _CONVERTED
    arguments = ["convert", "-d", str(folder), "-out"]
    if converter is None:
        command = ["python", "msaccucmp.py", *arguments, str(out)]
        raise InputError(
            f"{folder} is a raw dump. Name the Ascend toolkit's msaccucmp.py with --converter, "
            f"or run this for each step: {shlex.join(command)}"
        )
    if not converter.is_file():
        raise InputError(f"the converter {converter} is not a file")
    python = [sys.executable] if converter.suffix == ".py" else []
    with atomic_folder(out) as staged:
        staged.rmdir()  # The converter makes it.
        command = [*python, str(converter.absolute()), *arguments, str(staged)]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        if done.returncode or not staged.is_dir():
            outcome = f"exit status {done.returncode}" if done.returncode else f"no {_CONVERTED}"
            last_lines = "".join(f"\n  {os.fsdecode(s)}" for s in done.stdout.splitlines()[-10:])
            raise InputError(f"{shlex.join(command)} ended with {outcome}{last_lines}")
