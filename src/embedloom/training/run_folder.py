"""A run's folder: its lock, its settings, where it resumes, and its good model."""

import contextlib
import json
import logging
import mmap
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from embedloom import checkpoint, storage
from embedloom.checkpoint.export import is_export
from embedloom.checkpoint.history import (
    CHECKPOINTS,
    RUN_INDEX,
    RunIndex,
    fetched_run,
    find_altered_copies,
    parse_name,
)
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.training.settings import Toml, read_toml
from embedloom.training.state import RunState

log = logging.getLogger(__name__)

CONFIG_FILE = "config.toml"
SCHEMA_FILE = "schema.json"
_FIRST = "first-"
_OPTIMIZERS = "dense", "sparse"


@dataclass(frozen=True)
class Resume:
    """How a command takes up a run."""

    new_data: bool = False
    """The training files may differ from the run's."""
    from_step: int | None = None
    """Go on from this kept step, and not from the newest sound one."""
    accept_worse: bool = False
    """Use the result even if it is clearly worse, and go on from one that was rejected."""
    from_good: bool = False
    """Go on from the good model, and not from what was trained after it."""
    new_columns: bool = False
    """The model has other inputs than the checkpoint, which takes other training files."""
    free_keys: tuple[str, ...] = ()
    """Patterns of further config keys that may differ from the run's."""


def refuse_export(path: Path) -> None:
    """Raise `InputError` if `path` is an export."""
    if is_export(path):
        raise InputError(f"{path} is an export, which is for inference only. Training needs a run")


class RunFolder:
    """The folder that a training command writes to. It need not exist yet.

    For an S3 URL, `path` is a working copy while the run is `claimed`. It is uploaded with each
    change of the run's index.
    """

    def __init__(self, path: Path) -> None:
        self._given, path = path, storage.working_copy(path)
        self.path, self.is_remote = path, storage.is_url(self._given)
        self.config = path / CONFIG_FILE
        self.metrics = path / "metrics.jsonl"
        self.set_aside = path / "set-aside.jsonl"
        self.checkpoints = path / CHECKPOINTS
        self.tensorboard = path / "tensorboard"

    @classmethod
    def containing(cls, path: Path) -> "RunFolder":
        """Return the run at `path`, or the one that the checkpoint at `path` belongs to."""
        if not (path := fetched_run(path)).exists():
            raise InputError(f"{path}: no such run")
        parent = path.resolve().parent
        folder = cls(parent.parent if parent.name == CHECKPOINTS else path)
        if not folder.config.is_file() and not (folder.path / RUN_INDEX).is_file():
            raise InputError(f"{path} is not a run's folder: it has no {CONFIG_FILE}")
        return folder

    @contextlib.contextmanager
    def claimed(self, *, wait: bool = False) -> Iterator[None]:
        """Keep other jobs out of the folder. All ranks call it, before they check or read there."""
        busy = f"{storage.open_folder(self._given).name} is in use by a run that is still going"

        def claim() -> None:
            stack.enter_context(storage.mirrored(self._given, wait=wait, busy=busy))
            stack.enter_context(storage.locked(self.path, wait=wait, busy=busy))

        with contextlib.ExitStack() as stack:
            world().run_on_first(claim)
            yield

    def index(self) -> RunIndex:
        """Read the run's index, and refuse if a copy of its config or schema was altered."""
        index = RunIndex.read(self.path)
        if find_altered_copies(index):
            index = RunIndex.read(self.path)  # A command may just have changed both.
            if faults := find_altered_copies(index):
                raise InputError(faults[0])
        if index.unlisted:
            state, _ = RunState.read(index.path(index.unlisted[-1]))
            index.good = state.good.checkpoint if state.good else None
            if state.rejected:
                index.reject_after(state.sound)
        return index

    def newest_checkpoint(self) -> Path | None:
        """Return the last checkpoint that was not rejected, if there is one."""
        return self.index().newest()

    def check_vacant(self) -> None:
        """Refuse unless a new run would lose nothing here. A start that failed does not count."""
        if self._holds_other_files() or self.newest_checkpoint():
            raise InputError(
                f"{self.path} already holds a run. Go on with it by adding --resume, "
                "or choose another --out"
            )

    def _holds_other_files(self) -> bool:
        refuse_export(self.path)
        # Embedloom 0.1 wrote no index, and marked a start that had saved nothing.
        if any((self.path / name).exists() for name in (RUN_INDEX, ".unsaved")):
            return False
        return any(path.exists() for path in (self.config, self.metrics, self.checkpoints))

    def start(self, resume: Resume | None) -> Path | None:
        """Return the checkpoint that a command starts from, or None if it starts a new run.

        Raises:
            InputError: As `resume_point` does, or without `resume` as `check_vacant` does.
        """
        if resume is None:
            self.check_vacant()
        elif path := self.resume_point(resume):
            return path
        else:
            log.warning("%s has no checkpoint, so the run starts from the beginning", self.path)
        return None

    def resume_point(self, resume: Resume) -> Path | None:
        """Return the checkpoint to go on from, or None if the run has yet to start.

        Raises:
            InputError: That checkpoint is gone, or the folder holds something else.
        """
        index = self.index()
        if resume.from_step is not None:
            by_step = {parse_name(name)[0]: name for name in index.kept()}
            if resume.from_step not in by_step:
                kept = ", ".join(map(str, sorted(by_step))) or "none"
                raise InputError(f"{self.path} has not kept step {resume.from_step}, but {kept}")
            return index.path(by_step[resume.from_step])
        if resume.from_good and index.good:
            return index.path(index.good)
        if resume.accept_worse and index.saved and index.saved[-1] in index.rejected:
            return index.path(index.saved[-1])
        if (newest := index.newest()) is None and self._holds_other_files():
            raise InputError(f"{self.path} holds a run's files but no checkpoint to go on from")
        return newest

    def reject_after(self, name: str | None) -> Path | None:
        """Make the run go on from that checkpoint, with the optimizers set as they were there.

        One rank calls it, under the lock. Returns where the run now resumes.
        """
        index = self.index()
        index.reject_after(name)
        index.write()
        if start := index.newest():
            values, earlier = read_toml(self.config_layer()), SavedModel(self, start).config_layer()
            values |= {key: own for key, own in read_toml(earlier).items() if key in _OPTIMIZERS}
            self.write_texts({CONFIG_FILE: tomli_w.dumps(values)})
        return start

    def config_layer(self) -> Toml:
        """Return the latest command's settings, for `load_config`."""
        return Toml(self.read_text(CONFIG_FILE), str(self.config))

    def read_text(self, name: str) -> str:
        """Return the config or a schema, as the latest command wrote it."""
        if (text := self.index().texts.get(name)) is not None:
            return text
        try:
            return (self.path / name).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8 text")
            raise InputError(f"{self.path / name}: {cause}") from None

    def first_texts(self) -> dict[str, str]:
        """Return the texts to add before the schema changes, for checkpoints without their own."""
        index = self.index()
        if _FIRST + SCHEMA_FILE in index.texts:
            return {}
        if all(SavedModel(self, index.path(name)).texts for name in index.kept()):
            return {}
        return {_FIRST + name: self.read_text(name) for name in (CONFIG_FILE, SCHEMA_FILE)}

    def write_texts(self, texts: Mapping[str, str]) -> None:
        """Change the config and the schemas in one commit. One rank calls it, under the lock."""
        index = self.index()
        texts = {**index.texts, **texts}
        with storage.explained(f"write to {self.path}"):
            for name in (*texts, RUN_INDEX, self.metrics.name, self.set_aside.name):
                _replace_link(self.path / name)
            copies = {
                name: (self.path / name).read_bytes().decode()
                for name in texts
                if (self.path / name).is_file()
            }
        index.texts = texts
        index.previous_texts = {name: old for name, old in copies.items() if old != texts[name]}
        index.write()
        for name, text in texts.items():
            if copies.get(name) != text:
                storage.write_bytes(self.path / name, text.encode())
            storage.remove_leftovers(self.path / name)
        if index.previous_texts:
            index.previous_texts = {}
            index.write()

    def rewind_metrics(self, step: int) -> bytes:
        """Drop what was logged after `step`, which is about to be done again.

        It reads from the end, since a stream's file keeps growing, and returns the last record.
        """
        with self.metrics.open("ab+") as file:
            kept = end = file.seek(0, os.SEEK_END)
            if not end:
                return b""
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                while line := text[text.rfind(b"\n", 0, max(end - 1, 0)) + 1 : end]:
                    end -= len(line)
                    try:
                        if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                            break
                        kept = end
                    except (ValueError, KeyError, TypeError):
                        pass  # not our line, so not ours to drop
            file.truncate(kept)
        return line


