"""Sources of rows: files, or a table in memory."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from embedloom.data.config import ReadConfig
from embedloom.data.formats import Hints
from embedloom.data.sources.base import DataSource, Split
from embedloom.data.sources.files import FileSource, Paths, find_files
from embedloom.data.sources.memory import MemorySource

__all__ = ["Data", "DataSource", "Paths", "Split", "find_files", "open_source"]


class ArrowStream(Protocol):
    """An Arrow table, or a pandas or Polars DataFrame."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Data = Paths | DataSource | ArrowStream | Mapping[str, Any]


def open_source(data: Data, config: ReadConfig | None = None) -> DataSource:
    """Returns an iterator of Arrow record batches over files or a table.

    Args:
        data: A file, folder, glob or URL, or a list of them; a DataFrame, an Arrow table or a
            dict of columns; or another source, whose rows are then read from the start.
        config: How to read text files, and whether to skip bad rows.

    Raises:
        InputError: There is no data there.
    """
    if isinstance(data, DataSource):
        return data.with_hints(Hints(config) if config else data.hints)
    hints = Hints(config or ReadConfig())
    if isinstance(data, str | os.PathLike | Sequence):
        return FileSource(find_files(data), hints)
    return MemorySource(data, hints)
