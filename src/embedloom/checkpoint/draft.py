"""How a checkpoint comes to be whole or absent.

A save writes into a data folder of its own, which nothing refers to. Renaming its manifest into
place is the one step that changes which checkpoint the folder holds.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
from pathlib import Path

from embedloom.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    encode_manifest,
    read_manifest,
)
from embedloom.errors import InputError
from embedloom.storage import DamagedManifest, sync, write_file

_DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")


class Draft:
    """A checkpoint that is being written. `close` removes it, unless it has been committed."""

    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise InputError(f"{root} is a file, and a checkpoint is a folder")
        self.root = root
        self.id = secrets.token_hex(8)
        self.data = f"data-{self.id}"
        self._new_folders = [folder for folder in (root, *root.parents) if not folder.exists()]
        root.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(root, os.O_RDONLY)
        try:
            # Two saves to one folder take turns. Some network file systems have no such locks.
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_EX)
            _remove_unused_data(root)
            (root / self.data).mkdir()
        except BaseException:
            self.close()
            raise

    def commit(self, manifest: Manifest) -> None:
        written = write_file(self.root, f"{self.data}/{MANIFEST}", [encode_manifest(manifest)])
        sync(self.root / self.data)
        sync(self.root)
        (self.root / written.path).replace(self.root / MANIFEST)
        for folder in (self.root, *(folder.parent for folder in self._new_folders)):
            sync(folder)
        _remove_data(self.root, keep=self.data)

    def close(self) -> None:
        # Ask the disk and not a flag: an interrupt can come just after the rename.
        with contextlib.suppress(OSError, InputError):
            _remove_unused_data(self.root)
            for folder in self._new_folders:
                folder.rmdir()
        with contextlib.suppress(OSError):  # A forked child would otherwise hold on to it.
            fcntl.flock(self._lock, fcntl.LOCK_UN)
        os.close(self._lock)


def remove_checkpoint(root: Path) -> None:
    """The manifest goes first, so that a kill leaves no checkpoint rather than half of one."""
    (root / MANIFEST).unlink(missing_ok=True)
    sync(root)
    _remove_data(root, keep=None)
    with contextlib.suppress(OSError):  # Someone keeps files of their own there.
        root.rmdir()


def _remove_unused_data(root: Path) -> None:
    """Free the space that killed saves took. Refuses another program's or version's manifest."""
    if not (root / MANIFEST).exists():
        _remove_data(root, keep=None)
        return
    with contextlib.suppress(DamagedManifest):  # Which data it meant is not known: keep all.
        _remove_data(root, keep=f"data-{read_manifest(root).id}")


def _remove_data(root: Path, keep: str | None) -> None:
    for folder in root.iterdir():
        if folder.name != keep and _DATA_FOLDER.fullmatch(folder.name):
            shutil.rmtree(folder, ignore_errors=True)
