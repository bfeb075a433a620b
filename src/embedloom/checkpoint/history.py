"""A run's folder of checkpoints: which is the newest, and which are worth keeping."""

import re
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

from embedloom.checkpoint.delta import chain_of, link
from embedloom.checkpoint.format import MANIFEST, read_manifest
from embedloom.checkpoint.writer import remove_checkpoint
from embedloom.errors import InputError
from embedloom.storage import PathLike, explained, verify_checksums

_STEP_FOLDER = re.compile(r"step-(\d{8}|[1-9]\d{8,})")


class History:
    """The checkpoints `step-00000100`, `step-00000200`, ... in one folder."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)

    def path(self, step: int) -> Path:
        """The folder for that step's checkpoint, whether or not it has been saved."""
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """The steps whose save finished, oldest first."""
        return [step for step in self._begun() if (self.path(step) / MANIFEST).exists()]

    def newest(self) -> Path | None:
        """The folder of the last save that finished, if any did."""
        steps = self.steps()
        return self.path(steps[-1]) if steps else None

    def base_for(self, step: int, max_deltas: int) -> Path | None:
        """The `since` for saving `step`, so that `max_deltas` deltas follow each full save."""
        steps = self.steps()
        if max_deltas < 1 or not steps or steps[-1] >= step:
            return None
        newest = self.path(steps[-1])
        try:
            chain = chain_of(newest)
            verify_checksums(newest, link(chain).files(), contents=False)
        except InputError:
            return None
        return newest if len(chain) <= max_deltas else None

    def prune(
        self, keep_last: int, keep_steps: Iterable[int] = (), every_hours: float | None = None
    ) -> None:
        """Remove the other checkpoints, and what killed saves left. Call it between saves.

        `every_hours` keeps the oldest, and then each that is so much newer than the last so kept.
        What a kept delta rests on stays too.
        """
        if keep_last < 1:
            raise InputError(f"at least the last checkpoint must be kept, not {keep_last}")
        steps = self.steps()
        keep = {*steps[-keep_last:], *keep_steps}.intersection(steps)
        if every_hours is not None:
            keep.update(self._spaced(steps, timedelta(hours=every_hours)))
        with explained("remove an old checkpoint"):
            keep = self._with_bases(keep, steps)
            for step in reversed(self._begun()):  # A kill must not leave a delta without its base.
                if step not in keep:
                    remove_checkpoint(self.path(step))

    def _with_bases(self, kept: set[int], steps: list[int]) -> set[int]:
        step_at = {self.path(step).resolve(): step for step in steps}
        needed: set[int] = set()
        for step in sorted(kept, reverse=True):
            if step in needed:
                continue
            needed.add(step)
            try:
                folders = [folder.resolve() for folder, _ in chain_of(self.path(step))]
                needed.update(step_at[folder] for folder in folders if folder in step_at)
            except InputError:  # What it rests on is unknown, and the fault may pass.
                needed.update(earlier for earlier in steps if earlier < step)
        return needed

    def _begun(self) -> list[int]:
        folders = (path for path in self.folder.glob("step-*") if path.is_dir())
        return sorted(int(m[1]) for path in folders if (m := _STEP_FOLDER.fullmatch(path.name)))

    def _spaced(self, steps: list[int], gap: timedelta) -> Iterable[int]:
        last = None
        for step in steps:
            try:
                created = read_manifest(self.path(step)).created
            except InputError:  # Its age is unknown, and that is no reason to stop a run.
                yield step
                continue
            if last is None or created - last >= gap:
                last = created
                yield step


def resolve(path: PathLike) -> Path:
    """The checkpoint meant by its folder or manifest, a run's folder, or a run's `checkpoints`."""
    path = Path(path)
    with explained("read the checkpoint"):
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if path.name == MANIFEST and path.is_file():
            return path.parent
        if not path.is_dir():
            raise InputError(f"{path} is a file, and a checkpoint is a folder")
        if (path / MANIFEST).exists():
            return path
        if newest := History(path / "checkpoints").newest() or History(path).newest():
            return newest
    raise InputError(
        f"{path} holds no checkpoint: {MANIFEST} is missing, and no step's save has finished there"
    )
