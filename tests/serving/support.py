"""What the tests of exports share."""

import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import embedloom as el
from embedloom import ranking

ROOT = Path(__file__).parents[2]
SMALL = ["tables.dim=5", "model.bottom=[7]", "model.top=[19]", "train.batch_size=50"]
OWN_CLASS = f"{__name__}:OwnModel"


def click_log(rows, seed=0, users=30):
    random = np.random.default_rng(seed)
    item = random.integers(12, size=rows)
    return pd.DataFrame(
        {
            "label": (random.random(rows) < np.where(item % 3, 0.1, 0.7)).astype(int),
            "user_id": [f"u{user}" for user in random.integers(users, size=rows)],
            "item_id": 2**60 + item,
            "price": random.lognormal(size=rows).round(3),
            "tags": ["|".join("abcdef"[n % 3 : n]) for n in random.integers(7, size=rows)],
        }
    )


def train(out, data, *settings, eval_data=None):
    ranking.train(str(data), str(eval_data or data), out, overrides=[*SMALL, *settings])
    return out


def flip_a_bit(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


class OwnModel(nn.Module):
    """Has dropout and a table of its own. `STOP_AT=n` sends the process SIGTERM in call n."""

    def __init__(self, features, width=3):
        super().__init__()
        self.features, self.calls = features, 0
        self.own = el.Embedding(width, name="own/table", dtype=torch.bfloat16)
        inputs = len(features.names) * features.dim + width
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(inputs, 1))

    def forward(self, batch):
        self.calls += 1
        if os.environ.get("STOP_AT") == str(self.calls):
            os.kill(os.getpid(), signal.SIGTERM)
        user = batch.ids[:, 1]
        vectors = torch.cat([self.features(batch).flatten(1), self.own(user).float()], dim=1)
        return self.head(vectors).squeeze(1) + self.own.contains(user)
