"""What `Embedding`, `EmbeddingBag` and `EmbeddingCollection` share."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, TypedDict

import numpy as np
import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.kernels import checked_device
from embedloom.kernels.layout import NO_ROW
from embedloom.kernels.plans import NO_COUNTS, Plan, sizes_of
from embedloom.nn import state
from embedloom.nn.anchors import Anchors
from embedloom.nn.fallback import fetch_with_fallbacks
from embedloom.nn.lookup import Lookup, padding_mask
from embedloom.nn.repeats import RecentLookups, is_repeat
from embedloom.nn.requests import Request
from embedloom.tables import Table
from embedloom.tables.initializers import Initializer
from embedloom.tables.lock import Lock
from embedloom.tables.lookup import Rows
from embedloom.tables.planning import make_plan
from embedloom.tables.stats import note_lookup
from embedloom.tables.store import ENCODINGS


class TableOptions(TypedDict, total=False):
    """The keyword arguments of every table. docs/tables.md and docs/limits.md describe them."""

    seed: int
    init: Initializer
    dtype: torch.dtype
    padding_idx: int | None
    admit_after: int
    click_weight: int
    max_waiting: int
    max_keys: int | None
    when_full: Literal["lru", "lfu", "error"]
    ttl_steps: int | None
    ttl_seconds: int | None
    fallback: bool
    disk_folder: str | os.PathLike[str] | None
    memory_budget: int | None
    gpu_budget: int | None
    device: str | torch.device | None


class TableModule(torch.nn.Module):
    """A module that holds tables. `prefixes` gives each one's place in the `state_dict`."""

    def __init__(self, prefixes: dict[Table, str]) -> None:
        super().__init__()
        self._hold(prefixes)
        self._prepared: dict[int, Plan] = {}
        self._recent = RecentLookups()
        self._with_state = True
        self.observers: list[Callable[[Lookup], None]] = []
        """Called with each lookup in training, while its rows can be read. For the recorder."""

    def _hold(self, prefixes: dict[Table, str]) -> None:
        fallbacks = {t.fallback: f"{p}fallback." for t, p in prefixes.items() if t.fallback}
        self._prefixes = prefixes | fallbacks
        if len({table.device for table in prefixes}) > 1:
            raise InputError("the tables of one collection must be on one device")
        self.tables = {table.name: table for table in self._prefixes}
        lock = Lock()
        self._parameters = anchors = Anchors()
        anchors.tables = list(self._prefixes)
        for number, table in enumerate(anchors.tables):
            table.lock = lock
            anchors[f"anchor{number or ''}"] = table.anchor

    @property
    def _device(self) -> torch.device:
        return next(iter(self._prefixes)).device

    def _request_for(self, ids: Any) -> Request:
        """A request with the same ids as a call with this input, for planning ahead."""
        raise NotImplementedError

    def _plan(self, request: Request, backward: bool) -> Plan:
        for plan in list(self._prepared.values()):
            if request.fits(plan) and (len(plan.positions) or not backward):
                return plan
        return make_plan(request.ids, request.id_bounds, backward, request.world)

    def _look_up(
        self, request: Request, read_only: bool, clicks: Tensor | None
    ) -> Sequence[Tensor]:
        tables = request.layout.tables
        training = self.training and not read_only
        learns = training and torch.is_grad_enabled()
        learning = [learns and table.anchor.requires_grad for table in tables]
        plan = self._plan(request, backward=any(learning) and request.needs_positions)
        request.check()
        repeated = training and is_repeat()
        with tables[0].lock:
            rows = self._recent.recall(request) if repeated else None
            if rows is None:
                counting = training and not repeated and not tables[0].ranks.replaying
                if counting:
                    self._recent.preserve(_fetch)
                rows = _fetch(request, plan, counting, clicks)
                if counting or not self.training:
                    note_lookup(tables, plan, rows.known, counting)
            lookup = Lookup(request, plan, rows, learning)
            if training and not repeated:
                self._recent.remember(lookup)
                for observe in self.observers:
                    observe(lookup)
            outputs = lookup.run()
        dtype = tables[0].anchor.dtype
        return outputs if dtype == torch.float32 else [output.to(dtype) for output in outputs]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        tables = list(self.tables.values())
        home = self._device
        try:
            for table in tables:
                _follow(table, fn)
        except BaseException:
            for table in tables:  # One kernel serves them all, so they stay together.
                table.move_to(home)
            raise
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._with_state:
            for table, place in self._prefixes.items():
                destination.update({prefix + place + k: v for k, v in state.read(table).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {key: value for key, value in state_dict.items() if key.startswith(prefix)}
        for table, place in self._prefixes.items() if self._with_state else ():
            names = {prefix + place + name: name for name in state.NAMES}
            found = {name: given.pop(key) for key, name in names.items() if key in given}
            missing = [key for key, name in names.items() if name in state.REQUIRED - found.keys()]
            missing_keys += missing
            if not missing:
                try:
                    state.write(table, found)
                except InputError as error:
                    error_msgs.append(str(error))
        unexpected_keys += given

    def __getstate__(self) -> dict[str, Any]:
        passing = {"_recent": RecentLookups(), "_prepared": {}, "observers": []}
        return super().__getstate__() | passing


def _follow(table: Table, convert: Callable[[Tensor], Tensor]) -> None:
    """Give a table the dtype and device that `.to()` would give its anchor."""
    try:
        anchor = convert(table.anchor.detach())
    except (AssertionError, RuntimeError) as error:
        if "CUDA" in str(error) or "NVIDIA" in str(error):
            checked_device("cuda")  # It names the cause, if there is no GPU to move to.
        raise
    if anchor.dtype != table.anchor.dtype:
        stored = anchor.dtype if anchor.dtype in ENCODINGS else torch.float32
        with table.lock:
            if stored != table.dtype:
                table.store.convert(stored)
        table.anchor.data = table.anchor.to(anchor.dtype)
    if anchor.device != table.device:
        table.move_to(anchor.device)


def _fetch(
    request: Request, plan: Plan, counting: bool = False, clicks: Tensor | None = None
) -> Rows:
    tables, padding = request.layout.tables, padding_mask(request, plan.distinct)
    counts = _counts(request, plan, clicks, padding) if counting else NO_COUNTS
    wanted = replace(plan.distinct, counts=counts)
    if request.layout.has_fallback:
        rows = fetch_with_fallbacks(tables, wanted, plan.id_bounds, padding)
    else:
        rows = tables[0].ranks.fetch(tables, wanted)
    if padding is not None:
        rows.numbers.masked_fill_(padding, NO_ROW)
        rows.known.masked_fill_(padding, True)
    return rows


def _counts(request: Request, plan: Plan, clicks: Tensor | None, padding: Tensor | None) -> Tensor:
    counts = plan.distinct.counts
    if clicks is not None:
        weights = np.array([table.limits.click_weight for table in request.layout.tables])
        per_id = request.ops.ramps(weights, 0, sizes_of(plan.id_bounds), request.device)
        clicked = request.per_id(clicks.to(request.device) != 0)
        counts = counts.index_add(0, plan.inverse, per_id * clicked)
    return counts if padding is None else counts.masked_fill(padding, 0)
