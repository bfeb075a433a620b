"""Compares stored tables by key, a few buckets at a time."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from embedloom.checkpoint.files import explained, require_whole
from embedloom.checkpoint.manifest import StoredColumns, StoredTable
from embedloom.checkpoint.parts import TableReader
from embedloom.compare.findings import Finding, Place, compare_by_key, one_sided
from embedloom.compare.options import Options
from embedloom.kernels.cpu.threads import work_alone
from embedloom.tables import NUM_BUCKETS, owned_buckets

PIECE_BYTES = 4 << 20
"""Of each side at a time, where buckets are small enough. It should stay in the cache."""
_MOST_BYTES = 64 << 20
"""Of each side, over all threads."""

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
    require_whole(root, reader.files())
    return reader


def _compare(
    place: Place, test: TableReader, golden: TableReader, options: Options
) -> list[Finding]:
    """A key is in the same bucket in any checkpoint, however many ranks wrote it."""
    nbytes = max(1, *(reader.table.num_keys * reader.row_bytes for reader in (test, golden)))
    pieces = min(NUM_BUCKETS, math.ceil(nbytes / PIECE_BYTES))
    threads = max(1, min(torch.get_num_threads(), _MOST_BYTES * pieces // nbytes))

    def compare_piece(number: int) -> list[Finding]:
        buckets = owned_buckets(number, pieces)
        return compare_by_key(place, _read(test, buckets), _read(golden, buckets), options, {})

    pool = ThreadPoolExecutor(threads, initializer=work_alone)
    try:
        with explained("read the checkpoint"):
            outcomes = pool.map(compare_piece, range(pieces))
            totals = next(outcomes)
            for findings in outcomes:
                for total, finding in zip(totals, findings, strict=True):
                    total.absorb(finding)
    finally:
        pool.shutdown(cancel_futures=True)
    return totals


def _read(reader: TableReader, buckets: range) -> dict[str, Tensor]:
    batches = list(dataclasses.replace(reader, buckets=buckets).batches())
    if len(batches) == 1:
        return batches[0]
    empty = {name: reader.table.columns[name].empty(0) for name in reader.columns}
    return {name: torch.cat([batch[name] for batch in (empty, *batches)]) for name in empty}
