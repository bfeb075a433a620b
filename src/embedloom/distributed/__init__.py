"""Tables sharded by key over the ranks of a `torch.distributed` job."""

from embedloom.distributed.exchange import Exchange

__all__ = ["Exchange"]
