"""A stream's messages or rows as events: a user, an item and a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embedloom.data.batch import join_tables
from embedloom.data.chunks import Chunk
from embedloom.data.columns import Columns, WrongTypeError
from embedloom.data.feed import StreamReader
from embedloom.data.sources.stream import Stream
from embedloom.errors import InputError
from embedloom.retrieval.inputs.table import InputTable, InteractionsConfig, text_ids


class EventFeed(StreamReader[pa.Table]):
    """Gives tables of `user` and `key`, the item's `id`, and `seconds`. Bad rows are set aside.

    With `numeric`, an item must be a whole number: one text would turn every served id into text.
    """

    def __init__(
        self, stream: Stream, config: InteractionsConfig, set_aside: Path, numeric: bool
    ) -> None:
        super().__init__(stream, set_aside)
        self._config, self._numeric = config, numeric
        self._label: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"label": self._label}

    def load_state_dict(self, state: Mapping[str, Any], *, may_differ: bool = False) -> None:
        super().load_state_dict(state, may_differ=may_differ)
        self._label = state.get("label")

    def take(self, least: int, most: int) -> pa.Table | None:
        rows = super().take(least, most)
        rows = rows and rows.filter(rows["is_event"])
        return rows or None

    def _join(self, parts: list[pa.Table]) -> pa.Table:
        return join_tables(parts)

    def _encode(self, source: str, chunk: Chunk) -> tuple[pa.Table | None, Mapping[int, str]]:
        columns = Columns(chunk, {name: name for name in chunk.names})
        try:
            return self._events(columns), columns.faults
        except (InputError, WrongTypeError) as error:
            cause = str(error).removeprefix("the input: ")
            return None, dict.fromkeys(range(chunk.rows), f": {cause}") | columns.faults

    def _events(self, columns: Columns) -> pa.Table:
        chunk, config = columns.chunk, self._config
        table = InputTable(pa.table({n: chunk.arrow(n) for n in chunk.names}), config)
        item, label = table.require("item"), table.find_label()
        if label is None and config.label is None and self._label in chunk.names:
            label = self._label  # It is empty in a chunk that has no event.
        self._label = label or self._label
        found = {
            "user": columns.single_keys(table.require("user"), required=True),
            "key": columns.single_keys(item, required=True),
            "id": columns.raw(item),
            "seconds": np.full(chunk.rows, np.nan),
            "is_event": columns.numbers([label])[:, 0] > 0 if label else np.ones(chunk.rows, bool),
        }
        if self._numeric:
            is_text = text_ids(found["id"], found["key"]).to_numpy(zero_copy_only=False)
            columns.refuse(is_text, item, "the tree's items are whole numbers")
            found["id"] = found["key"]
        if config.time != "none" and (name := table.find("time")):
            seconds = columns.times(name, config.time_format).seconds()
            found["seconds"] = np.nan_to_num(seconds, nan=np.nan, posinf=np.nan)
        return pa.table(found)
