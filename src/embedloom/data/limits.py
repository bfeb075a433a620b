"""Sizes beyond which a file is taken to be damaged. They keep memory bounded on any input."""

MAX_LINE_BYTES = 16 << 20
MAX_RECORD_BYTES = 64 << 20
MAX_LIST_IDS = 100_000
MAX_COLUMNS = 20_000

BLOCK_BYTES = 2 << 20
"""How much of a stream is read at a time."""


def chunk_rows(columns: int) -> int:
    """How many rows to decode at a time: enough to pay for the calls, few enough for the cache."""
    return max(256, min(16_384, (1 << 19) // max(columns, 1)))
