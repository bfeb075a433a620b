"""A run's folder: its config, its metrics and its checkpoints."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

from embedloom.checkpoint import History
from embedloom.checkpoint.export import is_export
from embedloom.errors import InputError
from embedloom.storage import locked

log = logging.getLogger(__name__)


def refuse_export(path: Path) -> None:
    if is_export(path):
        raise InputError(f"{path} is an export, which is for inference only. Training needs a run")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"
        # Marks a start that has saved nothing yet. If it fails, the same command may try again.
        self._unsaved = path / ".unsaved"

    @classmethod
    def containing(cls, path: Path) -> "RunFolder":
        """The run at `path`, or the one that the checkpoint at `path` belongs to."""
        if not path.exists():
            raise InputError(f"{path}: no such run")
        parent = path.resolve().parent
        folder = cls(parent.parent if parent.name == "checkpoints" else path)
        if not folder.config.is_file():
            raise InputError(f"{path} is not a run's folder: it has no config.toml")
        return folder

    def newest_checkpoint(self) -> Path | None:
        return History(self.checkpoints).newest()

    def can_resume(self) -> bool:
        """For `--resume`. False if the run has yet to start, and may do so here."""
        if self.newest_checkpoint():
            return True
        if self._holds_results():
            raise InputError(f"{self.path} holds a run's files but no checkpoint to go on from")
        log.warning("%s has no checkpoint, so the run starts from the beginning", self.path)
        return False

    def check_vacant(self) -> None:
        if self.newest_checkpoint() or self._holds_results():
            raise InputError(
                f"{self.path} already holds a run. Go on with it by adding --resume, "
                "or choose another --out"
            )

    def _holds_results(self) -> bool:
        refuse_export(self.path)
        in_use = any(path.exists() for path in (self.config, self.metrics, self.checkpoints))
        return in_use and not self._unsaved.exists()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other jobs out of it."""
        with locked(self.path, busy=f"{self.path} is in use by a run that is still going"):
            if not self.newest_checkpoint():
                self.write(self._unsaved, "")
            yield

    def mark_saved(self) -> None:
        self._unsaved.unlink(missing_ok=True)

    def write(self, path: Path, text: str) -> None:
        """Replace a file, whole or not at all."""
        draft = path.with_name(f".{path.name}.draft")
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
        except OSError as error:
            raise InputError(f"{path}: cannot write: {error.strerror}") from None

    def rewind_metrics(self, step: int) -> None:
        """Drop what was logged after `step`: those steps are about to be taken again."""
        with self.metrics.open("ab+") as file:
            file.seek(0)
            kept = 0
            for line in file:
                try:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                except (ValueError, KeyError, TypeError):
                    pass  # not our line, so not ours to drop
                kept += len(line)
            file.truncate(kept)
