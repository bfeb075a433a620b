"""LIBSVM and LIBFFM text: a label, and then `index:value` or `field:index:value` pairs."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data.chunks import Chunk
from embedloom.data.formats.streams import LineReader
from embedloom.data.limits import MAX_COLUMNS
from embedloom.data.names import natural_order, quoted
from embedloom.errors import InputError

_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_PAIR = rf"[\w.-]+:{_NUMBER}"
_TRIPLE = rf"[0-9]+:{_PAIR}"
_QUERY = "qid"


def is_libsvm(lines: list[str]) -> bool:
    """Returns whether a file's first lines are those of LIBSVM or LIBFFM."""
    rows = [words for line in lines if (words := line.partition("#")[0].split())]
    pairs = [words[bool(re.fullmatch(_NUMBER, words[0])) :] for words in rows]
    fitting = [all(re.fullmatch(f"{_PAIR}|{_TRIPLE}", word) for word in own) for own in pairs]
    # A header fits neither, and a lone column of times such as 12:30 has no labels.
    has_pairs = any(len(words) > 1 for words in rows) and 2 * sum(map(bool, pairs)) > len(rows)
    return has_pairs and fitting[0] and sum(fitting) > 0.9 * len(rows)


class LibsvmReader(LineReader):
    """Reads `label`, any `qid`, and `features` or each `field_N` as a map from ids to weights."""

    sparse = True

    def _inspect(self) -> list[str]:
        lines, numbers = self._rows(self._split(self._head()), 1)
        words = b" ".join(line.partition(b"#")[0] for line in lines[:100]).split()
        colons = [word.count(b":") for word in words]
        self._has_fields = colons.count(2) > colons.count(1)
        return self._decode(lines, numbers).names

    def _holds_row(self, line: bytes) -> bool:
        return line.lstrip()[:1] not in (b"", b"#")

    def _decode(self, lines: list[bytes], numbers: np.ndarray) -> Chunk:
        texts = pc.list_element(pc.split_pattern(self._strings(lines, numbers), "#"), 0)
        split = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts))
        words, rows = split.flatten(), pc.list_parent_indices(split).to_numpy()
        chunk = Chunk(len(lines), lambda row: f"line {numbers[row]}")

        def matching(pattern: str) -> np.ndarray:
            return pc.match_substring_regex(words, f"^(?:{pattern})$").to_numpy(False)

        def column(chosen: np.ndarray, values: pa.Array) -> pa.Array:
            places = np.full(len(lines), -1)
            places[rows[chosen]] = np.arange(len(values))
            return values.take(pa.array(places, mask=places < 0))

        is_label = np.diff(rows, prepend=-1).astype(bool) & matching("[^:]*")
        is_query = pc.starts_with(words, f"{_QUERY}:").to_numpy(False)
        is_pair = matching(_TRIPLE if self._has_fields else _PAIR) & ~is_query
        form = "field:index:value" if self._has_fields else "index:value"
        for word in np.flatnonzero(~(is_label | is_query | is_pair)).tolist():
            chunk.faults.setdefault(int(rows[word]), f"{quoted(words[word].as_py())} is not {form}")
        if is_label.any():
            labels = pc.ascii_ltrim(words.filter(is_label), "+")
            chunk.arrays["label"] = column(is_label, labels)
        if is_query.any():
            queries = pc.utf8_slice_codeunits(words.filter(is_query), len(_QUERY) + 1)
            chunk.arrays[_QUERY] = column(is_query, queries)
        chunk.arrays |= self._maps(words.filter(is_pair), rows[is_pair], len(lines))
        return chunk

    def _maps(self, pairs: pa.Array, rows: np.ndarray, count: int) -> dict[str, pa.Array]:
        """Returns the columns of features, given each pair with its row."""
        parts, first = pc.split_pattern(pairs, ":"), int(self._has_fields)
        ids = pc.list_element(parts, first)
        weights = pc.ascii_ltrim(pc.list_element(parts, first + 1), "+").cast(pa.float64())

        def as_map(chosen: np.ndarray) -> pa.Array:
            offsets = rows[chosen].searchsorted(np.arange(count + 1)).astype(np.int32)
            return pa.MapArray.from_arrays(offsets, ids.take(chosen), weights.take(chosen))

        if not self._has_fields:
            return {"features": as_map(np.arange(len(rows)))}
        fields = pc.list_element(parts, 0).dictionary_encode()
        if len(fields.dictionary) > MAX_COLUMNS:
            raise InputError(f"{self.name}: more than {MAX_COLUMNS:,} fields")
        codes = fields.indices.to_numpy()
        by_field = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum())
        names = [f"field_{field}" for field in fields.dictionary.to_pylist()]
        maps = dict(zip(names, map(as_map, by_field), strict=False))
        return {name: maps[name] for name in sorted(names, key=natural_order)}
