"""Replacing and removing the checkpoint in a folder, so that it is always whole or absent.

A save writes into a data folder of its own, which nothing refers to. Publishing its manifest is
the one step that changes which checkpoint the folder holds. A replaced save that a delta still
needs keeps its data folder, with its manifest inside. Deltas are looked for beside their base, and
one that is saved elsewhere leaves a note of its place in the base's folder.
"""

import contextlib
import os
import secrets
from pathlib import Path
from typing import Self

import xxhash

from embedloom import storage
from embedloom.checkpoint.format import MANIFEST, Manifest, encode_manifest, read_manifest
from embedloom.errors import InputError

_DATA_FOLDERS = "data-" + "[0-9a-f]" * 16
_REPLACED = "replaced.json"
_NOTE = "needed-by-"


class CheckpointWriter:
    """Locks a folder for a new checkpoint. Closing it removes what has not been committed.

    Writers of one folder take turns, so a check of the folder made after opening one holds.

    Attributes:
        root: The checkpoint's folder.
        id: The id that the new manifest must have.
        data: The folder for the new files, relative to `root`.

    Raises:
        InputError: `root` is a file, or holds the manifest of another program or a newer version.
    """

    def __init__(self, root: Path) -> None:
        if root.is_file():
            raise InputError(f"{root} is a file, and a checkpoint is a folder")
        self.root, self.id = root, secrets.token_hex(8)
        self.data = f"data-{self.id}"
        with contextlib.ExitStack() as stack:
            stack.enter_context(storage.locked(root, wait=True))
            self._remove_unused_data()
            stack.callback(self._clean_up)
            storage.make_folder(root / self.data)
            self.close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def commit(self, manifest: Manifest, *, sync: bool = True) -> None:
        """Make the folder hold this checkpoint, whose files must all be written.

        Without `sync` they must be on the disk too. Only a file's own host can see to that.
        """
        for path in (self.root / self.data).iterdir() if sync else ():
            storage.sync(path)
        staged = f"{self.data}/staged.json"
        storage.write_file(self.root, staged, [encode_manifest(manifest)])
        old = _readable_manifest(self.root / MANIFEST)
        if old and old.save_id != manifest.save_id and old.save_id in _needed_saves(self.root):
            storage.write_bytes(self.root / f"data-{old.id}" / _REPLACED, encode_manifest(old))
        storage.publish(self.root / staged, self.root / MANIFEST)

    def _clean_up(self) -> None:
        # This asks the disk and not a flag, since an interrupt can come just after the commit.
        with contextlib.suppress(OSError, InputError):
            self._remove_unused_data()

    def _remove_unused_data(self) -> None:
        """Free the space that failed, killed and replaced saves take."""
        root = self.root
        try:
            current = [read_manifest(root)] if (root / MANIFEST).exists() else []
        except storage.DamagedManifest:  # Which data it meant is not known, so only ours goes.
            storage.remove(root / self.data)
            return
        kept = list(current)
        if replaced := replaced_saves(root):
            needed = _needed_saves(root) - {save.save_id for save in current}
            kept += [save for save in replaced if save.save_id in needed]
        for folder in {*root.glob(_DATA_FOLDERS)} - {root / f"data-{save.id}" for save in kept}:
            with contextlib.suppress(OSError):  # NFS keeps a folder while a reader has a file open.
                storage.remove(folder / _REPLACED)
                storage.remove(folder)


def replaced_saves(root: Path) -> list[Manifest]:
    """Return the earlier checkpoints that the folder keeps because deltas need them."""
    return list(filter(None, map(_readable_manifest, root.glob(f"{_DATA_FOLDERS}/{_REPLACED}"))))


def remove_checkpoint(root: Path) -> None:
    """Remove a checkpoint, and its folder unless that holds files that are not ours."""
    if root.is_symlink():  # What it points to may belong to another run.
        storage.remove(root)
        return
    with storage.locked(root, wait=True):
        # The manifest goes first, so that a kill leaves no checkpoint rather than half of one.
        storage.remove(root / MANIFEST)
        storage.sync(root)
        for path in [*root.glob(_DATA_FOLDERS), *root.glob(f"{_NOTE}*")]:
            storage.remove(path)
    storage.remove_if_empty(root)


def note_delta(base: Path, root: Path, *, always: bool) -> None:
    """Let the checkpoint in `base` find the delta that is about to be saved in `root`.

    Unless `always`, a delta beside its base needs no note. In S3 no one looks there.
    """
    base, root = base.resolve(), root.resolve()
    if always or base.parent != root.parent:
        place = os.fsencode(os.path.relpath(root, base))
        with contextlib.suppress(InputError):  # A base may be read-only.
            storage.write_bytes(note := base / f"{_NOTE}{xxhash.xxh3_64_hexdigest(place)}", place)
            storage.send_file(note)


def deltas_on(root: Path) -> set[Path]:
    """Return the resolved folders of the deltas that were saved against a save in `root`."""
    own = {save.save_id for save in _saves_in(root)}
    return {folder.resolve() for folder, base_id in _known_deltas(root) if base_id in own}


def _needed_saves(root: Path) -> set[str]:
    return {base_id for _, base_id in _known_deltas(root)}


def _known_deltas(root: Path) -> list[tuple[Path, str]]:
    """Each delta beside `root` or noted in it, with the id of its base."""
    beside = [path.parent for path in root.resolve().parent.glob(f"*/{MANIFEST}")]
    noted = [root / os.fsdecode(note.read_bytes()) for note in root.glob(f"{_NOTE}*")]
    for folder in noted:
        storage.fetch_again(folder.resolve())
    return [
        (folder, save.base.id)
        for folder in (*beside, *noted)
        for save in _saves_in(folder)
        if save.base
    ]


def _saves_in(root: Path) -> list[Manifest]:
    current = _readable_manifest(root / MANIFEST)
    return [current, *replaced_saves(root)] if current else []


def _readable_manifest(path: Path) -> Manifest | None:
    try:
        return read_manifest(path.parent, path.name)
    except InputError:
        return None
