"""Swaps torch's embedding modules for Embedloom's."""

import logging
from collections.abc import Iterable
from typing import Any, Unpack

import torch
from torch import nn

from embedloom.errors import InputError
from embedloom.kernels import BACKENDS
from embedloom.nn.converted import UNSUPPORTED, convert_module
from embedloom.nn.module import TableModule, TableOptions, tables_of
from embedloom.nn.views import TableView
from embedloom.nn.weight import adopt, checked_rows, copy_tied_weights, prepare_load, write_rows
from embedloom.tables import Table
from embedloom.tables.hash_table import ENCODINGS

TorchEmbedding = nn.Embedding | nn.EmbeddingBag

_ROOT_NAME = "embedding"
_log = logging.getLogger("embedloom")


def convert(
    model: nn.Module, names: Iterable[str] | None = None, **options: Unpack[TableOptions]
) -> nn.Module:
    """Turn the `nn.Embedding` and `nn.EmbeddingBag` modules of a model into tables, in place.

    Rows 0 to N-1 become those keys, and stay the module's `weight`. Any other id is a new key,
    whose row starts on the scale of those. A table is named by its module's path.

    Args:
        model: The model, or an embedding module.
        names: The paths of the modules to convert. By default, all.
        **options: The options of every new table.

    Returns:
        The model.

    Raises:
        InputError: If a module cannot be converted. The model is then left as it was.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    found = {
        path: module
        for path, module in modules.items()
        if isinstance(module, TorchEmbedding) and not isinstance(module, TableModule)
    }
    chosen = _choose(found, names)
    taken = tables_of(model)
    for path, module in chosen.items():
        if reason := _obstacle(module) or _tie(module, modules, chosen):
            raise InputError(f"cannot convert {path or _ROOT_NAME!r}: {reason}")
        if path in taken:
            raise InputError(f"cannot convert {path!r}: the model has a table of that name")

    tables: dict[torch.Tensor, Table] = {}
    for path, module in chosen.items():
        if module.weight not in tables:
            tables[module.weight] = _table_from(module, path or _ROOT_NAME, options)
    users = {module: module.weight for module in chosen.values()}
    for weight, table in tables.items():
        adopt(table, weight)
        vars(weight)["has_several_users"] = sum(weight is other for other in users.values()) > 1
    for module, weight in users.items():
        convert_module(module, tables[weight])
    if chosen:
        model.register_state_dict_post_hook(copy_tied_weights)
        model.register_load_state_dict_pre_hook(prepare_load)
    _report(chosen)
    return model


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
    weight = module.weight
    has_more = len(module._parameters) > 1 or module._buffers or module._modules
    reasons = {
        **{
            f"{name} is not supported": getattr(module, name) != off
            for name, off in UNSUPPORTED.items()
        },
        "mode='max' is not supported": getattr(module, "mode", None) == "max",
        "its weight is computed, not stored": "weight" not in module._parameters,
        f"{type(module).__name__} has a forward of its own": type(module).forward != base.forward,
        "it has parameters, buffers or modules besides its weight": has_more,
        "its weight is another table's": isinstance(weight, TableView),
        "add the hooks of its weight afterwards": (
            weight._backward_hooks or weight._post_accumulate_grad_hooks
        ),
        f"rows cannot be {weight.dtype}": weight.dtype not in ENCODINGS,
        f"its weight is on {weight.device}": weight.device.type not in BACKENDS,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _tie(
    module: TorchEmbedding, modules: dict[str, nn.Module], chosen: dict[str, TorchEmbedding]
) -> str | None:
    """Whatever holds the weight itself follows it into the table. Another view of it would not."""
    memory = module.weight.untyped_storage().data_ptr()
    for path, other in modules.items():
        if path in chosen and other.weight is module.weight:
            if other.padding_idx != module.padding_idx:
                return f"it shares its weight with {path!r}, which has another padding_idx"
            continue
        own = (
            *other.named_parameters(path, recurse=False),
            *other.named_buffers(path, recurse=False),
        )
        for name, tensor in own:
            has_memory = not (nn.parameter.is_lazy(tensor) or isinstance(tensor, TableView))
            if tensor is module.weight or not has_memory or tensor.layout != torch.strided:
                continue
            if memory and memory == tensor.untyped_storage().data_ptr():
                return f"{name!r} shares its memory: set that to the weight itself"
    return None


def _table_from(module: TorchEmbedding, name: str, options: TableOptions) -> Table:
    weight = module.weight.detach()
    own = {"dtype": weight.dtype, "device": weight.device, "padding_idx": module.padding_idx}
    settings: Any = own | options
    table = Table(module.embedding_dim, name=name, **settings)
    if "init" not in options:
        table.row_scale = 0.0, 1.0  # torch's, until the rows are measured.
    write_rows(table, checked_rows(table, weight))
    return table


def _report(chosen: dict[str, TorchEmbedding]) -> None:
    if not chosen:
        _log.warning("Embedloom found no nn.Embedding or nn.EmbeddingBag to convert.")
        return
    swapped = ", ".join(
        f"{path or _ROOT_NAME} ({module.num_embeddings:,} x {module.embedding_dim})"
        for path, module in chosen.items()
    )
    _log.warning(
        "Embedloom converted %s. New keys need an optimizer from embedloom.optim. Its momentum "
        "and weight decay are lazy: they reach only the rows that a step touches.",
        swapped,
    )
