"""A run's checkpoints: their names and order, which one is current, and which to keep."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Self

from embedloom import storage
from embedloom.checkpoint.background import pending_save, wait_for_save
from embedloom.checkpoint.delta import chain_of, link
from embedloom.checkpoint.format import MANIFEST, read_manifest
from embedloom.checkpoint.writer import deltas_on, remove_checkpoint
from embedloom.errors import InputError
from embedloom.storage import PathLike, explained

CHECKPOINTS = "checkpoints"
RUN_INDEX = "run.json"

_INDEX_VERSION = 1
_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})(?:-r([1-9]\d*))?")
_TEXT_NAME = re.compile(r"\w[\w.-]*")  # The run may be someone else's, and these are written.


def parse_name(name: str) -> tuple[int, int]:
    """Return the step and the revision in a checkpoint's name.

    >>> parse_name("step-00000012"), parse_name("step-00000012-r3")
    ((12, 0), (12, 3))
    """
    if not (match := _NAME.fullmatch(name)):
        raise ValueError(f"{name!r} is not the name of a checkpoint")
    return int(match[1]), int(match[2] or 0)


class History:
    """The checkpoints `step-00000100`, `step-00000200`, ... in one folder."""

    def __init__(self, folder: PathLike) -> None:
        storage.refuse_url(folder, "a History")
        self.folder = Path(folder)

    def path(self, step: int) -> Path:
        """Return the folder for that step's checkpoint, whether or not it has been saved."""
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Return the steps whose save finished, oldest first."""
        return sorted({parse_name(name)[0] for name in self._saved()})

    def newest(self) -> Path | None:
        """Return the folder of the last save that finished, if any did."""
        names = self._saved()
        return self.folder / names[-1] if names else None

    def base_for(self, step: int, max_deltas: int) -> Path | None:
        """Return the `since` for saving `step`, so that `max_deltas` deltas follow a full save."""
        wait_for_save()  # As the save that follows would.
        newest = self.newest()
        if newest is None or parse_name(newest.name)[0] >= step:
            return None
        return newest if can_be_base(newest, max_deltas) else None

    def prune(
        self, keep_last: int, keep_steps: Iterable[int] = (), every_hours: float | None = None
    ) -> None:
        """Remove the other checkpoints, and what killed saves left.

        A checkpoint that this process is writing in the background is left alone, and does not
        count yet. No other process may be saving here.

        Whatever a remaining delta rests on is kept too. So are the good and the newest checkpoint
        of a run that a training command wrote.

        Args:
            keep_last: How many of the newest to keep.
            keep_steps: Further steps to keep.
            every_hours: Also keep the oldest, and then one for every so many hours.

        Raises:
            InputError: `keep_last` is below 1, or a file cannot be removed.
        """
        if keep_last < 1:
            raise InputError(f"at least the last checkpoint must be kept, not {keep_last}")
        save = pending_save()
        in_use = {save.path, save.base} if save else set()
        spared = [name for name in self._begun() if (self.folder / name).resolve() in in_use]
        names, steps = self._saved(), set(keep_steps)
        chosen = [name for name in names if parse_name(name)[0] in steps or name in spared]
        if self.folder.name == CHECKPOINTS and (self.folder.parent / RUN_INDEX).exists():
            index = RunIndex.read(self.folder.parent)
            chosen += filter(None, [index.good, *index.accepted()[-1:]])
        self._keep_only(names, [*names[-keep_last:], *chosen], every_hours, spared)

    def _begun(self) -> list[str]:
        folders = (path for path in self.folder.glob("step-*") if path.is_dir())
        return sorted((path.name for path in folders if _NAME.fullmatch(path.name)), key=parse_name)

    def _saved(self) -> list[str]:
        return [name for name in self._begun() if (self.folder / name / MANIFEST).exists()]

    def _keep_only(
        self,
        names: list[str],
        kept: list[str],
        every_hours: float | None,
        spared: Iterable[str] = (),
    ) -> set[str]:
        """`names` are all the saved ones, oldest first. Returns those that are left."""
        if every_hours is not None:
            kept = [*kept, *self._spaced(names, timedelta(hours=every_hours))]
        with explained("remove an old checkpoint"):
            needed = self._with_bases(names, set(kept))
            going = {(self.folder / name).resolve() for name in names if name not in needed}
            for name in reversed(names):  # Deltas that are not part of the history count too.
                if name not in needed and deltas_on(self.folder / name) - going:
                    needed.add(name)
                    going.discard((self.folder / name).resolve())
            unfinished = set(self._begun()).difference(names, spared)
            # Newest first, so that a kill leaves no delta without its base.
            for name in [*unfinished, *reversed(names)]:
                if name not in needed and (self.folder / name).exists():
                    remove_checkpoint(self.folder / name)
        return needed

    def _with_bases(self, names: list[str], kept: set[str]) -> set[str]:
        name_at = {(self.folder / name).resolve(): name for name in names}
        needed: set[str] = set()
        for position, name in reversed(list(enumerate(names))):
            if name not in kept:
                continue
            needed.add(name)
            try:
                folders = [folder.resolve() for folder, _ in chain_of(self.folder / name)]
                needed.update(name_at[folder] for folder in folders if folder in name_at)
            except InputError:  # What it rests on is unknown, and the fault may pass.
                needed.update(names[:position])
        return needed

    def _spaced(self, names: list[str], gap: timedelta) -> Iterator[str]:
        last = None
        for name in names:
            try:
                created = read_manifest(self.folder / name).created
            except InputError:  # Its age is unknown, and that is no reason to stop a run.
                yield name
                continue
            if last is None or created - last >= gap:
                last = created
                yield name


def can_be_base(path: Path, max_deltas: int) -> bool:
    """Whether a delta on `path` has all its bases, and is at most number `max_deltas` in a row."""
    if max_deltas < 1:
        return False
    try:
        chain = chain_of(path)
        storage.verify_checksums(path, link(chain).files(), contents=False)
    except InputError:
        return False
    return len(chain) <= max_deltas


@dataclass
class RunIndex:
    """A run's `run.json`: all that changes about its checkpoints, which themselves never do.

    A whole checkpoint with a name that the run has yet to use counts as newer than those listed.
    That covers a kill before the file was rewritten, a checkpoint that was copied in, and a run
    without the file. One that was pruned and has been restored counts as older.
    """

    run: Path
    saved: list[str] = field(default_factory=list)
    """The checkpoints' names, in the order of saving."""
    rejected: list[str] = field(default_factory=list)
    """Those that diverged or were clearly worse. They are used only when asked for."""
    good: str | None = None
    """The one that scores and exports come from."""
    highest_step: int = -1
    revisions: int = 0
    """How many saves were at a step that the run had passed. No name is ever used twice."""
    texts: dict[str, str] = field(default_factory=dict)
    """The latest command's config and schema. The files of these names are copies."""
    previous_texts: dict[str, str] = field(default_factory=dict)
    """What the copies may still hold, if a kill came before they were rewritten."""
    unlisted: list[str] = field(default_factory=list)
    """The end of `saved`, which the file did not list. Not stored."""

    @classmethod
    def read(cls, run: Path) -> Self:
        """Read the index of the run in that folder, which may have none yet.

        Raises:
            InputError: The file was altered, or is missing although the order needs it.
        """
        path, index = run / RUN_INDEX, cls(run)
        # Listed first, so that a save that ends in between cannot look older than it is.
        found = History(run / CHECKPOINTS)._saved()
        if path.exists():
            fields = storage.read_sealed(path, "run", _INDEX_VERSION)
            try:
                index = cls(run, **{name: fields[name] for name in cls._stored()})
                for name in filter(None, [*index.saved, index.good]):
                    parse_name(name)
                if outside := [name for name in index.texts if not _TEXT_NAME.fullmatch(name)]:
                    raise ValueError(f"{outside[0]!r} is not a file that a run keeps")
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(f"{path} does not follow the format: {error!r}") from None
        elif any(parse_name(name)[1] for name in found):
            raise InputError(f"{path} is missing, and the order of the checkpoints with it")
        for name in found:
            step, revision = parse_name(name)
            if revision > index.revisions if revision else step > index.highest_step:
                index.unlisted.append(name)
        index.saved[:0] = [name for name in found if name not in (*index.saved, *index.unlisted)]
        if any(parse_name(name)[1] for name in index.unlisted):  # The run went back.
            index.unlisted.sort(key=lambda name: read_manifest(index.path(name)).created)
        for name in index.unlisted:
            index.add(name)
        return index

    @classmethod
    def _stored(cls) -> list[str]:
        return [own.name for own in dataclasses.fields(cls) if own.name not in ("run", "unlisted")]

    def write(self) -> None:
        """Replace the file in one step, and upload a run in S3. The caller holds its lock."""
        fields = {name: getattr(self, name) for name in self._stored()}
        storage.write_bytes(
            self.run / RUN_INDEX, storage.seal_fields("run", _INDEX_VERSION, fields)
        )
        storage.send_changes(self.run)

    def path(self, name: str) -> Path:
        """Return the folder of the checkpoint with that name."""
        return self.run / CHECKPOINTS / name

    def name_for(self, step: int) -> str:
        """Return the name that the next save at that step must take."""
        name = History(self.run).path(step).name
        return name if step > self.highest_step else f"{name}-r{self.revisions + 1}"

    def add(self, name: str) -> None:
        """Note a finished save."""
        step, revision = parse_name(name)
        self.saved.append(name)
        self.highest_step = max(self.highest_step, step)
        self.revisions = max(self.revisions, revision)

    def reject_after(self, name: str | None) -> None:
        """Reject what was saved after that checkpoint, or everything, except the good one."""
        later = self.saved[self.saved.index(name) + 1 :] if name in self.saved else self.saved
        self.rejected += [own for own in later if own not in (self.good, *self.rejected)]

    def accepted(self) -> list[str]:
        """Return the names of the checkpoints that were not rejected, oldest first."""
        return [name for name in self.saved if name not in self.rejected]

    def kept(self) -> list[str]:
        """Return the names of the checkpoints that are still there, oldest first."""
        return [name for name in self.saved if (self.path(name) / MANIFEST).exists()]

    def newest(self) -> Path | None:
        """Return the last checkpoint that was not rejected, if there is one.

        Raises:
            InputError: It has been removed. An older one must not stand in for it unnoticed.
        """
        names = self.accepted()
        if names and not (self.path(names[-1]) / MANIFEST).exists():
            raise InputError(
                f"{self.path(names[-1]) / MANIFEST} is missing, and it was the run's newest "
                "checkpoint. Restore it, name another checkpoint's folder, or train on from one "
                "with --resume-from STEP"
            )
        return self.path(names[-1]) if names else None

    def prune(self, keep_last: int, keep: Iterable[str | None], every_hours: float | None) -> None:
        """Remove all but the good checkpoint, the last ones and those named. Writes the index."""
        kept = [*self.accepted()[-keep_last:], *self.saved[-1:], *filter(None, [self.good, *keep])]
        self.write()  # What is about to go must no longer be the good one on the disk.
        left = History(self.run / CHECKPOINTS)._keep_only(self.saved, kept, every_hours)
        for name in left:  # A kill just after a save leaves its lock.
            storage.remove(self.path(name) / storage.LOCK_FILE)
        if not left.issuperset(self.saved):
            self.saved = [name for name in self.saved if name in left]
            self.rejected = [name for name in self.rejected if name in left]
            self.write()


