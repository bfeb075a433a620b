"""Paths that may be URLs. Code above works on a local copy, which this keeps in step with S3.

Every function leaves a local path as it is.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from embedloom.errors import InputError
from embedloom.storage.files import PathLike, is_url
from embedloom.storage.folders import Folder

if TYPE_CHECKING:
    from embedloom.storage.mirrors import Mirror
    from embedloom.storage.s3 import S3Folder

_written: dict[Path, "Mirror"] = {}
"""The working copies that this process holds, by their folder."""
_read: dict[Path, "Mirror"] = {}
"""For each local folder that stands for a bucket, the last copy that was made in it."""


def split_url(path: PathLike, part: str) -> tuple[PathLike, str]:
    """Cut a URL before a part that is its last or the one before. Anything else stays whole.

    >>> split_url("s3://bucket/run/checkpoints/step-1?region=r", "checkpoints")
    ('s3://bucket/run?region=r', 'checkpoints/step-1')
    """
    pattern = rf"([^?]*[^?/:])/({re.escape(part)}(?:/[^/?]+)?)/?(\?.*)?"
    found = re.fullmatch(pattern, str(path)) if is_url(path) else None
    return (found[1] + (found[3] or ""), found[2]) if found else (path, "")


def open_folder(path: PathLike) -> Folder:
    """Return the folder at a path or an S3 URL, which need not exist.

    Raises:
        InputError: The URL is not S3's or holds a credential, or boto3 is not installed.
    """
    return _in_s3(path) if is_url(path) else Folder(Path(path))


def fetched(path: PathLike, *, beside: Path | None = None) -> Path:
    """Return a local folder to read, with what the URL holds now. Only changes are downloaded.

    Args:
        path: A folder's path or URL.
        beside: A working copy in the same bucket. The copy then lies relative to it as the URLs
            do, and is removed with it.

    Raises:
        InputError: There is nothing at the URL, or it cannot be read.
    """
    if not is_url(path):
        return Path(path)
    mirror = _written[beside].sibling(_in_s3(path)) if beside else _mirror(path, writing=False)
    if not mirror.pull():
        raise InputError(f"{mirror.name} does not exist")
    _read[mirror.bucket_root] = mirror
    return mirror.root


def fetch_again(folder: Path) -> None:
    """If a fetched folder refers to this other one, fetch that too."""
    if (mirror := _copy_around(folder)) and not any(
        map(folder.is_relative_to, [mirror.root, *_written])
    ):
        mirror.at(folder).pull()


def send_file(path: Path) -> None:
    """If a new file is in a folder that was only fetched, upload it. That needs no lock."""
    if (mirror := _copy_around(path)) and not any(map(path.is_relative_to, list(_written))):
        mirror.at(path.parent).remote.upload(path, path.name)


def _copy_around(path: Path) -> "Mirror | None":
    return next((own for root, own in list(_read.items()) if path.is_relative_to(root)), None)


def working_copy(path: PathLike) -> Path:
    """Return the folder that `mirrored` yields. It is the same in every process."""
    return _mirror(path, writing=True).root if is_url(path) else Path(path)


@contextlib.contextmanager
def mirrored(path: PathLike, *, wait: bool = False, busy: str | None = None) -> Iterator[Path]:
    """Lock a URL, and yield a local folder with its contents to write in.

    `send_changes` uploads what has changed, and so does the end of the block, even by an error:
    the code in it leaves a folder whole however it ends. The copy is then removed.

    Raises:
        InputError: Another writer holds the URL and `wait` is false, or S3 refuses.
    """
    if not is_url(path):
        yield Path(path)
        return
    mirror = _mirror(path, writing=True)
    with mirror.held(wait, busy):
        _written[mirror.root] = _read[mirror.bucket_root] = mirror
        try:
            yield mirror.root
        except BaseException as error:
            if isinstance(error, InputError):
                error.args = (str(error).replace(str(mirror.root), mirror.name),)
            with contextlib.suppress(InputError):  # The first error is the cause.
                mirror.push()
            raise
        else:
            mirror.push()
        finally:
            del _written[mirror.root]
            _read.pop(mirror.bucket_root, None)


def send_changes(folder: Path) -> None:
    """If the folder is a working copy of this process, upload its changes, manifests last."""
    if mirror := _written.get(folder):
        mirror.push()


def _mirror(url: PathLike, writing: bool) -> "Mirror":
    folder = _in_s3(url)
    from embedloom.storage.mirrors import Mirror

    return Mirror.of(folder, writing)


def _in_s3(url: PathLike) -> "S3Folder":
    if (scheme := str(url).partition(":")[0]).lower() != "s3":
        raise InputError(f"a model is kept in a folder or under s3://, not under {scheme}://")
    try:
        from embedloom.storage.s3 import S3Folder
    except ModuleNotFoundError:
        raise InputError("S3 needs boto3: pip install 'embedloom[s3]'") from None
    return S3Folder.at(str(url))
