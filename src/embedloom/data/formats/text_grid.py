"""Lays Arrow's text columns side by side, as the CSV tokenizer does.

One kernel call then makes the keys of all of them, and fills its output row by row.
"""

import numpy as np
import pyarrow as pa

from embedloom.data.chunks import Chunk, Texts
from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.cpu.pointers import int32s, int64s, uint8s
from embedloom.keys.loads import as_bytes

_OFFSET_BYTES = {pa.string(): 4, pa.binary(): 4, pa.large_string(): 8, pa.large_binary(): 8}
_BLOCK_ROWS = 32


def join_texts(chunk: Chunk) -> None:
    """Gives the chunk's columns of texts, and of dictionaries of texts, one grid."""
    names, columns, parts, size = [], [], [], 0
    for name, array in chunk.arrays.items():
        is_coded = isinstance(array, pa.DictionaryArray)
        words = array.dictionary if is_coded else array
        if not (width := _OFFSET_BYTES.get(words.type)) or array.null_count == len(array):
            continue
        assert not is_coded or array.type.index_type == pa.int32()
        (validity, codes, *_), (_, offsets, data) = array.buffers(), words.buffers()
        bounds = np.frombuffer(offsets, f"i{width}", len(words) + 1, width * words.offset)
        low, high = int(bounds[0]), int(bounds[-1])
        names.append(name)
        parts.append(memoryview(data or b"")[low:high])
        where = offsets.address + width * words.offset, width, len(words) - 1, size - low
        present = validity.address if array.null_count else 0
        columns.append((*where, codes.address if is_coded else 0, present, array.offset))
        size += high - low
    if names:
        starts, ends = np.empty((2, chunk.rows, len(names)), np.int64)
        _find_spans(np.array(columns), starts, ends)
        texts = Texts(as_bytes(b"".join(parts)), starts, ends)
        chunk.grids |= {name: (texts, index) for index, name in enumerate(names)}


@kernel
def _find_spans(columns: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
    """Each column is what `join_texts` notes: the addresses of its buffers, 0 for one it lacks."""
    for block in range(0, len(starts), _BLOCK_ROWS):
        for column in range(len(columns)):
            own = columns[column]
            offsets, width, last, shift = own[0], own[1], own[2], own[3]
            codes, present, first = own[4], own[5], own[6]
            for row in range(block, min(block + _BLOCK_ROWS, len(starts))):
                at = first + row
                word = max(0, min(int32s(codes)[at], last)) if codes else row
                if width == 4:
                    start, end = int32s(offsets)[word], int32s(offsets)[word + 1]
                else:
                    start, end = int64s(offsets)[word], int64s(offsets)[word + 1]
                has_value = uint8s(present)[at >> 3] >> (at & 7) & 1 if present else 1
                starts[np.uint64(row), column] = start + shift
                ends[np.uint64(row), column] = start + shift + (end - start) * has_value
