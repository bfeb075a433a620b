"""What `convert` makes of torch's modules: tables that still are those modules, with a `weight`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from embedloom.errors import InputError
from embedloom.nn.anchors import show_gradient, table_behind
from embedloom.nn.eager import eager
from embedloom.nn.embedding import Embedding, EmbeddingBag, OneTable
from embedloom.nn.requests import checked_mode
from embedloom.nn.saved_rows import SavedRows, unlink_saved_rows
from embedloom.nn.tracing import traced_weight
from embedloom.nn.weight import Weight, adopt, checked_rows, refuse_assign, release, write_rows
from embedloom.tables import Table

UNSUPPORTED = {"max_norm": None, "scale_grad_by_freq": False}
"""torch's settings that tables lack, and the value at which each does nothing."""


class Converted(OneTable):
    """A table whose anchor is the `weight` that its module had."""

    _must_train_to_learn = True
    num_embeddings: int
    """The number of rows of `weight`."""

    def _use(self, table: Table) -> None:
        super()._use(table)
        # Under its old name and in its old place, so that `named_parameters()` stays the same.
        others = {name: p for name, p in self._parameters.items() if p is not table.anchor}
        self._parameters.clear()
        self._parameters.update(weight=table.anchor, **others)
        self.num_embeddings = len(table.anchor)
        for own in self.tables.values():
            show_gradient(own)

    @property
    def weight(self) -> Tensor:
        """The rows of the keys from 0 to `num_embeddings - 1`, as a parameter that is a view."""
        if torch.compiler.is_dynamo_compiling():
            return traced_weight(self, self.num_embeddings, self.embedding_dim)
        return self._parameters["weight"]  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._replace_weight(value)
        elif name in UNSUPPORTED and value != UNSUPPORTED[name]:
            raise InputError(f"table {self.name!r} has no {name}: set it after el.revert(model)")
        elif name == "padding_idx":
            if value != self.padding_idx:
                raise InputError(f"set padding_idx of table {self.name!r} before el.convert(model)")
        else:
            if name == "mode":
                checked_mode(value)
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with contextlib.suppress(AssertionError, RuntimeError):  # A move explains its failure.
            probe = fn(before := self.table.anchor.new_empty(1))
            if probe.is_cpu and probe.is_shared():
                raise InputError(
                    f"table {self.name!r} cannot be in shared memory: to train in several "
                    "processes, write el.parallelize(model)"
                )
            if (probe.dtype, probe.device) != (before.dtype, before.device):
                for table in self.tables.values():
                    unlink_saved_rows(table)
        return super()._apply(fn, recurse)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight":
            raise InputError(
                f"table {self.name!r} takes no parameter {name!r}: add it after el.revert(model)"
            )
        self._replace_weight(param)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            raise InputError(
                f"the weight of table {self.name!r} cannot be removed or computed: "
                "do that after el.revert(model)"
            )
        super().__delattr__(name)

    def _replace_weight(self, new: Any) -> None:
        table = self.table
        old: Any = table.anchor
        if not isinstance(new, nn.Parameter):
            raise TypeError(
                f"cannot assign {type(new).__name__} as the weight of table {self.name!r}: "
                "write module.weight = nn.Parameter(rows)"
            )
        if new is old:
            return
        if old.has_several_users:
            raise InputError(
                f"table {self.name!r} is shared with another module, and cannot be untied: "
                "write module.weight.data = rows to change it for both"
            )
        if (other := table_behind(new)) is not None and isinstance(new, Weight):
            if (other.dim, other.padding_idx) != (table.dim, table.padding_idx):
                raise InputError(
                    f"cannot tie table {self.name!r} to {other.name!r}, which has another dim or "
                    "padding_idx"
                )
            new.has_several_users = True
            self._use(other)
            return
        rows, before = checked_rows(table, new), old.read(old.span)
        old.replace_data(rows, rows)
        adopt(table, new)
        release(old, before)
        self._use(table)

    @eager
    def _untraced(self, input: Any, read_only: bool, clicks: Tensor | None) -> Sequence[Tensor]:
        if self._parameters["weight"] is self.table.anchor:
            return super()._untraced(input, read_only, clicks)
        # `torch.func.functional_call` has put another tensor in the weight's place.
        if isinstance(self, nn.EmbeddingBag):
            return [nn.EmbeddingBag.forward(self, *input)]
        return [nn.Embedding.forward(self, input)]  # type: ignore[arg-type]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._with_state:
            return
        # The plain model takes `weight` by position, so the original keys come first and in order.
        keys, size = destination[prefix + "key"], len(self.table.anchor)
        order = torch.where((keys >= 0) & (keys < size), keys, size).argsort(stable=True)
        for name in self.table.store.columns:
            destination[prefix + name] = destination[prefix + name][order]
        keys, rows = destination[prefix + "key"], destination[prefix + "weight"]
        if len(keys) == size and not torch.equal(keys, torch.arange(size, device=keys.device)):
            rows = rows[:, None]  # As many keys, but other ones: a shape that torch refuses.
        destination[prefix + "weight"] = SavedRows.of(self.table, keys, rows, all_keys=True)
        destination[prefix + "key"] = keys.as_subclass(SavedRows)
        if (fallback := self.table.fallback) is not None:
            keys, rows = (destination[f"{prefix}fallback.{name}"] for name in ("key", "weight"))
            destination[prefix + "fallback.weight"] = SavedRows.of(fallback, keys, rows, True)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        name, errors = prefix + "weight", rest[-1]
        rows = state_dict.get(name) if self._with_state else None
        refuse_assign(rest[0])
        keys, shape = state_dict.get(prefix + "key"), self.table.anchor.shape
        link = rows.whole_link() if isinstance(rows, SavedRows) else None
        if link and keys is not None and not torch.equal(keys.cpu(), link.keys.cpu()):
            errors.append(
                f"{prefix}key was changed, and no longer names the rows of {name}. Average only a "
                "state_dict's floating-point entries, and change keys in a copy.deepcopy of it"
            )
        elif link and link.table is self.table:  # The model's own, which has followed it.
            link.catch_up()
            if not link.has_other_keys:
                link.write()
        # The plain model's weight may have been put among the entries of a table with more keys.
        elif rows is None or (keys is not None and (rows.shape != shape or len(keys) == len(rows))):
            if rows is not None and rows.dim() == 3:
                state_dict = state_dict | {name: rows.squeeze(1)}
            super()._load_from_state_dict(state_dict, prefix, *rest)
        elif rows.shape != shape:
            errors.append(f"size mismatch for {name}: {list(rows.shape)}, expected {list(shape)}")
        else:  # The plain model's.
            write_rows(self.table, checked_rows(self.table, rows))

    def __setstate__(self, state: dict[str, Any]) -> None:
        table = state["table"]
        if not isinstance(table.anchor, Weight):  # It was copied as an ordinary parameter.
            adopt(table, table.anchor)
        else:
            table.anchor.has_several_users = True
        super().__setstate__(state)
        for own in self.tables.values():
            show_gradient(own)


class ConvertedEmbedding(Converted, Embedding, nn.Embedding):  # type: ignore[override]
    """An `nn.Embedding` after `convert`."""


class ConvertedEmbeddingBag(Converted, EmbeddingBag, nn.EmbeddingBag):  # type: ignore[misc, override]
    """An `nn.EmbeddingBag` after `convert`."""


def convert_module(module: Any, table: Table) -> None:
    """Make a torch module look its rows up in `table`. It keeps its identity and its hooks."""
    is_bag = isinstance(module, nn.EmbeddingBag)
    del module.embedding_dim, module.padding_idx  # They are the table's now.
    module.__class__ = ConvertedEmbeddingBag if is_bag else ConvertedEmbedding
    module._use(table)
