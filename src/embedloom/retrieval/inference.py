"""Batch retrieval from files to a file: `embedloom tree retrieve`."""

import contextlib
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embedloom.data import Paths, names
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.filters import Where
from embedloom.retrieval.inputs import (
    InputTable,
    InteractionsConfig,
    RequestReader,
    Requests,
    read_feature_table,
    read_item_list,
    seconds_of,
)
from embedloom.retrieval.retriever import Retriever
from embedloom.retrieval.tdm.beam_search import TopK
from embedloom.storage import atomic_file
from embedloom.training.devices import take_device
from embedloom.training.inference import open_output, predict_batches
from embedloom.training.settings import Toml, load_config, to_toml

log = logging.getLogger(__name__)

RESULT_COLUMNS = "recall_ids", "recall_scores"
_PROFILED_BATCHES = 4
# The training log's layout says nothing about this input, and rows are skipped only on request.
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
    allow: Paths | None = None,
    exclude: Paths | None = None,
    where: Where | None = None,
    now: str | None = None,
    keep: Sequence[str] = (),
    batch_size: int = 1024,
    overrides: Sequence[str] = (),
    profile: Path | None = None,
    children: int | None = None,
    show_inputs: bool = False,
) -> dict[str, Any]:
    """Write the top items of each user or request in `data`. With several ranks, all call it.

    Args:
        run: A tree's run, or its export.
        data: A log, lines of a user and items, or request rows with a history.
        out: The file to write.
        users: A file of user features. By default they are columns of `data`.
        top: As for `Retriever.retrieve`, like `beam`, `exclude_seen` and `where`.
        allow: A file of the only items that may be returned.
        exclude: A file of items to leave out.
        now: The time of the requests that have none of their own.
        keep: Input columns to write too.
        batch_size: Rows at a time, over all ranks.
        overrides: Settings of `[data]` or `device`, as `KEY=VALUE`.
        profile: Where to write a Chrome trace of the first batches.
        children: Refuse a tree whose nodes have another number of children.
        show_inputs: Log each parsed batch.

    Returns:
        What `tree retrieve --json` prints. `recall` is None unless the input has targets.

    Raises:
        InputError: If the input or an option is bad. `out` is then left as it was.
    """
    retriever, config = _open_model(run, overrides)
    listed = _item_keys(allow, config), _item_keys(exclude, config)
    query = retriever.query(top, beam, exclude_seen, *listed, where)
    moment = np.nan if now is None else seconds_of(pa.array([now]), config.time_format)[0]
    if query.allowed is not None:
        log.info("%s items pass the filters", f"{len(query.allowed.leaves):,}")
    catalogue, counts = retriever.export.catalogue, Counter[str]()
    if children not in (None, actual := catalogue.tree.children):
        raise InputError(f"--n_cluster is {children}, but the tree's nodes have {actual} children")

    def predict(batch: _RequestBatch) -> pa.Table:
        histories, features, targets, _, times, own_now = batch.requests
        if show_inputs:
            log.info("Parsed, with items as keys: %s", batch.requests)
        moments = moment if own_now is None else np.where(np.isnan(own_now), moment, own_now)
        found = retriever.search(histories, features, query, times, moments)
        keys = histories.flatten().to_numpy()
        counts.update(events=len(keys), unknown=int((retriever.known_items.find(keys) < 0).sum()))
        if targets is not None:
            leaves = catalogue.index.find(targets)[:, None]
            hits = int(((found.leaves == leaves) & (leaves >= 0)).sum())
            counts.update(targets=len(targets), hits=hits)
        end_batch()
        return _result_table(catalogue.ids, found)

    with open_output(out, data) as writer, _profiled(profile, retriever.device) as end_batch:
        reader = _open_input(retriever, data, users, keep, config)
        batches = _batches(reader, batch_size)
        result = predict_batches(batches, predict, writer, total=lambda: reader.total)
        if not result["rows"]:
            raise InputError(f"{reader.files.name}: there are no rows")
    counts = sum(world().all_gather_object(counts), Counter())
    unknown, events = counts["unknown"], counts["events"]
    if unknown:
        log.warning("%s", f"{unknown:,} of the {events:,} items in histories are not in the tree")
    return {
        "rows": result["rows"],
        "recall": counts["hits"] / counts["targets"] if counts["targets"] else None,
        "unknown_id_share": unknown / max(events, 1),
        "skipped_rows": reader.files.skipped_rows,
        "rows_per_second": result["rows_per_second"],
    }


