"""The base of the modules that hold tables, and finding those in a model."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from embedloom.errors import InputError
from embedloom.kernels import checked_device
from embedloom.kernels.plans import Plan
from embedloom.nn.anchors import Anchors
from embedloom.nn.copies import CopiedTable, Original
from embedloom.nn.eager import eager
from embedloom.nn.fetching import fetch_rows
from embedloom.nn.lookup import Lookup, RecentLookups, is_recomputation
from embedloom.nn.requests import FeatureLayout, Request
from embedloom.nn.tracing import Handle, Shapes, is_traced, traced_lookup
from embedloom.nn.views import TableView
from embedloom.tables import FetchedRows, Table
from embedloom.tables.initializers import Initializer
from embedloom.tables.keys import make_plan
from embedloom.tables.lock import Lock

_COUNTERS = ("key", "count", "last_seen")
_REQUIRED = {*_COUNTERS, "weight", "clock"}
_STATE_NAMES = (
    *(*_COUNTERS, "weight", "clock", "now", "row_scale"),
    *(f"waiting_{name}" for name in _COUNTERS),
)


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


class TableModule(Module):
    """A module that holds tables. `prefixes` gives each one's place in the `state_dict`."""

    _must_train_to_learn = False
    """Whether a backward pass through a lookup in eval mode is an error, or leaves the rows out."""
    _copies: Sequence[CopiedTable] = ()

    def __init__(self, prefixes: dict[Table, str]) -> None:
        super().__init__()
        self._hold(prefixes)

    def _hold(self, prefixes: dict[Table, str]) -> None:
        self._layouts: dict[tuple[str, ...], FeatureLayout] = {}
        self._prepared: dict[int, tuple[FeatureLayout, Plan]] = {}
        self._fetched: list[tuple[Plan, FetchedRows]] = []
        """The rows of the next lookups, in their order, if `PlannedLookups` has fetched them."""
        self._recent = RecentLookups()
        self._with_state = True
        self.observers: list[Callable[[Lookup], None]] = []
        """Called with each lookup in training, while its rows can be read. For the recorder."""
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
        self._handle = Handle(self)

    @property
    def _device(self) -> torch.device:
        return next(iter(self._prefixes)).device

    @property
    def _shard(self) -> tuple[int, int]:
        backend = next(iter(self._prefixes)).backend
        return backend.rank, backend.world

    def _request_for(self, ids: Any) -> Request:
        """Return a request with the same ids as a call with this input, for planning ahead."""
        raise NotImplementedError

    def _request_of(self, input: Any) -> Request:
        """Return the request for what `_vectors` was given."""
        return self._request_for(input)

    def _shapes_of(self, input: Any) -> Shapes:
        """Return the shapes of the outputs for what `_vectors` was given, for a tracer."""
        raise NotImplementedError

    def _vectors(self, input: Any, read_only: bool, clicks: Tensor | None) -> Sequence[Tensor]:
        """Look up ids, a tuple of ids, offsets and weights, or such features by name."""
        if is_traced():
            return traced_lookup(self, input, self._shapes_of(input), read_only, clicks)
        return self._untraced(input, read_only, clicks)

    @eager
    def _untraced(self, input: Any, read_only: bool, clicks: Tensor | None) -> Sequence[Tensor]:
        return self._look_up(self._request_of(input), read_only, clicks)

    def _may_learn(self, read_only: bool) -> bool:
        return not read_only and (self.training or self._must_train_to_learn)

    def _plan(self, request: Request, backward: bool) -> Plan:
        for layout, plan in list(self._prepared.values()):
            is_routed_alike = plan.distinct.route is None or layout.tables == request.layout.tables
            if is_routed_alike and request.fits(plan) and (len(plan.positions) or not backward):
                return plan
        return make_plan(request.ids, request.id_bounds, backward, request.world)

    def _look_up(
        self,
        request: Request,
        read_only: bool,
        clicks: Tensor | None,
        run: Callable[[Lookup], Sequence[Tensor]] = Lookup.run,
    ) -> Sequence[Tensor]:
        if not read_only:
            for copied in self._copies:
                copied.check()
        tables = request.layout.tables
        training = self.training and not read_only
        learns = torch.is_grad_enabled() and self._may_learn(read_only)
        learning = [learns and table.anchor.requires_grad for table in tables]
        if DistributedDataParallel._active_ddp_module is not None and training and any(learning):
            _check_sharded(tables[0], DistributedDataParallel._active_ddp_module)
        plan, fetched = self._fetched.pop(0) if self._fetched else (None, None)
        if plan is None:
            plan = self._plan(request, backward=any(learning) and request.needs_positions)
        elif not request.fits(plan):
            raise RuntimeError(f"{tables[0].name!r} is asked for other ids than were planned")
        request.check()
        repeated = training and is_recomputation()
        with tables[0].lock:
            rows = self._recent.recall(request) if repeated else None
            if rows is None:
                counting = training and not repeated and not tables[0].backend.replaying
                if counting:
                    self._recent.preserve()
                rows = fetched or fetch_rows(request, plan, counting, clicks)
                if counting or not self.training:
                    request.layout.group.count_lookup(plan, rows.known, counting)
            lookup = Lookup(request, plan, rows, learning)
            lookup.in_eval = not training
            if training and not repeated:
                self._recent.remember(lookup)
                for observe in self.observers:
                    observe(lookup)
            outputs = run(lookup)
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
        finally:
            self._handle = Handle(self)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._with_state:
            for table, place in self._prefixes.items():
                destination.update({prefix + place + k: v for k, v in _read_state(table).items()})
            if self._shard[1] > 1 and hasattr(destination, "_metadata"):
                destination._metadata[prefix[:-1]]["shard"] = self._shard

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
        rank, world = local_metadata.get("shard", self._shard)
        if self._with_state and (rank, world) != self._shard:
            error_msgs.append(
                f"the state_dict has only the keys of rank {rank} of {world} for the tables "
                f"{list(self.tables)}: save and load a sharded model with el.save and el.load"
            )
            return
        given = {key: value for key, value in state_dict.items() if key.startswith(prefix)}
        for table, place in self._prefixes.items() if self._with_state else ():
            names = {prefix + place + name: name for name in _STATE_NAMES}
            found = {name: given.pop(key) for key, name in names.items() if key in given}
            missing = [key for key, name in names.items() if name in _REQUIRED - found.keys()]
            missing_keys += missing
            if not missing:
                try:
                    _write_state(table, found)
                except InputError as error:
                    error_msgs.append(str(error))
        unexpected_keys += given

    def __getstate__(self) -> dict[str, Any]:
        # A layout holds addresses, which a copy must not share.
        passing = {"_layouts": {}, "_recent": RecentLookups(), "observers": []}
        passing |= {"_prepared": {}, "_fetched": []}
        originals = {name: Original(table) for name, table in self.tables.items()}
        return super().__getstate__() | passing | {"_handle": None, "_copies": originals}

    def __setstate__(self, state: dict[str, Any]) -> None:
        originals = state.pop("_copies", {})
        super().__setstate__(state)
        self._handle = Handle(self)
        self._copies = [
            CopiedTable(table, original)
            for name, table in self.tables.items()
            if (original := originals.get(name)) and original() is not table
            if not (isinstance(table.anchor, TableView) or table.is_fallback or table.optimizers)
        ]


