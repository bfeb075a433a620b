"""The dumped ops of one step and rank: each table's lookup and update."""

import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from embedloom.checkpoint.reading import listed
from embedloom.compare.ascend.arrays import read_array
from embedloom.errors import InputError

_CONVERTED = "dump_op_np"
# The op types of a fixed-size run and of a growing one, and where an update op takes its values.
_UPDATE_INPUTS = {
    frozenset({"GatherV2", "ScatterNdAdd"}): "2",
    frozenset({"EmbeddingLookupByAddress", "EmbeddingUpdateByAddress"}): "1",
}


class Ops:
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
    arguments = ["convert", "-d", str(folder), "-out", str(out)]
    if converter is None:
        raise InputError(
            f"{folder} is a raw dump. Name the Ascend toolkit's msaccucmp.py with --converter, "
            f"or run this for each step: {shlex.join(['python', 'msaccucmp.py', *arguments])}"
        )
    if not converter.is_file():
        raise InputError(f"the converter {converter} is not a file")
    python = [sys.executable] if converter.suffix == ".py" else []
    command = [*python, str(converter.absolute()), *arguments]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode or not out.is_dir():
            outcome = f"exit status {done.returncode}" if done.returncode else f"no {_CONVERTED}"
            last_words = "".join(f"\n  {line}" for line in done.stdout.splitlines()[-10:])
            raise InputError(f"{shlex.join(command)} ended with {outcome}{last_words}")
    except BaseException:
        shutil.rmtree(out, ignore_errors=True)  # Half of it would pass for a damaged dump.
        raise
