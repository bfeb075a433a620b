"""The sum of the ranks' dense gradients, added in a fixed order.

It is an all-reduce in two halves. Each rank gets one shard of every gradient, in the message that
has the rows' gradients, and adds those up. The sums are then gathered while the rows are updated.

Two ranks send no more bytes if they swap whole gradients, and then have nothing to gather.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from embedloom.distributed.collectives import Group
from embedloom.distributed.exchange import INLINE_BYTES, Part
from embedloom.kernels import memory


class DenseGradients:
    """Takes gradients from the weights, and gives them back summed over the ranks.

    Args:
        weights: The same on every rank, and all on `device`.
        ranks: The ranks, over the tables' group.
        device: Where the sums are made.
        most_terms: The most terms that a rank adds to one sum.
    """

    def __init__(
        self, weights: Sequence[Tensor], ranks: Group, device: torch.device, most_terms: int
    ) -> None:
        self._weights, self._ranks = list(weights), ranks
        self._tag = ranks.new_tag()
        sizes = [weight.numel() for weight in weights]
        # A large gradient gains more from the overlap than it loses by the second hop.
        self._swaps = ranks.size == 2 and most_terms == 1 and 4 * sum(sizes) <= INLINE_BYTES
        self._shard = -(-sum(sizes) // ranks.size)
        self._total = torch.zeros(ranks.size * self._shard, device=device)
        *sums, self._padding = self._total.split([*sizes, len(self._total) - sum(sizes)])
        self._sums = [own.view(weight.shape) for own, weight in zip(sums, weights, strict=True)]
        self._terms: list[Tensor] = []
        self._by_rank = self._total.view(ranks.size, self._shard).unbind()
        self._peers = [rank for rank in range(ranks.size) if rank != ranks.rank]
        self._gathering: list[torch.distributed.Work] = []
        self.used = [False] * len(weights)
        """Whether each weight has had a gradient on this rank, since the last `add_up`."""

    def take(self, onto_last: bool = False) -> None:
        """Move the weights' gradients into a new term of the sum, or add them to the last one."""
        pieces = []
        for number, weight in enumerate(self._weights):
            if (gradient := weight.grad) is None:
                gradient = torch.zeros_like(weight)
            else:
                self.used[number], weight.grad = True, None
            pieces.append(gradient.reshape(-1).float())
        term = memory.empty(len(self._total), device=self._total.device)
        torch.cat([*pieces, self._padding], out=term)
        if onto_last and self._terms:
            self._terms[-1].add_(term)
        else:
            self._terms.append(term)

    def shards(self) -> Part:
        """Return the terms that were taken, cut into each rank's shard. `add_up` must follow."""
        terms, size = self._terms, self._ranks.size
        if self._swaps:
            own = terms[0] if terms else self._padding[:0]
            return Part(own, [0 if rank == self._ranks.rank else len(own) for rank in range(size)])
        if self._total.is_cpu and self._shard:
            # Gloo sends only to a rank that has said it is ready, so this saves a hop later.
            self._gathering += [
                self._ranks.receive(self._by_rank[r], r, self._tag) for r in self._peers
            ]
        if len(terms) == 1:
            return Part(terms[0], [self._shard] * size)
        values = memory.empty(size, len(terms), self._shard, device=self._total.device)
        if terms:
            torch.stack([term.view(size, self._shard) for term in terms], dim=1, out=values)
        return Part(values.view(-1), [len(terms) * self._shard] * size)

    def add_up(self, shards: Tensor, used: Sequence[bool], factor: float) -> None:
        """Sum the shards that have arrived, from first to last, and begin to gather the sums.

        The weights get their gradients at once, but those hold their values only after `wait`.

        Args:
            shards: What the ranks' `shards` had for this one.
            used: Which weights have a gradient on some rank.
            factor: What to multiply the sum by.
        """
        terms, self._terms, self.used = self._terms, [], [False] * len(self._weights)
        if not self._shard:
            return
        if self._swaps:  # Two terms give the same sum in either order.
            _add_up([*terms, *shards.view(-1, len(self._total))], factor, self._total)
        else:
            own = self._by_rank[self._ranks.rank]
            _add_up(shards.view(-1, self._shard).unbind(), factor, own)
            if own.is_cpu:
                self._gathering += [self._ranks.send(own, peer, self._tag) for peer in self._peers]
            elif self._peers:
                self._gathering = [self._ranks.start_gathering(own, self._total)]
        for weight, gradient, is_used in zip(self._weights, self._sums, used, strict=True):
            if is_used and not (weight.dtype == torch.float32 and weight.is_contiguous()):
                self.wait()  # A fused optimizer pairs values by their order in memory.
                weight.grad = torch.empty_like(weight).copy_(gradient)
            elif is_used:
                weight.grad = gradient

    def wait(self) -> None:
        """Return once the weights' gradients may be read."""
        while self._gathering:
            self._gathering.pop().wait()


def _add_up(terms: Sequence[Tensor], factor: float, result: Tensor) -> None:
    total = terms[0]
    for term in terms[1:]:
        total = torch.add(total, term, out=result)
    if factor != 1 or total is not result:
        torch.mul(total, factor, out=result)
