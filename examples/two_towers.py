"""Two towers over one item table, with padded histories, limits and prefetching."""

import torch
from torch import nn

import embedloom as el

PADDING, GENRES = -1, 20


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.item = el.Embedding(
            dim=16,
            name="item",
            init=el.init.VarianceScaling(),
            padding_idx=PADDING,
            admit_after=2,
            fallback=True,
            max_keys=100_000,
        )
        self.history = nn.GRU(16, 16, batch_first=True)

    def forward(self, histories: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Each user's score for each target in the batch."""
        _, users = self.history(self.item(histories))
        return users[0] @ self.item(targets).t()


def visits() -> tuple[torch.Tensor, torch.Tensor]:
    """Made-up users, who each stay within a genre. Short histories are padded on the left."""
    items = torch.randint(GENRES, (64, 1)) * 2**40 + torch.randint(20, (64, 9))
    unused = torch.arange(8) < torch.randint(8, (64, 1))
    return items[:, :-1].masked_fill(unused, PADDING), items[:, -1]


torch.manual_seed(0)
model = TwoTowers()
optimizers = el.optim.Adam(model, lr=0.03), torch.optim.Adam(model.parameters(), lr=0.01)
loader = (visits() for _ in range(101))

for step, batch in enumerate(el.prefetch(loader, model, ids=lambda batch: {"item": list(batch)})):
    loss = nn.functional.cross_entropy(model(*batch), torch.arange(64))
    model.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    if step % 50 == 0:
        print(f"loss {loss.item():.4f}, {model.item.num_keys} items")