def _check_sharded(table: Table, ddp: DistributedDataParallel) -> None:
    if table.is_local and ddp.process_group.size() > 1:
        raise InputError(
            f"DistributedDataParallel does not average rows, so each rank would train its own "
            f"table {table.name!r}: write el.parallelize(model) in its place"
        )


def _follow(table: Table, convert: Callable[[Tensor], Tensor]) -> None:
    """Give a table the dtype and device that `.to()` would give its anchor."""
    try:
        anchor = convert(table.anchor.new_empty(0))
    except (AssertionError, RuntimeError) as error:
        if "CUDA" in str(error) or "NVIDIA" in str(error):
            checked_device("cuda")  # It names the cause, if there is no GPU to move to.
        raise
    if anchor.dtype != table.anchor.dtype and not table.counting:
        table.store_as(anchor.dtype)
        table.anchor.data = table.anchor.new_empty(0, dtype=anchor.dtype)
    if anchor.device != table.device:
        table.move_to(anchor.device)


def tables_of(model: Module) -> dict[str, Table]:
    """Return every table in `model`, by name.

    Raises:
        InputError: If two different tables have the same name.
    """
    tables: dict[str, Table] = {}
    paths: dict[str, str] = {}
    for path, module in model.named_modules():
        for name, table in module.tables.items() if isinstance(module, TableModule) else ():
            if tables.setdefault(name, table) is not table:
                raise InputError(
                    f"two tables are named {name!r}, in {paths[name]!r} and {path!r}: "
                    "rename one, or use one module in both places"
                )
            paths[name] = path
    return tables


