"""The side of test_ranks.py that runs on each of two ranks."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import embedloom as el
from embedloom.ranking.runs import train
from tests.compare.runs import Model, Run

SMALL = ["tables.dim=5", "model.bottom=[7]", "model.top=[19]", "train.batch_size=60"]
TRAINED = {"default": [], "deterministic": ["deterministic=true", "tables.admit_after=2"]}
CRITEO_SEEDS = range(3)


def train_on(data, out, *settings):
    overrides = ["train.steps=10", "record.steps=1-10", "eval.batches=1", *settings]
    train(str(data), str(data), out, overrides=overrides)
    return out


def sum_dense_gradients(run):
    for weight in run.model.top.parameters():
        weight.grad *= dist.get_world_size()


def sum_row_gradients(run):
    for gradient in run.model.item.table.pending:
        gradient.values.mul_(dist.get_world_size())


def roll_items(run):
    run.batch["items"] = run.batch["items"].roll(1)


def nudge_rank_1(run):
    run.model.module.item.weight.data += dist.get_rank()


def record_all(folder, criteo=None):
    rows = slice(dist.get_rank(), None, 2)
    for name, faults in {
        "sound": {},
        "rolled": {(3, "before"): roll_items},
        "dense-summed": {(4, "after"): sum_dense_gradients},
        "rows-summed": {(4, "after"): sum_row_gradients},
    }.items():
        run = Run(el.parallelize(Model()), rows=rows, faults=faults)
        run.record(folder / name)
        run.save(folder / f"{name}-checkpoint")

    run = Run(el.parallelize(Model()), rows=rows)
    with run.model.no_sync():
        run.record(folder / "unsynced")

    for name, faults in {"plain": {}, "plain-apart": {(3, "before"): nudge_rank_1}}.items():
        model = DistributedDataParallel(Model(plain=True))
        Run(model, torch.optim.SGD, rows=rows, faults=faults).record(folder / name)

    for name, settings in TRAINED.items():
        train_on(folder / "log.csv", folder / name, *SMALL, *settings)
    if criteo:
        for seed in CRITEO_SEEDS:
            train_on(criteo, folder / f"criteo-{seed}", f"seed={seed}")
