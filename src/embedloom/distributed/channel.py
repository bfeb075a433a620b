"""The few collectives that sharded tables use."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from embedloom.kernels import memory


class Channel:
    """Process groups of the tables' own, so that DDP's collectives never come between theirs.

    Tensors on a GPU travel by the job's backend. Sizes and other host data travel by gloo.
    """

    def __init__(self) -> None:
        self.rank, self.world, self.bytes_sent = 0, 1, 0
        if dist.is_initialized() and dist.get_world_size() > 1:
            self.rank, self.world = dist.get_rank(), dist.get_world_size()
            self._for_host = self._for_gpus = dist.new_group(backend="gloo")
            if "nccl" in dist.get_backend_config():
                self._for_gpus = dist.new_group()

    def _group_for(self, values: Tensor) -> Any:
        return self._for_host if values.is_cpu else self._for_gpus

    def swap(self, values: Tensor, sent: np.ndarray, received: np.ndarray) -> Tensor:
        """Send the next `sent[r]` rows of `values` to each rank `r`, and take `received[r]`."""
        if self.world == 1:
            return values
        shape = (int(received.sum()), *values.shape[1:])
        result = memory.empty(*shape, dtype=values.dtype, device=values.device)
        group = self._group_for(values)
        dist.all_to_all_single(result, values, received.tolist(), sent.tolist(), group=group)
        if len(values):
            self.bytes_sent += int(len(values) - sent[self.rank]) * values[0].nbytes
        return result

    def swap_rows(self, matrix: np.ndarray) -> np.ndarray:
        """Send row `r` to rank `r`. Row `r` of the result came from rank `r`."""
        ones = np.ones(self.world, np.int64)
        return self.swap(torch.from_numpy(matrix), ones, ones).numpy()

    def sum(self, values: Tensor) -> Tensor:
        if self.world > 1:
            values = values.clone()
            dist.all_reduce(values, group=self._group_for(values))
        return values

    def gather(self, values: Tensor) -> list[Tensor]:
        sizes = self.swap_rows(np.full((self.world, 1), len(values), np.int64))[:, 0]
        copies = torch.cat([values] * self.world)
        return list(
            self.swap(copies, np.full(self.world, len(values)), sizes).split(sizes.tolist())
        )
