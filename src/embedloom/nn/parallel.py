"""Spreads a model over the ranks of a job: tables by key, the rest by DDP."""

import contextlib
import os
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from embedloom.distributed.collectives import Group, new_group
from embedloom.distributed.job import init_process_group
from embedloom.distributed.resharding import check_same_tables, reshard
from embedloom.distributed.sharding import ShardedBackend
from embedloom.errors import InputError
from embedloom.nn.anchors import table_behind
from embedloom.nn.module import tables_of

_MARK = "_embedloom_parallel"


def parallelize(model: Module, **ddp_options: Any) -> "Parallel":
    """Shard the tables of `model` in place, and wrap it to average the dense gradients.

    Under `torchrun` it starts gloo, and NCCL for a model on a GPU, unless a process group exists.
    In a lone process it changes nothing.

    Args:
        model: The model, already on this rank's device.
        **ddp_options: Arguments for `DistributedDataParallel`.

    Returns:
        The module to call in place of `model`.

    Raises:
        InputError: If the model is parallel already, or the ranks' tables differ.
    """
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        init_process_group(nccl=any(parameter.is_cuda for parameter in model.parameters()))
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Parallel(model, None, None)
    backend = shard_tables(model, new_group())
    return Parallel(model, backend if backend.tables else None, _replicate(model, ddp_options))


def shard_tables(model: Module, group: Group, *, ordered: bool = False) -> ShardedBackend:
    """Shard the tables as `parallelize` does, for a loop that reduces dense gradients itself."""
    tables = list(tables_of(model).values())
    if is_parallel(model):
        raise InputError("the model is parallel already")
    if len(devices := sorted({str(table.device) for table in tables})) > 1:
        raise InputError(f"sharded tables must be on one device, not on {' and '.join(devices)}")
    check_same_tables(tables, group)
    if group.size > 1:
        reshard([store for table in tables for store in table.stores], group)
        # A new row must not depend on its rank, and the rows that were kept are the first rank's.
        for table, scale in zip(
            tables, group.all_gather_object([t.row_scale for t in tables])[0], strict=True
        ):
            if scale is not None:
                table.row_scale = scale
    setattr(model, _MARK, True)
    return ShardedBackend(tables, group, ordered)


def is_parallel(model: Module) -> bool:
    """Return whether the model, or a part of it, has been spread over ranks."""
    marked = any(_MARK in vars(module) for module in model.modules())
    return marked or any(not table.is_local for table in tables_of(model).values())


def _replicate(model: Module, options: dict[str, Any]) -> DistributedDataParallel | None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    anchors = {name for name, parameter in parameters.items() if table_behind(parameter)}
    if not any(p.requires_grad for name, p in parameters.items() if name not in anchors):
        return None
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(anchors))
    return DistributedDataParallel(model, **options)


class Parallel(Module):
    """What `parallelize` returns. It has the attributes and `state_dict` keys of `module`.

    A call is collective, in eval mode too. Within it, each rank may use whichever tables it likes.
    """

    def __init__(
        self, module: Module, backend: ShardedBackend | None, ddp: DistributedDataParallel | None
    ) -> None:
        super().__init__()
        self.module, self.training, self._backend = module, module.training, backend
        self._ddp: DistributedDataParallel | None
        vars(self)["_ddp"] = ddp  # Not as a child, which would list the parameters twice.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = (self.module if self._ddp is None else self._ddp)(*args, **kwargs)
        if self._backend is not None:
            self._backend.synchronize()
        return output

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Skip the averaging of dense gradients, as DDP does. Row gradients travel in the step."""
        return contextlib.nullcontext() if self._ddp is None else self._ddp.no_sync()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)
