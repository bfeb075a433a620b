"""What the tests of `train` and `eval` share."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn

import embedloom as el
from embedloom import checkpoint
from embedloom.nn import tables_of
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import build_model
from embedloom.ranking.trained import read_schema
from embedloom.training.run_folder import RunFolder
from embedloom.training.settings import load_config

ROWS = 301
SMALL = ["tables.dim=5", "model.bottom=[7]", "model.top=[19]", "train.batch_size=60"]


def write_log(path, rows=ROWS, seed=0, users=30):
    random = np.random.default_rng(seed)
    lines = ["label,user_id,item_id,price,tags"]
    for _ in range(rows):
        user, item = random.integers(users), random.integers(12)
        label = int(random.random() < (0.8 if item % 3 == 0 else 0.15))
        tags = "|".join(random.choice(list("abcdef"), random.integers(4), replace=False))
        lines.append(f"{label},u{user},i{item},{random.lognormal():.3f},{tags}")
    path.write_text("\n".join(lines) + "\n")
    return path


def train_arguments(logs, out, *settings, train=None):
    files = ["--train", train or logs / "train.csv", "--eval", logs / "test.csv", "--out", out]
    sets = [word for setting in [*SMALL, *settings] for word in ("--set", setting)]
    return ["train", "--json", *map(str, files), *sets]


def records(run, kind, *names):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [tuple(line[name] for name in names) for line in lines if line["kind"] == kind]


def table_figures(run, name):
    """That figure of each table, in the last record."""
    (tables,) = records(run, "tables", "tables")[-1]
    return {table: figures[name] for table, figures in tables.items()}


def saved_steps(run):
    return checkpoint.History(run / "checkpoints").steps()


def weights(run):
    """Every dense weight and every row of the run's newest checkpoint."""
    folder = RunFolder(run)
    config = load_config(RankingConfig, [folder.config])
    model = build_model(read_schema(folder), config, trusted_class=config.model.name)
    el.load(run, model)
    found = {name: weight.detach() for name, weight in model.named_parameters()}
    for name in tables_of(model):
        keys, rows = el.read_table(run, name)
        found[f"{name} keys"], found[f"{name} rows"] = keys.sort().values, rows[keys.argsort()]
    return found


def assert_same_bits(run, reference):
    torch.testing.assert_close(weights(run), weights(reference), rtol=0, atol=0)
    for fields in [("train", "step", "loss", "keys"), ("eval", "step", "auc", "logloss", "rows")]:
        assert records(run, *fields) == records(reference, *fields)


class OwnModel(nn.Module):
    """Has randomness and a norm. `TRIP=rank,call,action` makes a mishap of one forward call."""

    def __init__(self, features, width=9, batch_norm=False):
        super().__init__()
        self.features, self.calls = features, 0
        self.layers = nn.Sequential(
            nn.Flatten(),
            nn.Linear(len(features.names) * features.dim, width),
            (nn.BatchNorm1d if batch_norm else nn.LayerNorm)(width),
            nn.Dropout(0.2),
            nn.Linear(width, 1),
        )

    def forward(self, batch):
        logits = self.layers(self.features(batch))
        self.calls += 1
        rank, call, action = os.environ.get("TRIP", ",,").split(",")
        if (rank, call) != (os.environ.get("RANK", "0"), str(self.calls)):
            return logits
        if action == "crash":
            raise ZeroDivisionError("a bug in the model")
        if action == "nan":
            return logits * torch.nan
        if action == "shape":
            return logits.T
        os.kill(os.getpid(), getattr(signal, action))
        return logits


OWN_MODEL = f"model.name={__name__}:OwnModel"
ROOT = Path(__file__).parents[2]
