"""Replacing and removing the checkpoint in a folder, so that it is always whole or absent.

A save writes into a data folder of its own, which nothing refers to. Publishing its manifest is
the one step that changes which checkpoint the folder holds. A replaced save that a delta still
needs keeps its data folder, with its manifest inside.
"""

import contextlib
import secrets
from pathlib import Path
from typing import Self

from embedloom import storage
from embedloom.checkpoint.format import MANIFEST, Manifest, encode_manifest, read_manifest
from embedloom.errors import InputError

_DATA_FOLDERS = "data-" + "[0-9a-f]" * 16
_REPLACED = "replaced.json"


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

    def commit(self, manifest: Manifest) -> None:
        """Make the folder hold this checkpoint, whose files must all be written."""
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
    with storage.locked(root, wait=True):
        # The manifest goes first, so that a kill leaves no checkpoint rather than half of one.
        storage.remove(root / MANIFEST)
        storage.sync(root)
        for folder in list(root.glob(_DATA_FOLDERS)):
            storage.remove(folder)
    storage.remove_if_empty(root)


def _needed_saves(root: Path) -> set[str]:
    """The ids of the saves that the deltas in the folders beside `root` apply to."""
    parent = root.resolve().parent
    paths = *parent.glob(f"*/{MANIFEST}"), *parent.glob(f"*/{_DATA_FOLDERS}/{_REPLACED}")
    manifests = map(_readable_manifest, paths)
    return {manifest.base.id for manifest in manifests if manifest and manifest.base}


def _readable_manifest(path: Path) -> Manifest | None:
    try:
        return read_manifest(path.parent, path.name)
    except InputError:
        return None
