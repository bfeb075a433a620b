"""A folder that appears whole or not at all, under a new name or in place of another."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from embedloom.checkpoint.files import explained, lock_folder, sync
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


@contextlib.contextmanager
def replaced_folder(out: Path) -> Iterator[Path]:
    """A name for the block to make a staged folder under, which then takes the place of `out`.

    That takes two renames, so readers call `finish_replacing` first. Files in `out` that the new
    folder lacks are not ours, and are carried over.
    """
    out, new, old = _names(out)
    _complete(out, new, old)
    shutil.rmtree(new, ignore_errors=True)
    yield new
    with explained(f"replace {out}"):
        if out.exists():
            out.rename(old)
        else:
            new.rename(out)
    _complete(out, new, old)


def finish_replacing(out: Path) -> None:
    """If a kill between the two renames has left no `out`, put the new folder there."""
    if not out.exists() and out.name:
        _complete(*_names(out))


def _names(out: Path) -> tuple[Path, Path, Path]:
    out = out.resolve()
    return out, out.with_name(f".{out.name}.new"), out.with_name(f".{out.name}.old")


def _complete(out: Path, new: Path, old: Path) -> None:
    if not old.exists():
        return
    # A reader may be doing the same.
    with explained(f"replace {out}"), contextlib.suppress(FileNotFoundError):
        if not out.exists():
            new.rename(out)
        for entry in old.iterdir():
            if not (out / entry.name).exists():
                entry.rename(out / entry.name)
        shutil.rmtree(old, ignore_errors=True)


def _check_vacant(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_dir() or any(out.iterdir()):
        raise InputError(f"{out} already exists, and an export replaces nothing: choose a new name")
    if out.is_mount() or out.samefile("."):
        raise InputError(f"{out} is in use as a mount or working folder: name a new folder in it")
