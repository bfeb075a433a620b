"""A local copy of a folder in S3, for code that reads or writes a checkpoint or a run by path.

The objects are the folder's files under the same names, so `aws s3 sync` moves a run either way.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import xxhash

from embedloom.errors import InputError
from embedloom.storage import files
from embedloom.storage.checksums import is_sealed
from embedloom.storage.files import explained
from embedloom.storage.folders import files_under
from embedloom.storage.s3 import Missing, Object, S3Folder, cache_folder, in_threads

_READING = "reading"
_MOST_LISTINGS = 5
_SECONDS_KEPT = 24 * 3600


class Mirror:
    """A folder in S3 and its copy. Readers share a tree of copies, and each writer has its own.

    Attributes:
        remote: The folder in S3.
        name: The URL, without options.
        bucket_root: The local folder that stands for the bucket.
        root: The local folder that stands for the URL.
    """

    def __init__(self, remote: S3Folder, tree: Path) -> None:
        self.remote, self._tree, self.name = remote, tree, remote.name
        self.bucket_root = tree / "files" / remote.bucket_id
        self.root = self.bucket_root / remote.prefix
        self._sent: dict[str, tuple[int, ...]] = {}
        self._pushing = threading.Lock()

    @classmethod
    def of(cls, remote: S3Folder, writing: bool) -> Self:
        """Return the copy for readers, or for the folder's writer."""
        own = f"writing/{xxhash.xxh3_64_hexdigest(bytes(remote.root))}" if writing else _READING
        return cls(remote, cache_folder() / own)

    def sibling(self, remote: S3Folder) -> "Mirror":
        """Return the copy of another folder of the bucket, in the same tree."""
        if remote.bucket_id != self.remote.bucket_id:
            raise InputError(f"{remote.name} and {self.name} must be in the same bucket")
        return Mirror(remote, self._tree)

    def at(self, folder: Path) -> "Mirror":
        """Return the copy that lies at this path under `bucket_root`."""
        prefix = "/".join(folder.relative_to(self.bucket_root).parts)
        return Mirror(S3Folder(self.remote.client, self.remote.bucket, prefix), self._tree)

    def pull(self) -> bool:
        """Make the copy equal the folder in S3. Returns whether that has any file."""
        record = self._tree / "etags.json"
        with explained(f"keep a copy of {self.name}"), files.locked(self._tree, wait=True):
            etags = json.loads(record.read_bytes()) if record.exists() else {}
            objects = self.remote.objects()
            try:
                # A writer may be at work, and a listing is not a snapshot.
                for _ in range(_MOST_LISTINGS):
                    if not self._copy(objects, etags):
                        break
                    objects = self.remote.objects()
            finally:
                if self._tree.name == _READING:  # A writer would take that for a deletion.
                    self._drop_unused(etags)
                files.write_bytes(record, json.dumps(etags).encode())
        return bool(objects)

    def _copy(self, objects: dict[str, Object], etags: dict[str, tuple[str, float]]) -> bool:
        """Returns whether anything had to be downloaded."""
        present, stale = files_under(self.root), []
        _remove(self.root, present.keys() - objects.keys())
        for name, listed in objects.items():
            etag, _ = etags.pop(str(self.root / name), ("", 0))
            if etag == listed.etag and name in present and present[name].st_size == listed.size:
                etags[str(self.root / name)] = etag, time.time()
            else:
                stale.append(name)

        def download(name: str) -> None:
            with contextlib.suppress(Missing):
                self.remote.download(name, self.root / name)
                etags[str(self.root / name)] = objects[name].etag, time.time()

        in_threads(download, stale)
        return bool(stale)

    def _drop_unused(self, etags: dict[str, tuple[str, float]]) -> None:
        unused = [path for path, (_, used) in etags.items() if time.time() - used > _SECONDS_KEPT]
        _remove(self._tree, {os.path.relpath(path, self._tree) for path in unused})
        for path in unused:
            del etags[path]

    @contextlib.contextmanager
    def held(self, wait: bool, busy: str | None) -> Iterator[None]:
        """Lock the folder in S3, and have a fresh copy of it for the time of the block."""
        with self.remote.locked(wait=wait, busy=busy):
            try:
                with explained(f"keep a copy of {self.name}"):
                    files.remove(self._tree)  # A killed writer's.
                    files.make_folder(self.root)
                self.pull()
                self._sent = self._stamps()
                yield
            finally:
                with contextlib.suppress(OSError):
                    files.remove(self._tree)

    def push(self) -> None:
        """Upload what has changed, in an order that a kill may cut short anywhere.

        Files go first, then the manifests that list them from the innermost out, and then what was
        removed: its manifests first, the newest of them first.
        """
        with self._pushing:  # A save in the background pushes too.
            self._push()

    def _push(self) -> None:
        stamps = self._stamps()
        changed = [name for name, stamp in stamps.items() if self._sent.get(name) != stamp]
        with explained(f"write to {self.name}"):
            manifests = [name for name in changed if is_sealed(self.root / name)]

        def upload(name: str) -> None:
            self.remote.upload(self.root / name, name)
            self._sent[name] = stamps[name]

        if changed:
            self.remote.confirm_lock()
        in_threads(upload, set(changed).difference(manifests))
        for name in sorted(manifests, key=lambda name: (-name.count("/"), name)):
            self.remote.confirm_lock()
            upload(name)
        gone = sorted(self._sent.keys() - stamps.keys(), reverse=True)
        singly = [[name] for name in gone if name.endswith(".json")]
        for names in *singly, [name for name in gone if not name.endswith(".json")]:
            self.remote.delete(names)
        self._sent = stamps

    def _stamps(self) -> dict[str, tuple[int, ...]]:
        found = files_under(self.root).items()
        return {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in found}


def _remove(root: Path, names: set[str]) -> None:
    """Remove files, and the folders under `root` that this leaves empty."""
    for name in names:
        (root / name).unlink(missing_ok=True)
        for folder in Path(name).parents[:-1]:
            files.remove_if_empty(root / folder)
