"""A folder of files that never change, and of a few small manifests that name them."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from embedloom.storage import files
from embedloom.storage.checksums import File
from embedloom.storage.files import explained

_STAGING = ".new"


class Folder:
    """Such a folder on a file system. `S3Folder` has the same methods for an object store.

    Names are relative to the folder, with `/`. Methods that change it need the lock. All raise
    `InputError` if the system refuses.

    Attributes:
        root: Where this machine reads the files, once they have been fetched.
        name: What messages call the folder.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.name = root, str(root)

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Keep other writers out, after waiting for the present one."""
        return files.locked(self.root, wait=True)

    def read(self, name: str) -> bytes | None:
        """Return a small file's present contents, or None if there is no such file."""
        with (
            explained(f"read {self.name}"),
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
        ):
            return (self.root / name).read_bytes()
        return None

    def write(self, name: str, data: bytes) -> None:
        """Replace a small file in one step."""
        files.write_bytes(self.root / name, data)

    def sizes(self) -> dict[str, int]:
        """Return the size of every file but the lock, by name."""
        with explained(f"read {self.name}"):
            return {name: stat.st_size for name, stat in files_under(self.root).items()}

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield an empty folder on this machine, for files that `add` will take."""
        staged = self.root / _STAGING
        with explained(f"write to {self.name}"):
            files.remove(staged)
            staged.mkdir(parents=True)
            try:
                yield staged
            finally:
                files.remove(staged)

    def add(self, staged: Path, name: str) -> None:
        """Make a staged folder's files durable, as those of the new subfolder `name`."""
        target = self.root / name
        with explained(f"write to {self.name}"):
            files.make_folder(target.parent)
            files.publish(staged, target)
            files.sync(target)

    def remove(self, names: Iterable[str]) -> None:
        """Remove files, and the subfolders that this leaves empty."""
        for name in names:
            with explained(f"remove from {self.name}"):
                (self.root / name).unlink(missing_ok=True)
            files.remove_if_empty((self.root / name).parent)

    def tidy(self) -> None:
        """Remove what killed writes left beside the files."""
        with explained(f"write to {self.name}"):
            for path in [self.root / _STAGING, *self.root.glob("**/.*.staging")]:
                files.remove(path)
            for folder in self.root.glob("*/*/"):
                files.remove_if_empty(folder)

    def fetch(self, wanted: Iterable[File]) -> None:
        """Have these files under `root`."""

    def forget(self, names: Iterable[str]) -> None:
        """Drop this machine's copies of files, if they are only copies."""

    def forget_others(self, names: Collection[str]) -> None:
        """As `forget`, for all other files that no process has fetched lately."""


def files_under(root: Path) -> dict[str, os.stat_result]:
    """Return the files in a folder and its subfolders, without locks and unfinished writes."""
    found = {}
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not is_transient(name)]
        for path in (Path(folder, name) for name in names if not is_transient(name)):
            with contextlib.suppress(FileNotFoundError):
                found[path.relative_to(root).as_posix()] = path.stat()
    return found


def is_transient(name: str) -> bool:
    """Whether a file or folder of this name is a lock or an unfinished write."""
    return name in (files.LOCK_FILE, _STAGING) or (name[:1] == "." and name.endswith(".staging"))