def _open_model(run: Path, overrides: Sequence[str]) -> tuple[Retriever, InteractionsConfig]:
    if others := [text for text in overrides if not re.match(r"\s*(data\.|device\s*=)", text)]:
        raise InputError(f"retrieve takes only the keys of [data] and device, not {others[0]}")
    devices = [text for text in overrides if text.strip().startswith("device")]
    retriever = Retriever(run, device=take_device(load_config(RetrievalConfig, [], devices).device))
    saved = Toml(to_toml(retriever.export.config), str(run))
    return retriever, load_config(RetrievalConfig, [saved], [*_FRESH_SETTINGS, *overrides]).data


def _item_keys(path: Paths | None, config: InteractionsConfig) -> np.ndarray | None:
    return None if path is None else read_item_list(path, config)[0]


def _open_input(
    retriever: Retriever,
    data: Paths,
    users: Paths | None,
    keep: Sequence[str],
    config: InteractionsConfig,
) -> RequestReader:
    if taken := [name for name in keep if names.canonical(name) in RESULT_COLUMNS]:
        raise InputError(f"a column named {taken[0]} cannot be kept: the result has that name")
    files, schema = InputTable(data, config), retriever.export.users
    if users is not None and not schema.columns:
        log.warning("--users is left out: the model was trained without user features")
        users = None
    features = None if users is None else read_feature_table(users, "user", config, schema)
    return RequestReader(files, schema, features, keep, bool(retriever.export.config.model.times))


@dataclass(frozen=True)
class _RequestBatch:
    """Requests, as `predict_batches` takes them."""

    requests: Requests

    def __len__(self) -> int:
        return len(self.requests.histories)

    def __getitem__(self, rows: slice) -> "_RequestBatch":
        return _RequestBatch(self.requests.cut(rows.start, rows.stop))

    @property
    def kept(self) -> pa.Table | None:
        return pa.table(self.requests.kept) if self.requests.kept else None


def _batches(reader: RequestReader, size: int) -> Iterator[_RequestBatch]:
    for part in map(_RequestBatch, reader):
        for start in range(0, len(part), size):
            yield part[start : start + size]


def _result_table(item_ids: pa.Array, found: TopK) -> pa.Table:
    real = found.leaves >= 0
    bounds = np.append(0, real.sum(axis=1).cumsum()).astype(np.int32)
    ids, scores = item_ids.take(found.leaves[real]), found.scores[real]
    ids = ids.cast(pa.string()) if ids.type == pa.large_string() else ids
    return pa.table([pa.ListArray.from_arrays(bounds, v) for v in (ids, scores)], RESULT_COLUMNS)


@contextlib.contextmanager
def _profiled(path: Path | None, device: torch.device) -> Iterator[Callable[[], None]]:
    """Write a Chrome trace of rank 0's first batches. Yields a function to call after each."""
    if path is None or world().rank:
        yield lambda: None
        return
    activities = [torch.profiler.ProfilerActivity.CPU] if device.type == "cpu" else None
    profiler = torch.profiler.profile(activities=activities)
    left = reversed(range(_PROFILED_BATCHES))
    with contextlib.ExitStack() as running:
        running.enter_context(profiler)
        yield lambda: None if next(left, 0) else running.close()
    with atomic_file(path) as staged:
        profiler.export_chrome_trace(str(staged))
    log.info("The trace is in %s", path)