def _replace_link(path: Path) -> None:
    """Put a copy in a link's place, so that writing to the run changes no file outside it."""
    if path.is_symlink() and not path.is_file():
        path.unlink()
    elif path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1):
        storage.remove(staged := path.with_name(f".{path.name}.copy"))
        shutil.copyfile(path, staged)
        storage.sync(staged)
        staged.replace(path)


class SavedModel:
    """One of a run's checkpoints, with the state, config and schema that were saved with it."""

    def __init__(self, folder: RunFolder, path: Path) -> None:
        self.folder, self.checkpoint = folder, path
        self.state, self.texts = RunState.read(path)

    def read_text(self, name: str) -> str:
        """Return the config or a schema. A checkpoint of Embedloom 0.1 has only its run's."""
        if name in self.texts:
            return self.texts[name]
        return self.folder.index().texts.get(_FIRST + name) or self.folder.read_text(name)

    def latest_settings(self) -> "RunFolder | SavedModel":
        """Return where the settings to go on with are: the latest command's, if they fit."""
        latest = self.folder.index().texts.get(SCHEMA_FILE)
        if latest is None or json.loads(latest) == json.loads(self.read_text(SCHEMA_FILE)):
            return self.folder
        return self  # A command changed the columns, and left no checkpoint to go on from.

    def config_layer(self) -> Toml:
        """Return the settings that the checkpoint was trained with, for `load_config`."""
        return Toml(self.read_text(CONFIG_FILE), str(self.folder.config))


def open_model(path: Path, *, best: bool = False) -> SavedModel:
    """Find the model that scores and exports come from.

    Args:
        path: A run, for its good model, or one of a run's checkpoints. Until a run has been
            evaluated, its newest checkpoint stands in.
        best: Take the best evaluation on the latest files, even of training that has not ended.

    Raises:
        InputError: There is no such model, or a file that it depends on is missing or altered.
    """
    folder = RunFolder.containing(path := fetched_run(path))
    index = folder.index()
    is_run = path.resolve() in (folder.path.resolve(), folder.checkpoints.resolve())
    newest = (is_run and index.newest()) or checkpoint.resolve(path)
    if best:
        chosen = SavedModel(folder, newest).state.best
        if chosen is None or chosen.checkpoint not in index.kept():
            raise InputError(f"{folder.path} has kept no best checkpoint: see train.keep_best")
        return SavedModel(folder, index.path(str(chosen.checkpoint)))
    return SavedModel(folder, index.path(index.good) if is_run and index.good else newest)
