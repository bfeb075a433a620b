"""PyTorch Lightning. Two optimizers need its manual optimization."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import embedloom as el


class Clicks(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.item, self.top = el.Embedding(dim=16, name="item"), nn.Linear(16, 1)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [el.optim.Adagrad(self, lr=0.1), torch.optim.Adam(self.parameters(), lr=0.01)]

    def training_step(self, batch: list[torch.Tensor], number: int) -> None:
        ids, clicked = batch
        scores = self.top(self.item(ids))[:, 0]
        loss = nn.functional.binary_cross_entropy_with_logits(scores, clicked)
        self.zero_grad()
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
        if number % 30 == 0:
            print(f"loss {loss.item():.4f}, {self.item.num_keys} keys")


torch.manual_seed(0)
ids = torch.randint(500, (8000,)) * 10**16
loader = DataLoader(TensorDataset(ids, (ids % 3 == 0).float()), batch_size=128)
trainer = pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
trainer.fit(Clicks(), loader)
