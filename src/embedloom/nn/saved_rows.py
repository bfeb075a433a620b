"""The `weight` in a converted model's `state_dict`, which behaves as if it shared memory.

In torch it does. So moving averages are kept through it, and a `state_dict` that is kept without
a copy follows the model. Rows that stayed behind would make a model that never existed.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from embedloom.errors import InputError
from embedloom.kernels.layout import NO_ROW
from embedloom.nn.copies import HOW_TO_AVERAGE
from embedloom.nn.lookup import read_rows
from embedloom.tables import Table

_SCALING = {"mul", "__mul__", "__rmul__"}
_MISALIGNED = (
    f"these state_dicts hold different keys, so their rows do not line up. {HOW_TO_AVERAGE}"
)

_linked: weakref.WeakSet["_Link"] = weakref.WeakSet()


class _Link:
    """Keeps a copy of some keys' rows equal to the table's."""

    def __init__(self, table: Table, keys: Tensor, rows: Tensor, all_keys: bool) -> None:
        self.table, self.keys, self.rows, self._all_keys = table, keys.clone(), rows, all_keys
        self._seen, self.has_other_keys = self._progress(), False
        _linked.add(self)

    def _progress(self) -> tuple[int, ...]:
        table = self.table
        return table.clock, table.assignments, table.num_keys, table.anchor._version

    def catch_up(self) -> None:
        """Read the rows again if they may have changed."""
        if self not in _linked or self._progress() == self._seen:
            return
        table = self.table
        with table.lock:
            self._seen = self._progress()
            if self._all_keys:
                numbers = table.store.find(self.keys)
                self.has_other_keys = len(numbers) != table.num_keys or NO_ROW in numbers
                if self.has_other_keys:
                    return
                present = table.store.columns["weight"].gather(numbers)
            else:
                present = read_rows(table, self.keys)
        self.rows.copy_(present.view(self.rows.shape))

    def read(self) -> None:
        """As `catch_up`, and raise `InputError` if the table has other keys by now."""
        self.catch_up()
        if self.has_other_keys:
            raise InputError(
                f"table {self.table.name!r} has other keys than when this state_dict was taken. As "
                "in torch, a state_dict follows its model: call state_dict() again for the present "
                "state, and write copy.deepcopy(model.state_dict()) to keep one"
            )

    def forget_changes(self) -> None:
        """Make the next use read the rows again."""
        self._seen = ()

    def write(self) -> None:
        """Give the table the rows, which were changed."""
        if self in _linked:
            with (table := self.table).lock:
                numbers = table.store.find_or_append(self.keys)
                table.store.columns["weight"].scatter(numbers, self.rows.view(-1, table.dim))
                table.assignments += 1
                self._seen = self._progress()


class SavedRows(Tensor):
    """A copy of a table's rows. Each use first reads what has changed, and writes its changes.

    One without a `link`, such as the keys or a multiple of the rows, only explains why it cannot be
    added to that of another model.
    """

    link: _Link

    @classmethod
    def of(cls, table: Table, keys: Tensor, rows: Tensor, all_keys: bool) -> "SavedRows":
        """Link `rows` to those of `keys`. With `all_keys`, they stand for the whole table."""
        with torch.inference_mode(False):  # An inference tensor does not count its changes.
            rows = rows.clone() if rows.is_inference() else rows
            saved = rows.as_subclass(cls)
        saved.link = _Link(table, keys, rows, all_keys)
        return saved

    def whole_link(self) -> _Link | None:
        """Return the link, if these are all of its rows and still follow their table."""
        if not hasattr(self, "link") or self.link not in _linked:
            return None
        with torch._C.DisableTorchFunctionSubclass():
            return self.link if self.is_set_to(self.link.rows) else None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            name = getattr(function, "__name__", "")
            saved = [t for t in tree_leaves((args, kwargs)) if isinstance(t, cls)]
            given = [tensor for tensor in saved if hasattr(tensor, "link")]
            if name != "__get__":  # such as `shape`
                for tensor in given:
                    tensor.link.read()
                _check_keys_agree([tensor.link for tensor in given])
            versions = [tensor._version for tensor in given]
            try:
                result = function(*args, **(kwargs or {}))
            except RuntimeError as error:
                if len({tensor.shape[:1] for tensor in saved}) < 2:
                    raise
                raise InputError(_MISALIGNED) from error
            _write_back({t.link for t, v in zip(given, versions, strict=True) if t._version != v})
            if name in _SCALING and type(result) is Tensor:
                return result.as_subclass(cls)
            if name in ("numpy", "__array__") and given:  # A change to it would go unnoticed.
                result.flags.writeable = False
            if type(result) in (tuple, list):
                return type(result)(cls._linked_if_view(part, given) for part in result)
            return cls._linked_if_view(result, given)

    @classmethod
    def _linked_if_view(cls, result: Any, given: Sequence["SavedRows"]) -> Any:
        for tensor in given:
            if type(result) is Tensor and torch._C._is_alias_of(result, tensor):  # type: ignore[attr-defined]
                result = result.as_subclass(cls)
                result.link = tensor.link
        return result

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if hasattr(self, "link"):
                self.link.read()
            return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def unlink_saved_rows(table: Table) -> None:
    """Leave the earlier `state_dict`s with the present rows, as new memory for a weight does."""
    for link in [link for link in _linked if link.table is table]:
        link.catch_up()
        _linked.discard(link)


def _check_keys_agree(links: list[_Link]) -> None:
    """Two models' rows are in the same order only as far as their original keys go."""
    for link in links[1:]:
        first = links[0]
        is_twin = link.table is not first.table and link.table.name == first.table.name
        if is_twin and not torch.equal(link.keys.cpu(), first.keys.cpu()):
            raise InputError(_MISALIGNED)


def _write_back(changed: set[_Link]) -> None:
    if len({link.table for link in changed}) < len(changed):
        for link in changed:
            link.forget_changes()
        raise InputError(
            "one call has changed a table through two entries of a state_dict, as a tied layer "
            "has: change the entries one at a time"
        )
    for link in changed:
        link.write()
