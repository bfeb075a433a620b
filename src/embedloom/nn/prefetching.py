"""Deduplicates and routes the ids of coming batches in the background.

A plan depends on the ids alone, and is used only for a lookup of exactly those ids. So it cannot
be stale, whatever happens to the tables or the batch in between.
"""

import collections
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from embedloom.distributed.launch import usable_cores
from embedloom.errors import InputError
from embedloom.kernels.cpu.threads import work_alone
from embedloom.kernels.plans import Plan
from embedloom.nn.embedding import EmbeddingCollection
from embedloom.nn.module import TableModule
from embedloom.nn.parallel import Parallel
from embedloom.nn.requests import FeatureLayout
from embedloom.tables.keys import make_plan

Batch = TypeVar("Batch")
Work = list[tuple[TableModule, Any]]
Plans = list[tuple[TableModule, FeatureLayout, Plan]]

# With fewer, handing them to a thread takes longer than planning them.
_FEWEST_IDS = 1 << 16


def prefetch(
    loader: Iterable[Batch],
    model: Module,
    ids: Callable[[Batch], Mapping[str, Any]],
    *,
    depth: int = 2,
) -> "Prefetched[Batch]":
    """Deduplicate the ids of coming batches on another thread, and route them to their ranks.

    On the CPU it does so only where that saves time: for large batches, with a core to spare.

    Args:
        loader: The batches.
        model: The model that will look the ids up.
        ids: Returns the ids that the model will look up for a batch, by the name of a table, of a
            collection's feature, or of a module's path. A list stands for several lookups.
        depth: How many batches to plan ahead.

    Returns:
        An iterable of the loader's batches, unchanged.
    """
    if depth < 1:
        raise InputError(f"depth must be at least 1, not {depth}")
    names = _Names(model.module if isinstance(model, Parallel) else model)
    return Prefetched(loader, lambda batch: names.resolve(ids(batch)), depth)


class Prefetched(Generic[Batch]):
    """What `prefetch` returns. It can be iterated as often as its loader, and has its length."""

    def __init__(self, loader: Iterable[Batch], work: Callable[[Batch], Work], depth: int) -> None:
        self._loader, self._work, self._depth = loader, work, depth

    def __iter__(self) -> Iterator[Batch]:
        return _serve(self._loader, self._work, self._depth)

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))


def _serve(loader: Iterable[Batch], work: Callable[[Batch], Work], depth: int) -> Iterator[Batch]:
    # The loader runs on the caller's thread, where its errors and random draws belong.
    batches, failure = iter(loader), None
    coming: collections.deque[tuple[Batch, Future[Plans] | None]] = collections.deque()
    own_cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    with ThreadPoolExecutor(1, "embedloom-prefetch", work_alone) as planner:
        while True:
            while failure is None and len(coming) <= depth:
                try:
                    lookups = work(batch := next(batches))
                    coming.append((batch, _begin(planner, lookups, own_cores)))
                except Exception as error:
                    failure = error
            if not coming:
                break
            batch, planning = coming.popleft()
            with _offered(planning.result() if planning else []):
                yield batch
    if failure is not None and not isinstance(failure, StopIteration):
        raise failure


def _begin(planner: ThreadPoolExecutor, work: Work, cores: int) -> Future[Plans] | None:
    """Start to plan the lookups, unless they would be faster without."""
    gpus = {module._device for module, _ in work if module._device.type != "cpu"}
    if not gpus:
        if torch.get_num_threads() >= cores:
            return None
        leaves = tree_leaves([ids for _, ids in work])
        if sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor)) < _FEWEST_IDS:
            return None
    streams = {gpu: torch.get_device_module(gpu).current_stream(gpu) for gpu in gpus}
    return planner.submit(_plan, work, streams)


def _plan(work: Work, streams: Mapping[torch.device, Any]) -> Plans:
    plans = []
    for module, ids in work:
        device, in_stream = module._device, contextlib.nullcontext()
        if device in streams:
            gpus = torch.get_device_module(device)
            gpus.set_device(device)  # A new thread has GPU 0, and would open a context there.
            in_stream = gpus.stream(streams[device])
        with in_stream, contextlib.suppress(InputError):  # The lookup will say what is wrong.
            request = module._request_for(_moved(ids, device))
            plan = make_plan(request.ids, request.id_bounds, request.needs_positions, request.world)
            layout, keys = request.layout, plan.distinct
            keys.route = layout.tables[0].backend.route(layout.group, keys)
            plans.append((module, layout, plan))
    return plans


@contextlib.contextmanager
def _offered(plans: Plans) -> Iterator[None]:
    for module, layout, plan in plans:
        module._prepared[id(plan)] = layout, plan
    try:
        yield
    finally:
        for module, _, plan in plans:
            del module._prepared[id(plan)]


def _moved(ids: Any, device: torch.device) -> Any:
    """A loader's batches are mostly still on the host."""
    return ids if device.type == "cpu" else tree_map_only(Tensor, lambda t: t.to(device), ids)


class _Names:
    def __init__(self, model: Module) -> None:
        found = {p: m for p, m in model.named_modules() if isinstance(m, TableModule)}
        self._modules = dict(found)
        self._features: dict[str, TableModule] = {}
        for module in found.values():
            if isinstance(module, EmbeddingCollection):
                self._features |= dict.fromkeys(module.features, module)
            else:
                self._modules[next(iter(module.tables))] = module

    def resolve(self, named: Mapping[str, Any]) -> Work:
        work: Work = []
        features: dict[TableModule, dict[str, Any]] = {}
        for name, ids in named.items():
            if name in self._modules:
                work += [(self._modules[name], i) for i in (ids if type(ids) is list else [ids])]
            elif name in self._features:
                features.setdefault(self._features[name], {})[name] = ids
            else:
                known = [*self._modules, *self._features]
                raise InputError(f"prefetch was given ids for {name!r}, which is not among {known}")
        return [*work, *features.items()]