def run_lock(checkpoint: Path) -> contextlib.AbstractContextManager[None]:
    """Return the lock of the run that a checkpoint's folder is in, if it is in one."""
    parent = checkpoint.resolve().parent
    if parent.name != CHECKPOINTS or not (parent.parent / RUN_INDEX).exists():
        return contextlib.nullcontext()
    busy = f"{parent.parent} is in use by a run that is still going"
    return storage.locked(parent.parent, busy=busy)


def find_run_damage(run: Path) -> list[str]:
    """Return a line for each fault in a run's index, or in its copies of the config and schema."""
    try:
        index = RunIndex.read(run)
        index.newest()
    except InputError as error:
        return [str(error)]
    return find_altered_copies(index)


def find_altered_copies(index: RunIndex) -> list[str]:
    """Return a line for each file that should repeat one of the index's texts, but does not."""
    faults = []
    for name, text in index.texts.items():
        path = index.run / name
        with explained("read the run"):
            copy = path.read_bytes() if path.is_file() else text.encode()
        if copy not in (text.encode(), index.previous_texts.get(name, text).encode()):
            faults.append(
                f"{path} was altered. Restore it, or delete it: the run has the original. "
                "To change a setting, use --set, or --config with a file outside the run"
            )
    return faults


def fetched_run(path: PathLike, *, beside: Path | None = None) -> Path:
    """As `storage.fetched`. For a folder in a run's checkpoints, the whole run is fetched.

    It first waits for a background save that may change what `path` holds.
    """
    folder = Path(path).parent if Path(path).name == MANIFEST else Path(path)
    wait_for_save(None if storage.is_url(path) else folder)
    run, inside = storage.split_url(path, CHECKPOINTS)
    return storage.fetched(run, beside=beside) / inside


def resolve(path: PathLike) -> Path:
    """Return the checkpoint that a path stands for.

    Args:
        path: A checkpoint's folder or manifest. Or a run's folder or its `checkpoints`, for the
            newest checkpoint that training did not reject. A URL is fetched.

    Raises:
        InputError: There is no such checkpoint.
    """
    path = fetched_run(path)
    with explained("read the checkpoint"):
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if path.name == MANIFEST and path.is_file():
            return path.parent
        if not path.is_dir():
            raise InputError(f"{path} is a file, and a checkpoint is a folder")
        if (path / MANIFEST).exists():
            return path
        index = RunIndex.read(path.parent if path.name == CHECKPOINTS else path)
        if newest := index.newest() if index.saved else History(path).newest():
            return newest
    if index.rejected:
        raise InputError(
            f"{path} has no good checkpoint: its training was rejected. To use the result anyway, "
            f"name {index.path(index.rejected[-1])}"
        )
    raise InputError(
        f"{path} holds no checkpoint: {MANIFEST} is missing, and no step's save has finished there"
    )
