"""PyTorch Lightning. A combined optimizer lets it clip, accumulate and step the rows too."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import embedloom as el


class Clicks(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.item, self.top = el.Embedding(dim=16, name="item"), nn.Linear(16, 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        dense = torch.optim.Adam(self.parameters(), lr=0.01)
        return el.optim.combine(dense, el.optim.Adagrad(self, lr=0.1))

    def training_step(self, batch: list[torch.Tensor], number: int) -> torch.Tensor:
        ids, clicked = batch
        scores = self.top(self.item(ids))[:, 0]
        loss = nn.functional.binary_cross_entropy_with_logits(scores, clicked)
        if number % 30 == 0:
            print(f"loss {loss.item():.4f}, {self.item.num_keys} keys")
        return loss


torch.manual_seed(0)
ids = torch.randint(500, (8000,)) * 10**16
loader = DataLoader(TensorDataset(ids, (ids % 3 == 0).float()), batch_size=128)
trainer = pl.Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=1.0, barebones=True)
trainer.fit(Clicks(), loader)
