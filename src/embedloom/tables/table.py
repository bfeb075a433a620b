"""One embedding table: its options, and reading and writing rows by key."""

import dataclasses
import inspect
import operator
import os
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from embedloom import kernels
from embedloom.errors import InputError
from embedloom.kernels.layout import NO_ROW
from embedloom.tables.arguments import check_keywords
from embedloom.tables.backend import Backend, LocalBackend
from embedloom.tables.backing_stores import DiskStore
from embedloom.tables.hash_table import ENCODINGS, HashTable
from embedloom.tables.initializers import Constant, Initializer, Normal
from embedloom.tables.keys import as_keys, owned_buckets, owners_of
from embedloom.tables.state import Limits, TableState
from embedloom.tables.tiered import TieredHashTable, Tiers

_DEFAULT_INIT = Normal()


class Table(TableState):
    """An embedding table: a row of `dim` values for each int64 key.

    On a sharded table `contains`, `assign` and `remove` are collective, and each rank may pass
    different keys. `num_keys`, `nbytes` and `keys` describe this rank's part.
    """

    _row_scale: tuple[float, float] | None = None

    assignments = 0
    """How often rows were set other than by a step, as by `assign` or a load."""

    def __init__(
        self,
        dim: int,
        *,
        name: str,
        seed: int = 0,
        init: Initializer = _DEFAULT_INIT,
        dtype: torch.dtype = torch.float32,
        padding_idx: int | None = None,
        fallback: bool = False,
        disk_folder: str | os.PathLike[str] | None = None,
        memory_budget: int | None = None,
        gpu_budget: int | None = None,
        device: str | torch.device | None = None,
        **limits: Any,
    ) -> None:
        check_keywords(f"table {name!r}", limits, _OPTIONS)
        if not isinstance(name, str) or not name:
            raise InputError(f"a table's name must be text and not empty, not {name!r}")
        if isinstance(dim, bool) or operator.index(dim) < 1:
            raise InputError(f"table {name!r}: dim must be at least 1, not {dim!r}")
        if dtype not in ENCODINGS:
            raise InputError(f"table {name!r}: rows are float32, bfloat16 or float16, not {dtype}")
        if not isinstance(init, Initializer):
            raise InputError(f"table {name!r}: init must be one of embedloom.init, not {init!r}")
        if padding_idx is not None and not -(2**63) <= operator.index(padding_idx) < 2**63:
            raise InputError(f"table {name!r}: padding_idx {padding_idx} is not an int64")
        if (disk_folder is None) != (memory_budget is None):
            raise InputError(f"table {name!r}: give disk_folder and memory_budget together")
        for option, budget in ("memory_budget", memory_budget), ("gpu_budget", gpu_budget):
            if budget is not None and (type(budget) is not int or budget < 1):
                raise InputError(f"table {name!r}: {option} is in bytes, not {budget!r}")
        self.seed = operator.index(seed)
        self.padding_idx = None if padding_idx is None else int(padding_idx)
        row_seed = xxhash.xxh64_intdigest(name.encode(), seed=self.seed % 2**64)
        rows = int(dim), dtype, row_seed, init.draw(int(dim))
        tiers = Tiers(None if disk_folder is None else Path(disk_folder), memory_budget, gpu_budget)
        store = TieredHashTable(*rows, tiers) if memory_budget or gpu_budget else HashTable(*rows)
        super().__init__(name, store, Limits(**limits))
        self.backend: Backend = LocalBackend()
        self.anchor = torch.nn.Parameter(torch.empty(0, dtype=torch.float32, device="cpu"))
        """Stands for the table among a model's parameters, and has the outputs' dtype."""
        self.is_fallback = False
        self.fallback: Table | None = None
        """Its key 0 is the row that this table's waiting and unknown keys read."""
        if fallback:
            self.fallback = Table(
                dim, name=f"{name}.fallback", init=Constant(), dtype=dtype, device=device
            )
            self.fallback.is_fallback = True
        default = torch.get_default_device()
        self.move_to(device or (default if default.type in kernels.BACKENDS else "cpu"))

    def move_to(self, name: str | torch.device) -> None:
        """Move the rows, and the slots that optimizers have attached."""
        device = kernels.checked_device(name)
        with self.lock:
            for store in self.stores:
                if store.device != device:
                    store.move_to(device)
            self.pending = [gradient.moved_to(self.store) for gradient in self.pending]
            self.delivered = [gradient.moved_to(self.store) for gradient in self.delivered]
            self.anchor.data = self.anchor.new_empty(0, device=device)

    def store_as(self, dtype: torch.dtype) -> None:
        """Store the rows in this dtype, or in float32 if rows cannot have it."""
        stored = dtype if dtype in ENCODINGS else torch.float32
        with self.lock:
            if stored != self.dtype:
                self.store.convert(stored)

    @property
    def row_scale(self) -> tuple[float, float] | None:
        """The mean and deviation of new rows, if they were measured and not given as `init`."""
        return self._row_scale

    @row_scale.setter
    def row_scale(self, scale: tuple[float, float]) -> None:
        self.store.set_draw(Normal(mean=scale[0], std=scale[1]).draw(self.dim))
        self._row_scale = scale

    @property
    def dtype(self) -> torch.dtype:
        """How the rows are stored."""
        return self.store.columns["weight"].dtype

    @property
    def num_keys(self) -> int:
        """How many keys have a row."""
        with self.lock:
            return len(self.store)

    @property
    def nbytes(self) -> int:
        """The bytes of rows, optimizer slots, counters and index on the table's device."""
        with self.lock:
            return sum(store.nbytes for store in self.stores)

    @property
    def disk_bytes(self) -> int:
        """The size of the scratch file, or 0 without a `disk_folder`."""
        backing = self.store.backing if isinstance(self.store, TieredHashTable) else None
        return backing.nbytes if isinstance(backing, DiskStore) else 0

    @property
    def buckets(self) -> range:
        """The buckets of keys that this rank owns."""
        return owned_buckets(self.backend.rank, self.backend.world)

    def keys(self) -> Tensor:
        """Return the keys that have a row, in no set order."""
        with self.lock:
            return self.store.columns["key"].gather(torch.arange(self.num_keys, device=self.device))

    def contains(self, keys: Any) -> Tensor:
        """Return whether each key has a row, as booleans in the shape of `keys`."""
        keys = as_keys(keys)
        with self.lock:
            return self.backend.contains(self, keys)

    def assign(self, keys: Any, rows: Any) -> None:
        """Set the rows of these keys, adding the keys that are new.

        Args:
            keys: Integers of any shape. If a key is repeated, its last row is used.
            rows: Their vectors, of shape `[*keys.shape, dim]`.

        Raises:
            InputError: If the keys are not integers, or the shapes do not match.
        """
        keys, rows = as_keys(keys), torch.as_tensor(rows).detach()
        if rows.shape != (*keys.shape, self.dim):
            raise InputError(
                f"table {self.name!r}: rows for keys of shape {tuple(keys.shape)} must have shape "
                f"{(*keys.shape, self.dim)}, not {tuple(rows.shape)}"
            )
        with self.lock:
            self.assignments += 1
            keys, rows = keys.to(self.device), rows.to(self.device, self.dtype)
            keys = torch.cat(self.backend.all_gather(keys.reshape(-1)))
            rows = torch.cat(self.backend.all_gather(rows.reshape(-1, self.dim)))
            distinct, inverse = keys.unique(return_inverse=True)
            last = torch.zeros_like(distinct).scatter_reduce_(
                0, inverse, torch.arange(len(keys), device=self.device), "amax"
            )
            last = last[self.owns(distinct)].sort().values
            numbers = self.store.find_or_append(keys[last])
            self.store.columns["weight"].scatter(numbers, rows[last])
            if self.waiting is not None:
                _forget(self.waiting, keys[last])

    def remove(self, keys: Any) -> None:
        """Remove these keys with their slots, counts and gradients. Unknown keys are ignored."""
        keys = as_keys(keys)
        with self.lock:
            keys = torch.cat(self.backend.all_gather(keys.reshape(-1).to(self.device))).unique()
            for store in self.stores:
                _forget(store, keys)
            for gradient in (*self.pending, *self.delivered):
                gradient.exclude(keys)

    def owns(self, keys: Tensor) -> Tensor:
        """Return whether each key belongs to this rank."""
        return owners_of(keys, self.backend.world) == self.backend.rank

    def __getstate__(self) -> dict[str, Any]:
        if self.backend.world > 1:
            raise InputError(f"table {self.name!r} is sharded and cannot be copied: use el.save")
        return super().__getstate__()

    def __repr__(self) -> str:
        return f"Table({self.dim}, name={self.name!r}, num_keys={self.num_keys})"


_OPTIONS = [
    *inspect.getfullargspec(Table.__init__).kwonlyargs,
    *(field.name for field in dataclasses.fields(Limits)),
]


def _forget(store: HashTable, keys: Tensor) -> None:
    rows = store.find(keys)
    store.remove(rows[rows != NO_ROW])
