"""Checkpoints that are whole or absent, and that load on any number of ranks."""

from embedloom.checkpoint.background import PendingSave
from embedloom.checkpoint.history import History, resolve
from embedloom.checkpoint.inspecting import describe, read_state, read_table, verify
from embedloom.checkpoint.loading import load, warm_start
from embedloom.checkpoint.merging import merge
from embedloom.checkpoint.saving import async_save, save

__all__ = [
    "History",
    "PendingSave",
    "async_save",
    "describe",
    "load",
    "merge",
    "read_state",
    "read_table",
    "resolve",
    "save",
    "verify",
    "warm_start",
]
