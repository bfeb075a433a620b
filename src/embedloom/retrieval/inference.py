"""What `embedloom tree retrieve` does. If there are several ranks, all of them call it."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embedloom.data import Paths, names
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.export import TreeExport
from embedloom.retrieval.inputs import (
    InputTable,
    InteractionsConfig,
    RequestReader,
    Requests,
    read_feature_table,
)
from embedloom.retrieval.retriever import Retriever, beam_width
from embedloom.retrieval.tdm.beam_search import TopK
from embedloom.signals import StopRequest
from embedloom.training.devices import take_device
from embedloom.training.inference import open_output, synchronized
from embedloom.training.progress import Progress
from embedloom.training.run_folder import RunFolder
from embedloom.training.settings import load_config

log = logging.getLogger(__name__)

RESULT_COLUMNS = "recall_ids", "recall_scores"
_PROFILED_BATCHES = 4
# How the log of the fit was laid out says nothing about this input, and no row is lost unasked.
_FRESH_SETTINGS = ("data.layout=", "data.skip_bad_rows=false")


def retrieve(
    run: Path,
    data: Paths,
    out: Path,
    *,
    users: Paths | None = None,
    top: int = 200,
    beam: int | None = None,
    exclude_seen: bool = False,
    keep: Sequence[str] = (),
    batch_size: int = 1024,
    overrides: Sequence[str] = (),
    profile: Path | None = None,
    children: int | None = None,
    show_inputs: bool = False,
) -> dict[str, Any]:
    """`children` is what the caller believes the tree to have."""
    beam, export = beam_width(top, beam), TreeExport.open(run)
    config = _config(export, overrides)
    retriever = Retriever(run, device=take_device(config.device))
    if children not in (None, actual := export.catalogue.tree.children):
        raise InputError(f"--n_cluster is {children}, but the tree's nodes have {actual} children")
    reader = _open_input(retriever, data, users, keep, config.data, out)
    catalogue, rows, hits, events, unknown = export.catalogue, 0, None, 0, 0
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(open_output(out, data))
        stop = stack.enter_context(StopRequest())
        progress = stack.enter_context(contextlib.closing(Progress("{:,} rows", delay=5)))
        end_batch = stack.enter_context(_profiled(profile, retriever.device))
        batches, started = _batches(reader, batch_size), time.perf_counter()
        for batch in synchronized(batches, stop):
            if show_inputs:
                log.info("Parsed, with items as keys: %s", batch)
            count = len(batch.histories)
            own = batch.cut(*(count * (world().rank + i) // world().size for i in (0, 1)))
            found = retriever.search(own.histories, own.features, top, beam, exclude_seen)
            found = TopK.concat(list(world().broadcast_each(found)), found.leaves.shape[1])
            if writer:
                results = dict(
                    zip(RESULT_COLUMNS, _result_lists(catalogue.ids, found), strict=True)
                )
                writer.write(pa.table(batch.kept | results))
            if batch.targets is not None:
                targets = catalogue.index.find(batch.targets)[:, None]
                hits = (hits or 0) + int(((found.leaves == targets) & (targets >= 0)).sum())
            keys = batch.histories.flatten().to_numpy()
            events += len(keys)
            unknown += int((retriever.known_items.find(keys) < 0).sum())
            rows += count
            progress.update(rows, total=reader.total)
            end_batch()
        if not rows:
            raise InputError(f"{reader.files.name}: there are no rows")
    if unknown:
        log.warning("%s", f"{unknown:,} of the {events:,} items in histories are not in the tree")
    return {
        "rows": rows,
        "recall": None if hits is None else hits / rows,
        "unknown_id_share": unknown / max(events, 1),
        "skipped_rows": reader.files.skipped_rows,
        "rows_per_second": rows / (time.perf_counter() - started),
    }


def _result_lists(item_ids: pa.Array, found: TopK) -> tuple[pa.Array, pa.Array]:
    """Each user's list of ids, and list of scores."""
    real = found.leaves >= 0
    bounds = np.append(0, real.sum(axis=1).cumsum()).astype(np.int32)
    ids, scores = item_ids.take(found.leaves[real]), found.scores[real]
    ids = ids.cast(pa.string()) if ids.type == pa.large_string() else ids
    return pa.ListArray.from_arrays(bounds, ids), pa.ListArray.from_arrays(bounds, scores)


def _config(export: TreeExport, overrides: Sequence[str]) -> RetrievalConfig:
    if others := [text for text in overrides if not re.match(r"\s*(data\.|device\s*=)", text)]:
        raise InputError(f"retrieve takes only the keys of [data] and device, not {others[0]}")
    saved = RunFolder(export.weights.root).config
    return load_config(RetrievalConfig, [saved], [*_FRESH_SETTINGS, *overrides])


def _open_input(
    retriever: Retriever,
    data: Paths,
    users: Paths | None,
    keep: Sequence[str],
    config: InteractionsConfig,
    out: Path,
) -> RequestReader:
    if taken := [name for name in keep if names.canonical(name) in RESULT_COLUMNS]:
        raise InputError(f"a column named {taken[0]} cannot be kept: the result has that name")
    export = retriever.export
    files = InputTable(data, config)
    if users is not None and not export.users.columns:
        log.warning("--users is left out: the model was trained without user features")
        users = None
    described = None if users is None else read_feature_table(users, "user", config, export.users)
    return RequestReader(files, export.users, described, keep)


def _batches(reader: RequestReader, size: int) -> Iterator[Requests]:
    for part in reader:
        for start in range(0, len(part.histories), size):
            yield part.cut(start, start + size)


@contextlib.contextmanager
def _profiled(path: Path | None, device: torch.device) -> Iterator[Callable[[], None]]:
    """A Chrome trace of rank 0's first batches. The function that it gives ends a batch."""
    if path is None or world().rank:
        yield lambda: None
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    activities = [torch.profiler.ProfilerActivity.CPU] if device.type == "cpu" else None
    profiler = torch.profiler.profile(activities=activities)
    left = reversed(range(_PROFILED_BATCHES))
    with contextlib.ExitStack() as running:
        running.enter_context(profiler)
        yield lambda: None if next(left, 0) else running.close()
    profiler.export_chrome_trace(str(path))
    log.info("The trace is in %s", path)
