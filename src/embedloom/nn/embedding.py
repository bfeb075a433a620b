"""Modules of one table."""

from typing import Any, Unpack

from torch import Tensor

from embedloom.nn import bags
from embedloom.nn.eager import eager
from embedloom.nn.module import TableModule, TableOptions
from embedloom.nn.requests import BagsRequest, Layout, Request
from embedloom.tables import Table


class _OneTable(TableModule):
    def __init__(self, dim: int, name: str, options: TableOptions) -> None:
        super().__init__({})
        self._use(Table(dim, name=name, **options))

    def _use(self, table: Table) -> None:
        self._hold({table: ""})
        self.table, self._layout = table, Layout([table])

    def _request_for(self, ids: Any) -> Request:
        return BagsRequest(self._layout, [bags.unpooled(ids[0] if type(ids) is tuple else ids)])

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def dim(self) -> int:
        return self.table.dim

    embedding_dim = dim

    @property
    def padding_idx(self) -> int | None:
        return self.table.padding_idx

    @property
    def num_keys(self) -> int:
        """How many keys have a row. On a sharded table, how many this rank holds."""
        return self.table.num_keys

    def keys(self) -> Tensor:
        """The keys that have a row, in no set order. On a sharded table, this rank's."""
        return self.table.keys()

    def contains(self, keys: Any) -> Tensor:
        """Whether each key has a row. Collective on a sharded table."""
        return self.table.contains(keys)

    def assign(self, keys: Any, rows: Any) -> None:
        """Set these keys' rows, adding the keys that are new. Collective on a sharded table."""
        self.table.assign(keys, rows)

    def remove(self, keys: Any) -> None:
        """Forget these keys and their optimizer slots. Collective on a sharded table."""
        self.table.remove(keys)

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "num_embeddings"):
            raise AttributeError(
                f"table {self.name!r} has no {name}, since it has no fixed size. Read rows with "
                "module(keys, read_only=True), list keys with keys(), and write with assign()"
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"{self.dim}, name={self.name!r}, num_keys={self.num_keys}"


class Embedding(_OneTable):
    """A vector for each int64 id, with no collisions and no size to choose.

    >>> import torch
    >>> item = Embedding(dim=4, name="item")
    >>> item(torch.tensor([[7, -1], [2**62, 7]])).shape, item.num_keys
    (torch.Size([2, 2, 4]), 3)
    """

    def __init__(self, dim: int, *, name: str, **options: Unpack[TableOptions]) -> None:
        super().__init__(dim, name, options)

    @eager
    def forward(
        self, input: Tensor, *, read_only: bool = False, clicks: Tensor | None = None
    ) -> Tensor:
        """Ids of any shape to `[..., dim]`. With `read_only`, behave as in eval mode."""
        request = BagsRequest(self._layout, [bags.unpooled(input)])
        return self._look_up(request, read_only, clicks)[0]


class EmbeddingBag(_OneTable):
    """The sum or mean of the vectors of each bag of ids. An empty bag gives zeros.

    >>> import torch
    >>> tags = EmbeddingBag(dim=4, name="tags", mode="sum")
    >>> tags(torch.tensor([5, 9, 5]), offsets=torch.tensor([0, 2, 2])).shape
    torch.Size([3, 4])
    """

    def __init__(
        self,
        dim: int,
        *,
        name: str,
        mode: bags.Mode = "mean",
        include_last_offset: bool = False,
        **options: Unpack[TableOptions],
    ) -> None:
        super().__init__(dim, name, options)
        self.mode, self.include_last_offset = bags.checked_mode(mode), include_last_offset

    @eager
    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        read_only: bool = False,
        clicks: Tensor | None = None,
    ) -> Tensor:
        """The arguments are those of `torch.nn.EmbeddingBag`."""
        feature = bags.pooled(
            input,
            offsets,
            per_sample_weights,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
        )
        return self._look_up(BagsRequest(self._layout, [feature]), read_only, clicks)[0]
