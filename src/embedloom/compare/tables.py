"""Compares stored tables by key, a few buckets at a time."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from embedloom.checkpoint.manifest import StoredColumns, StoredTable
from embedloom.checkpoint.mapped import Cursor
from embedloom.checkpoint.parts import TableReader
from embedloom.checkpoint.threads import in_threads
from embedloom.compare.findings import Finding, Place, compare_by_key, one_sided
from embedloom.compare.options import Options
from embedloom.storage import explained, verify_checksums
from embedloom.tables import NUM_BUCKETS

PIECE_BYTES = 16 << 20
"""Of each side at a time, where buckets are small enough."""
_MOST_THREADS = 4
"""Each maps a file of both sides, so this bounds the memory."""

_BOOKKEEPING = {"count", "last_seen"}
"""Columns that a table from another system lacks."""

Stored = tuple[Path, Mapping[str, StoredTable]]


def compare_tables(
    place: Place, test: Stored, golden: Stored, options: Options, notes: list[str]
) -> Iterator[Finding]:
    (test_root, ours), (golden_root, theirs) = test, golden
    for name in filter(options.wants_table, {**theirs, **ours}):
        where = dataclasses.replace(place, name=name)
        if name not in ours or name not in theirs:
            yield one_sided(where, in_test=name in ours)
            continue
        left_out = _BOOKKEEPING & (ours[name].columns.keys() ^ theirs[name].columns.keys())
        if left_out:
            notes.append("Counts and times were not compared: one side has none.")
        readers = (
            _reader(test_root, ours[name], left_out),
            _reader(golden_root, theirs[name], left_out),
        )
        yield from _compare(where, *readers, options)

        if like := ours[name].waiting or theirs[name].waiting:
            nothing = StoredColumns(like.columns, [])
            readers = (
                _reader(test_root, ours[name].waiting or nothing, set()),
                _reader(golden_root, theirs[name].waiting or nothing, set()),
            )
            for finding in _compare(where, *readers, options):
                finding.place = where.at(f"waiting.{finding.place.part}")
                yield finding


def _reader(root: Path, table: StoredColumns, left_out: set[str]) -> TableReader:
    names = [name for name in table.columns if name not in left_out]
    reader = TableReader(root, table, sorted(names, key=_BOOKKEEPING.__contains__))
    verify_checksums(root, reader.files(), contents=table.delta is not None)
    return reader


def _compare(
    place: Place, test: TableReader, golden: TableReader, options: Options
) -> list[Finding]:
    """A key is in the same bucket in any checkpoint, however many ranks wrote it."""
    nbytes = max(1, *(reader.table.num_keys * reader.row_bytes for reader in (test, golden)))
    pieces = _pieces([test.table, golden.table], max(1, PIECE_BYTES * NUM_BUCKETS // nbytes))
    threads = min(torch.get_num_threads(), _MOST_THREADS, math.ceil(nbytes / PIECE_BYTES))

    def compare_share(number: int) -> list[list[Finding]]:
        ours, theirs = Cursor(test), Cursor(golden)
        share = pieces[len(pieces) * number // threads : len(pieces) * (number + 1) // threads]
        return [compare_by_key(place, ours.read(b), theirs.read(b), options, {}) for b in share]

    with explained("read the checkpoint"):
        totals, *others = itertools.chain(*in_threads(compare_share, range(threads)))
    for findings in others:
        for total, finding in zip(totals, findings, strict=True):
            total.absorb(finding)
    return totals


def _pieces(tables: list[StoredColumns], most_buckets: int) -> list[range]:
    """Ranges of buckets. None crosses from one file to the next, unless the tables are small."""
    cuts = {*range(0, NUM_BUCKETS, most_buckets), NUM_BUCKETS}
    if most_buckets < NUM_BUCKETS:
        cuts |= {part.buckets.start for table in tables for part in table.parts}
    return [range(start, stop) for start, stop in itertools.pairwise(sorted(cuts))]
