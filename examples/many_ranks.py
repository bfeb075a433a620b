"""Tables sharded over ranks, and a checkpoint that any number of ranks can load.

torchrun --standalone --nproc-per-node 2 examples/many_ranks.py CHECKPOINT
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

import embedloom as el

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
columns = el.EmbeddingCollection(["user", "item"], dim=8)
model = el.parallelize(nn.Sequential(columns, nn.Flatten(), nn.Linear(16, 1), nn.Flatten(0)))
sparse = el.optim.Adagrad(model, lr=0.1)
dense = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(61):
    ids = torch.randint(300, (128, 2)) * 10**16
    clicked = (ids[:, 1] % 7 < 3).float()
    loss = nn.functional.binary_cross_entropy_with_logits(model(ids), clicked)
    model.zero_grad()
    loss.backward()
    sparse.step()
    dense.step()
    if step % 30 == 0 and dist.get_rank() == 0:
        print(f"loss {loss.item():.4f}, {columns.num_keys} keys on rank 0")

el.save(sys.argv[1], model, optimizers=[dense, sparse])
dist.destroy_process_group()
