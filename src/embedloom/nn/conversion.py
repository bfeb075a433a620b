"""Swaps torch's embedding modules for Embedloom's."""

import logging
from collections.abc import Iterable
from typing import Any, Unpack

import torch
from torch import nn

from embedloom.errors import InputError
from embedloom.kernels import BACKENDS
from embedloom.nn.embedding import Embedding, EmbeddingBag
from embedloom.nn.module import TableOptions, tables_of
from embedloom.tables import Table
from embedloom.tables.hash_table import ENCODINGS

TorchEmbedding = nn.Embedding | nn.EmbeddingBag

_BLOCK = 1 << 16
_ROOT_NAME = "embedding"
_log = logging.getLogger("embedloom")


def convert(
    model: nn.Module, names: Iterable[str] | None = None, **options: Unpack[TableOptions]
) -> nn.Module:
    """Replace the `nn.Embedding` and `nn.EmbeddingBag` modules of a model, keeping their rows.

    Rows 0 to N-1 become those keys, and any other id is a new key. A table is named by its
    module's path. Make the optimizers afterwards.

    Args:
        model: The model, which is changed in place.
        names: The paths of the modules to replace. By default, all.
        **options: The options of every new table.

    Returns:
        The model, or its replacement if it is itself an embedding module.

    Raises:
        InputError: If a module cannot be converted. The model is then left as it was.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    found = {path: module for path, module in modules.items() if isinstance(module, TorchEmbedding)}
    chosen = _choose(found, names)
    taken = tables_of(model)
    for path, module in chosen.items():
        if reason := _obstacle(module) or _tie(module, modules, chosen):
            raise InputError(f"cannot convert {path or _ROOT_NAME!r}: {reason}")
        if path in taken:
            raise InputError(f"cannot convert {path!r}: the model has a table of that name")

    tables: dict[torch.Tensor, Table] = {}
    swaps: dict[nn.Module, nn.Module] = {}
    for path, module in chosen.items():
        if module.weight not in tables:
            tables[module.weight] = _table_from(module, path or _ROOT_NAME, options)
        if module not in swaps:
            swaps[module] = _module_around(tables[module.weight], module)
    for path, module in chosen.items():
        if path:
            parent, _, child = path.rpartition(".")
            modules[parent].register_module(child, swaps[module])
    _report(chosen)
    return swaps.get(model, model)


def _choose(
    found: dict[str, TorchEmbedding], names: Iterable[str] | None
) -> dict[str, TorchEmbedding]:
    if names is None:
        return found
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in found]:
        raise InputError(f"{unknown[0]!r} is no embedding module of the model: {list(found)}")
    return {path: module for path, module in found.items() if module in [found[n] for n in names]}


def _obstacle(module: TorchEmbedding) -> str | None:
    base = nn.Embedding if isinstance(module, nn.Embedding) else nn.EmbeddingBag
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    reasons = {
        "max_norm is not supported": module.max_norm is not None,
        "scale_grad_by_freq is not supported": module.scale_grad_by_freq,
        "mode='max' is not supported": getattr(module, "mode", None) == "max",
        "its weight is computed, not stored": "weight" not in module._parameters,
        f"{type(module).__name__} has a forward of its own": type(module).forward != base.forward,
        "its hooks would be lost": any(hooks) or module._backward_pre_hooks,
        f"rows cannot be {module.weight.dtype}": module.weight.dtype not in ENCODINGS,
        f"its weight is on {module.weight.device}": module.weight.device.type not in BACKENDS,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _tie(
    module: TorchEmbedding, modules: dict[str, nn.Module], chosen: dict[str, TorchEmbedding]
) -> str | None:
    memory = module.weight.untyped_storage().data_ptr()
    for path, other in modules.items():
        if path in chosen and other.weight is module.weight:
            if other.padding_idx != module.padding_idx:
                return f"it shares its weight with {path!r}, which has another padding_idx"
            continue
        for name, tensor in other.named_parameters(path, recurse=False):
            if not nn.parameter.is_lazy(tensor) and memory == tensor.untyped_storage().data_ptr():
                return f"its weight is tied to {name!r}"
    return None


def _table_from(module: TorchEmbedding, name: str, options: TableOptions) -> Table:
    weight = module.weight.detach()
    own = {"dtype": weight.dtype, "device": weight.device, "padding_idx": module.padding_idx}
    settings: Any = own | options
    table = Table(module.embedding_dim, name=name, **settings)
    if table.limits.max_keys and table.limits.max_keys < len(weight):
        raise InputError(f"cannot convert {name!r}: its {len(weight):,} rows exceed max_keys")
    for keys in torch.arange(len(weight), device=weight.device).split(_BLOCK):
        table.assign(keys, weight[keys])
    table.anchor.data = table.anchor.to(weight.dtype)
    return table


def _module_around(table: Table, old: TorchEmbedding) -> nn.Module:
    new: Embedding | EmbeddingBag
    if isinstance(old, nn.Embedding):
        new = Embedding(table.dim, name=table.name)
    else:
        settings: Any = {"mode": old.mode, "include_last_offset": old.include_last_offset}
        new = EmbeddingBag(table.dim, name=table.name, **settings)
    new._use(table)
    return new.requires_grad_(old.weight.requires_grad).train(old.training)


def _report(chosen: dict[str, TorchEmbedding]) -> None:
    if not chosen:
        _log.warning("Embedloom found no nn.Embedding or nn.EmbeddingBag to convert.")
        return
    swapped = ", ".join(
        f"{path or _ROOT_NAME} ({module.num_embeddings:,} x {module.embedding_dim})"
        for path, module in chosen.items()
    )
    _log.warning(
        "Embedloom converted %s. Give the model to an optimizer from embedloom.optim as well. "
        "Momentum and weight decay are now lazy: they reach only the rows that a step touches.",
        swapped,
    )
