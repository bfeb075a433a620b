"""DLRM (Naumov et al., 2019)."""

from collections.abc import Sequence

from pydantic import Field
from torch import Tensor, nn

from embedloom.data import Batch, Schema
from embedloom.models.config import Width
from embedloom.models.features import Features
from embedloom.models.layers import Logit, in_chunks, mlp
from embedloom.models.layouts import Layout, places
from embedloom.models.registry import Architecture, MemoryNeed, register
from embedloom.nn.dense import DotInteraction


class DLRMConfig(Architecture):
    looks_up_all = True

    bottom: list[Width] = Field(default=[64])
    """DLRM: the hidden layers that the numbers go through, before a last one of `tables.dim`."""
    top: list[Width] = Field(default=[256, 128])
    """The hidden layers before the output."""

    def memory_need(self, schema: Schema) -> MemoryNeed:
        columns = len(schema.id_features + schema.list_features)
        pairs = columns * (columns + 1) // 2
        return MemoryNeed(
            weights=pairs * (self.top[0] if self.top else 1),
            activations=pairs,
            cause=f"DLRM takes a dot product for every pair of the {columns:,} id columns",
            remedy="Set model.name=dcn, whose size grows only linearly with the columns",
        )


@register("dlrm", DLRMConfig)
class DLRM(nn.Module):
    """An MLP turns the numbers into one more vector. It and all vectors' dot products feed another.

    Args:
        features: The tables, which must all have the same dim.
        bottom: The hidden widths of the numbers' MLP, before a last layer of `features.dim`.
        top: The widths of the MLP before the output.
    """

    def __init__(self, features: Features, *, bottom: Sequence[int], top: Sequence[int]) -> None:
        super().__init__()
        self.features = features
        self.bottom = mlp([features.num_numbers or 1, *bottom, features.dim])
        self.interaction = DotInteraction(len(features.names))
        widths = [features.dim + self.interaction.num_pairs, *top]
        self.top = mlp(widths)
        self.logit = Logit(widths[-1], features.num_outputs)

    def layouts(self) -> list[Layout]:
        """Return what the top MLP's inputs stand for."""
        names = [None, *self.features.names]
        pairs = [frozenset([one, other]) for i, one in enumerate(names) for other in names[:i]]
        return [places("bottom", [None], self.features.dim) + places("dot", pairs)]

    def forward(self, batch: Batch) -> Tensor:
        # Without numbers the extra vector is a constant, which lets an id count on its own.
        numbers = (
            batch.numbers if self.features.num_numbers else batch.numbers.new_ones(len(batch), 1)
        )
        dense, vectors = self.bottom(numbers), self.features(batch)
        return in_chunks(self._interact, dense, vectors, width=self.interaction.num_pairs)

    def _interact(self, dense: Tensor, vectors: Tensor) -> Tensor:
        return self.logit(self.top(self.interaction(dense, vectors)))
