"""Tells the tables of a model from its dense part."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module

from embedloom.errors import InputError
from embedloom.nn.module import TableModule
from embedloom.tables import Table


def tables_of(model: Module) -> dict[str, Table]:
    """Every table in `model`, by name."""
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
    """`model.state_dict()` without the tables, which are then not copied."""
    with _without_tables(model):
        return model.state_dict()


def load_dense_state_dict(model: Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    with _without_tables(model):
        return model.load_state_dict(state, strict=strict)


@contextlib.contextmanager
def _without_tables(model: Module) -> Iterator[None]:
    modules = [module for module in model.modules() if isinstance(module, TableModule)]
    for module in modules:
        module._with_state = False
    try:
        yield
    finally:
        for module in modules:
            module._with_state = True
