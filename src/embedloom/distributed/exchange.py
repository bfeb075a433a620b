"""An all-to-all in one hop, of several arrays whose sizes the receivers do not know.

torch's all-to-all needs the sizes first, and gloo then waits for each receiver to say that it is
ready. So, as MPI does, each rank keeps a receive posted for every other rank. Small arrays on the
CPU go straight into that inbox, behind their sizes. Any other follows by torch's all-to-all.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedloom.distributed.collectives import Group
from embedloom.kernels import CPU, memory

MOST_PARTS = 6
INLINE_BYTES = 2 << 20
"""The most of one part that goes into the inboxes, for all ranks together."""
_LEAST_INLINE_BYTES = 64 << 10
_ENVELOPE_BYTES = 16 * MOST_PARTS
_EMPTY, _INLINE, _APART = range(3)


class Part(NamedTuple):
    """A flat, contiguous array that is cut into one piece for each rank, in order of rank."""

    values: Tensor
    sizes: Sequence[int]

    @staticmethod
    def of_rows(matrix: np.ndarray) -> "Part":
        """Return the part that gives row `r` to rank `r`."""
        return Part(torch.from_numpy(matrix.reshape(-1)), [matrix.shape[1]] * len(matrix))

    def rows(self) -> np.ndarray:
        """Return the pieces as the rows of a matrix, if they are equally long and on the CPU."""
        return self.values.numpy().reshape(len(self.sizes), -1)


class Exchange:
    """Call it to exchange parts. All ranks make theirs, and call it, together."""

    def __init__(self, ranks: Group) -> None:
        self._ranks, self._tag = ranks, ranks.new_tag()
        self._peers = [(ranks.rank + step) % ranks.size for step in range(1, ranks.size)]
        self._limit = max(INLINE_BYTES // max(len(self._peers), 1), _LEAST_INLINE_BYTES)
        # They take memory only as far as they are written.
        shape = len(self._peers), _ENVELOPE_BYTES + MOST_PARTS * self._limit
        self._outboxes = list(np.empty(shape, np.uint8))
        self._inboxes = collections.deque(list(np.empty(shape, np.uint8)) for _ in range(2))
        self._arrivals = self._post_receives()

    def __call__(self, *parts: Part, meanwhile: Callable[[], None] | None = None) -> Sequence[Part]:
        """Send each rank its pieces, and return the parts made of the pieces for this rank.

        All ranks give as many parts, at most `MOST_PARTS`, with the same dtypes and devices.
        `meanwhile` is called while the messages travel.
        """
        if not self._peers:
            if meanwhile:
                meanwhile()
            return parts
        # The next receives go first, since a rank that has our message may end at any time.
        arrivals, inboxes = self._arrivals, self._inboxes[0]
        self._inboxes.rotate()
        self._arrivals = self._post_receives()

        modes, rank = [self._mode_for(part) for part in parts], self._ranks.rank
        envelopes = np.array([[*modes, *sizes] for sizes in zip(*(p.sizes for p in parts))])  # noqa: B905
        inline = {n: _pieces(part) for n, part in enumerate(parts) if modes[n] == _INLINE}
        sends = []
        for peer, outbox in zip(self._peers, self._outboxes, strict=True):
            pieces = [envelopes[peer].view(np.uint8), *(own[peer] for own in inline.values())]
            message = np.concatenate(pieces, out=outbox[: sum(map(len, pieces))])
            sends.append(self._ranks.send(torch.from_numpy(message), peer, self._tag))
        if meanwhile:
            meanwhile()
        for transfer in (*arrivals, *sends):
            transfer.wait()

        start = envelopes[0].nbytes
        for peer, inbox in zip(self._peers, inboxes, strict=True):
            envelopes[peer] = inbox[:start].view(np.int64)
        unread = {peer: inbox[start:] for peer, inbox in zip(self._peers, inboxes, strict=True)}
        results, by_part = [], envelopes.T.tolist()
        for number, (values, sent) in enumerate(parts):
            modes, sizes = by_part[number], by_part[len(parts) + number]
            found = {rank: inline[number][rank]} if number in inline else {}
            for peer in self._peers:
                if modes[peer] == _INLINE:
                    length = sizes[peer] * values.itemsize
                    found[peer], unread[peer] = unread[peer][:length], unread[peer][length:]
            if _APART in modes:
                values = self._ranks.all_to_all(values, sent, sizes)
            elif found:
                values = memory.empty(sum(sizes), dtype=values.dtype, device=CPU)
                np.concatenate(
                    [found[r] for r in sorted(found)], out=values.view(torch.uint8).numpy()
                )
            results.append(Part(values, sizes))
        return results

    def all_gather(self, values: Tensor) -> list[Tensor]:
        """Return every rank's tensor, in order of rank. Their first dimensions may differ."""
        size, width = self._ranks.size, values.shape[1:].numel()
        (part,) = self(Part(values.detach().reshape(-1).repeat(size), [values.numel()] * size))
        rows = [count // max(width, 1) for count in part.sizes]
        return list(part.values.view(sum(rows), *values.shape[1:]).split(rows))

    def _mode_for(self, part: Part) -> int:
        if not (largest := max(part.sizes)):
            return _EMPTY
        fits = part.values.is_cpu and largest * part.values.itemsize <= self._limit
        return _INLINE if fits else _APART

    def _post_receives(self) -> list[torch.distributed.Work]:
        """Gloo fills a buffer as far as the message goes."""
        boxes = zip(self._inboxes[0], self._peers, strict=True)
        return [self._ranks.receive(torch.from_numpy(box), peer, self._tag) for box, peer in boxes]


def _pieces(part: Part) -> list[np.ndarray]:
    """The bytes for each rank."""
    rest, pieces, itemsize = part.values.view(torch.uint8).numpy(), [], part.values.itemsize
    for size in part.sizes:
        pieces.append(rest[: size * itemsize])
        rest = rest[size * itemsize :]
    return pieces
