"""Showing the package's log to a person, from a command or a notebook."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Print what the package logs. Of other ranks than the first, print only what it cannot know.

    That is errors, and what is logged with `extra={"own": True}`.
    """
    log, handler = logging.getLogger("embedloom"), logging.StreamHandler(_Stderr())
    handler.setLevel(logging.INFO)
    if os.environ.get("RANK", "0") != "0":
        handler.addFilter(lambda record: record.levelno >= logging.ERROR or hasattr(record, "own"))
    callers_level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(callers_level)


class _Stderr:
    """Writes to the current `sys.stderr`, which a live progress bar replaces while it is up."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)
