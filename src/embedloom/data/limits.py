"""The sizes that keep a reader's memory bounded on any input."""

# Input beyond these is refused.
MAX_LINE_BYTES = 16 << 20
MAX_RECORD_BYTES = 64 << 20
MAX_LIST_IDS = 100_000
MAX_COLUMNS = 20_000

BLOCK_BYTES = 2 << 20
"""How much of a stream is read at a time."""

CHUNK_BYTES = 8 << 20
"""About how much of a columnar file or a shuffle window is copied at a time."""


def chunk_rows(columns: int) -> int:
    """Returns how many rows to decode at a time: enough to pay for the calls, but cache-sized."""
    return max(256, min(16_384, (1 << 19) // max(columns, 1)))


def rows_per_chunk(rows: int, size: int) -> int:
    """Returns how many rows make up `CHUNK_BYTES`, given that `rows` rows take `size` bytes."""
    return max(1, CHUNK_BYTES * rows // max(size, 1))
