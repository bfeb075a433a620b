"""Deduplicates the ids of coming batches in the background.

A plan depends on the ids alone, and is used only for a lookup of exactly those ids. So it cannot
be stale, whatever happens to the tables or the batch in between.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from embedloom.errors import InputError
from embedloom.kernels.cpu.threads import work_alone
from embedloom.kernels.plans import Plan
from embedloom.nn.embedding import EmbeddingCollection
from embedloom.nn.module import TableModule
from embedloom.nn.parallel import Parallel
from embedloom.tables.keys import make_plan

Batch = TypeVar("Batch")
Work = list[tuple[TableModule, Any]]


def prefetch(
    loader: Iterable[Batch],
    model: Module,
    ids: Callable[[Batch], Mapping[str, Any]],
    *,
    depth: int = 2,
) -> "Prefetched[Batch]":
    """Deduplicate the ids of coming batches on other threads.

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
    coming: collections.deque[tuple[Batch, _Planner]] = collections.deque()
    try:
        while True:
            while failure is None and len(coming) <= depth:
                try:
                    batch = next(batches)
                    coming.append((batch, _Planner(work(batch))))
                except Exception as error:
                    failure = error
            if not coming:
                break
            batch, planner = coming[0]
            with planner.offered():
                yield batch
            coming.popleft()
    finally:
        for _, planner in coming:
            planner.join()
    if failure is not None and not isinstance(failure, StopIteration):
        raise failure


class _Planner(threading.Thread):
    """A thread for one batch, so that none outlives a loop that is left early."""

    def __init__(self, work: Work) -> None:
        super().__init__(name="embedloom-prefetch")
        self._work = [(module, ids, _in_callers_stream(module._device)) for module, ids in work]
        self._plans: list[tuple[TableModule, Plan]] = []
        self.start()

    def run(self) -> None:
        work_alone()
        for module, ids, stream in self._work:
            # The lookup itself will say what is wrong.
            with stream, contextlib.suppress(InputError):
                request = module._request_for(_moved(ids, module._device))
                plan = make_plan(
                    request.ids, request.id_bounds, request.needs_positions, request.world
                )
                self._plans.append((module, plan))

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        self.join()
        for module, plan in self._plans:
            module._prepared[id(plan)] = plan
        try:
            yield
        finally:
            for module, plan in self._plans:
                del module._prepared[id(plan)]


def _in_callers_stream(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type == "cpu":
        return contextlib.nullcontext()
    gpus = torch.get_device_module(device)
    return gpus.stream(gpus.current_stream(device))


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
