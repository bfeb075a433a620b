"""Finds what a dump holds for each step and rank. Every name is matched whole."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embedloom.compare.settings import flat_settings
from embedloom.errors import InputError

INFO = "dump_info.json"
_BATCH = re.compile(r"data_rank_([0-9]+)_batch_([0-9]+)_(.+)\.npy", re.DOTALL)
_MODEL = re.compile(r"sparse-model-([0-9]+)")
_LOSS = re.compile(r"([0-9]+)_rank_loss\.json")
_OPS = re.compile(r"[0-9]{14}/([0-9]+)/ge_default_[0-9]{14}_[0-9]+/[^/]+/([0-9]+)")


@dataclass(frozen=True)
class Layout:
    folder: str
    lookup: str
    update: str


CURRENT = Layout("04dump_op", "lookup_table", "update_grad")
OLDER = Layout("03dump_op", "emb_look_ops", "emb_update_ops")


def is_dump(folder: Path) -> bool:
    return (folder / INFO).is_file()


class Dump:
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
        self.settings = flat_settings(config, "task_config")
        self.settings |= flat_settings(info.get("dump_op_info", {}), "dump_op_info")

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
        found = {step for step, _ in (*self.batches, *self._op_folders)} | self.models.keys()
        return found - self.steps

    def op_folder(self, step: int, rank: int) -> Path:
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
    """As they are spelled in the names of files."""
    if not isinstance(names, list):
        raise TypeError(f"{names!r} is not a list of ops")
    return [name.replace("/", "_") for name in names]
