"""An existing model keeps its rows, and from then on takes ids beyond its old size."""

import torch
from torch import nn

import embedloom as el


class Ratings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.user, self.film = nn.Embedding(20, 8), nn.Embedding(30, 8)

    def forward(self, users: torch.Tensor, films: torch.Tensor) -> torch.Tensor:
        return (self.user(users) * self.film(films)).sum(-1)


torch.manual_seed(0)
model = el.convert(Ratings())
optimizer = el.optim.Adam(model, lr=0.05)

for step in range(201):
    users, films = torch.randint(50, (256,)) * 10**15, torch.randint(30, (256,))
    loss = nn.functional.mse_loss(model(users, films), (films % 5).float())
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"loss {loss.item():.4f}, {model.user.num_keys} users")
