"""A new folder that appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from embedloom.checkpoint.files import lock_folder, sync
from embedloom.errors import InputError


@contextlib.contextmanager
def staged_folder(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`, which takes that name if the block ends without an error.

    Its name is always the same, so the next attempt frees the space that a killed one took.
    """
    _check_vacant(out)
    target = out.resolve()
    draft = target.with_name(f".{target.name[:100]}.embedloom-draft")
    draft.mkdir(parents=True, exist_ok=True)
    lock = os.open(draft, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        lock_folder(lock, f"{out} is being written by another process")
        try:
            for leftover in draft.iterdir():
                leftover.unlink()
            yield draft
            sync(draft)
            draft.rename(target)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        sync(target.parent)
    finally:
        os.close(lock)


def _check_vacant(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_dir() or any(out.iterdir()):
        raise InputError(f"{out} already exists, and an export replaces nothing: choose a new name")
    if out.is_mount() or out.samefile("."):
        raise InputError(f"{out} is in use as a mount or working folder: name a new folder in it")