def dense_state_dict(model: Module) -> dict[str, Any]:
    """Return `model.state_dict()` without the tables, which are then not copied."""
    with _without_tables(model):
        return model.state_dict()


def load_dense_state_dict(model: Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """Load what `dense_state_dict` returned, and leave the tables as they are."""
    with _without_tables(model):
        return model.load_state_dict(state, strict=strict)


@contextlib.contextmanager
def _without_tables(model: Module) -> Iterator[None]:
    modules = [module for module in model.modules() if isinstance(module, TableModule)]
    tied = [  # Such as an output layer that shares a converted table's weight.
        (module._parameters, name, parameter)
        for module in model.modules()
        if not isinstance(module, TableModule)
        for name, parameter in module._parameters.items()
        if isinstance(parameter, TableView)
    ]
    for module in modules:
        module._with_state = False
    for parameters, name, _ in tied:
        parameters[name] = None
    try:
        yield
    finally:
        for module in modules:
            module._with_state = True
        for parameters, name, parameter in tied:
            parameters[name] = parameter


def _read_state(table: Table) -> dict[str, Tensor]:
    """Return a table's part of a `state_dict`. For a sharded table, that is this rank's keys."""
    with table.lock:
        state = table.store.read() | {"clock": torch.tensor(table.clock)}
        if table.limits.ttl_seconds:
            state["now"] = torch.tensor(table.now)
        if table.row_scale is not None:
            state["row_scale"] = torch.tensor(table.row_scale, dtype=torch.float64, device="cpu")
        if table.waiting is not None:
            state |= {f"waiting_{name}": part for name, part in table.waiting.read().items()}
    return state


def _write_state(table: Table, state: dict[str, Tensor]) -> None:
    """Replace the table's rows. A sharded table takes the keys that it owns out of a whole one."""
    rows = _owned(table, {name: state[name] for name in (*_COUNTERS, "weight")})
    none = state["key"].new_empty(0)
    waiting = _owned(table, {name: state.get(f"waiting_{name}", none) for name in _COUNTERS})
    with table.lock:
        table.assignments += 1
        table.store.write(rows)
        table.discard_gradients()
        if table.waiting is not None:
            table.waiting.write(waiting)
        if table.row_scale is not None and "row_scale" in state:
            table.row_scale = tuple(state["row_scale"].tolist())
        table.restore_clocks(int(state["clock"]), int(state["now"]) if "now" in state else None)


def _owned(table: Table, columns: dict[str, Tensor]) -> dict[str, Tensor]:
    keys = columns["key"]
    if keys.dtype != torch.int64 or keys.dim() != 1 or len(keys.unique()) != len(keys):
        raise InputError(
            f"table {table.name!r}: the keys must be distinct int64 in one dimension. To average "
            "state_dicts that have the same keys, average only their floating-point entries"
        )
    for name, values in columns.items():
        shape = (len(keys), *table.store.columns[name].shape)
        if values.shape != shape:
            raise InputError(
                f"table {table.name!r}: {name} has shape {tuple(values.shape)}, expected {shape}"
            )
    if table.backend.world == 1:
        return columns
    mine = table.owns(keys)
    return {name: values[mine] for name, values in columns.items()}
