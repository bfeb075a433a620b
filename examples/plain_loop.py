"""A table of raw ids in an ordinary training loop."""

import torch
from torch import nn

import embedloom as el

torch.manual_seed(0)
items = torch.randint(-(2**63), 2**63 - 1, (1000,))
model = nn.Sequential(el.Embedding(dim=16, name="item"), nn.Linear(16, 1), nn.Flatten(0))
sparse = el.optim.Adagrad(model, lr=0.1)
dense = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(101):
    ids = items[torch.randint(1000, (256,))]
    clicked = (ids % 3 == 0).float()
    loss = nn.functional.binary_cross_entropy_with_logits(model(ids), clicked)
    model.zero_grad()
    loss.backward()
    el.clip_grad_norm_(model, 1.0)
    sparse.step()
    dense.step()
    if step % 50 == 0:
        print(f"loss {loss.item():.4f}, {model[0].num_keys} keys")
