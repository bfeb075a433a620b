"""One mapped file of tables, and reading several as layers: the newest that names a key decides.

Opening reads the header and nothing else. A block is checked against its checksum the first time
that it is needed, so no damaged byte is ever used.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from embedloom.checkpoint.export.layout import EncodedRows, ExportLayout
from embedloom.errors import InputError
from embedloom.kernels.plans import lengths_to_offsets
from embedloom.storage import File, FileReader, explained, verify_checksums

_BATCH_BYTES = 8 << 20
_TO_READ = "read the export"


class Layer:
    """A file of tables. Threads and forked processes may share it.

    Any method raises `InputError` if a part of the file that it needs is damaged.

    Args:
        path: The file.
        layout: What its manifest says of it. A table of dim 0 lists keys that were removed.
        xxh3: The checksum of the whole file, if it has one.

    Attributes:
        checked: Whether each block, numbered through all tables, has been found intact.
    """

    def __init__(self, path: Path, layout: ExportLayout, xxh3: str = "") -> None:
        self.path, self.layout, header = path, layout, layout.header
        self._listed = File(path.name, header.file_size, xxh3)
        verify_checksums(path.parent, [self._listed], contents=False)
        with explained(_TO_READ):
            # Passes over the whole file go through this and not the map, so they take no memory.
            self._file = FileReader(path)
            if self._file.read(0, len(header.encoded)) != header.encoded:
                raise InputError(f"{path} was altered, or is from another export")
            self._bytes = np.frombuffer(self._file.map(header.file_size), np.uint8)
        self._names = list(layout.shapes)
        self._starts = lengths_to_offsets([1 << s.block_bits for s in layout.shapes.values()])
        self._first_blocks = dict(zip(self._names, self._starts.tolist(), strict=False))
        self.checked = np.zeros(self._starts[-1], np.int64)

    def record(self, name: str, blocks_before: int) -> tuple[int, ...]:
        """Return a table's `EXPORTED_TABLE`, with this layer's blocks numbered from a number on."""
        shape, offsets = self.layout.shapes[name], self.layout.offsets[name]
        base, first_block = self._bytes.ctypes.data, self._first_blocks[name]
        return (
            base + offsets.directory,
            base + offsets.keys,
            base + offsets.rows if shape.dim else 0,
            shape.num_keys,
            self.layout.row_bytes[name],
            64 - shape.slot_bits,
            shape.slot_bits - shape.block_bits,
            blocks_before + first_block,
            self.checked.ctypes.data + 8 * first_block,
        )

    def rows_between(self, name: str, low: int, high: int) -> EncodedRows:
        """Return the rows whose hashes are from `low` to below `high`, in order of hash."""
        shape, offsets = self.layout.shapes[name], self.layout.offsets[name]
        first, last = (hashed >> (64 - shape.slot_bits) for hashed in (low, high - 1))
        blocks = np.arange(first // shape.slots_per_block, last // shape.slots_per_block + 1)
        self.check(self._first_blocks[name] + blocks)
        width, read = self.layout.row_bytes[name], self._file.read_into
        with explained(_TO_READ):
            start, stop = (self._word(offsets.directory + 8 * slot) for slot in (first, last + 1))
            keys, rows = np.empty(stop - start, np.int64), np.empty((stop - start, width), np.uint8)
            read(offsets.keys + 8 * start, keys.view(np.uint8).data)
            read(offsets.rows + width * start, rows.reshape(-1).data)
        found = EncodedRows.of(keys, rows)
        begin = found.hashes.searchsorted(np.uint64(low))
        end = found.hashes.searchsorted(np.uint64(high - 1), side="right")
        return EncodedRows(*(part[begin:end] for part in found))

    def verify(self) -> None:
        """Check now whatever has not been checked yet."""
        if self._listed.xxh3 and not self.checked.all():
            verify_checksums(self.path.parent, [self._listed])
            self.checked[:] = True
        self.check(np.flatnonzero(self.checked == 0))

    def check(self, blocks: np.ndarray) -> None:
        """Check these blocks, unless that has been done."""
        blocks = blocks[self.checked[blocks] == 0]
        numbers = self._starts.searchsorted(blocks, side="right") - 1
        own_blocks = blocks - self._starts[numbers]
        with explained(_TO_READ):
            for number, block in zip(numbers.tolist(), own_blocks.tolist(), strict=True):
                if not self._is_intact(name := self._names[number], block):
                    raise InputError(
                        f"{self.path} was altered: table {name!r} does not match its checksum"
                    )
        self.checked[blocks] = True

    def _is_intact(self, name: str, block: int) -> bool:
        shape, offsets = self.layout.shapes[name], self.layout.offsets[name]
        width, slots, read = self.layout.row_bytes[name], shape.slots_per_block, self._file.read
        directory = read(offsets.directory + 8 * slots * block, 8 * slots + 8)
        start, stop = (int.from_bytes(word, "little") for word in (directory[:8], directory[-8:]))
        if not start <= stop <= shape.num_keys:
            return False
        keys = read(offsets.keys + 8 * start, 8 * (stop - start))
        rows = read(offsets.rows + width * start, width * (stop - start))
        expected = self._word(offsets.checksums + 8 * block)
        return self.layout.checksum(directory, keys, rows) == expected

    def _word(self, offset: int) -> int:
        return int.from_bytes(self._file.read(offset, 8), "little")

    def __getstate__(self) -> None:
        raise TypeError(f"{self.path} is mapped and cannot be copied: open the export again")


def merged_between(
    layers: Sequence[Layer], name: str, row_bytes: int, low: int, high: int
) -> tuple[EncodedRows, EncodedRows]:
    """Read a range of hashes through layers, which come oldest first.

    Returns:
        The keys that have a row, and those that were removed last, both in order of hash.
    """
    pieces = [
        own.rows_between(name, low, high) for own in layers[::-1] if name in own.layout.shapes
    ]
    nothing = EncodedRows.joined([], 0)
    if len(pieces) == 1 and pieces[0].encoded.shape[1]:
        return pieces[0], nothing
    keys = EncodedRows.joined([own._replace(encoded=own.encoded[:, :0]) for own in pieces], 0)
    written = [own for own in pieces if own.encoded.shape[1]]
    has_row = np.repeat(
        np.array([own.encoded.shape[1] for own in pieces], bool), [len(own.keys) for own in pieces]
    )
    newest = np.unique(keys.hashes, return_index=True)[1]  # No two keys have the same hash.
    places = (has_row.cumsum() - 1)[newest[has_row[newest]]]
    return EncodedRows.joined(written, row_bytes).take(places), keys.take(newest[~has_row[newest]])


def merged_batches(
    layers: Sequence[Layer], name: str, row_bytes: int
) -> Iterator[tuple[EncodedRows, EncodedRows]]:
    """As `merged_between`, through the whole table, a few megabytes at a time."""
    num_keys = sum(own.layout.shapes[name].num_keys for own in layers if name in own.layout.shapes)
    step = 1 << (64 - (num_keys * (row_bytes + 16) // _BATCH_BYTES).bit_length())
    for low in range(0, 1 << 64, step):
        yield merged_between(layers, name, row_bytes, low, low + step)
