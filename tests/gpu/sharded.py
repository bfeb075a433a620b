"""Run on each rank: tables sharded over GPUs, against the whole batch on one CPU."""

import os

import torch
import torch.distributed as dist

import embedloom as el
from embedloom.nn import tables_of
from tests.gpu.simulator import accelerator, watch
from tests.gpu.twins import by_key
from tests.oracle import some_ids


def tables():
    limited = {"admit_after": 2, "fallback": True, "max_keys": 5, "ttl_seconds": 25}
    return el.EmbeddingCollection(["a", "b"], 4, table_options={"b": limited})


def train(model, batches):
    optimizer = el.optim.Adagrad(model, lr=0.1)
    for ids in batches:
        el.set_time(model, ids[:, 0].cpu() % 40)
        with watch() as traffic:
            loss = model(ids).sin().mean()
        assert traffic.waits <= 1 or (ids.is_cuda and dist.get_backend() == "gloo"), traffic
        loss.backward()
        el.clip_grad_norm_(model, 0.01)
        optimizer.step()
    return optimizer


def main():
    rank, world, device = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), accelerator()
    has_own = torch.cuda.device_count() >= world  # NCCL refuses two ranks on one GPU.
    if has_own:
        torch.cuda.set_device(device := torch.device("cuda", rank))
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_own else "gloo")
    torch.manual_seed(0)
    batches, whole, sharded = some_ids(2, 8 * world, 2, among=14), tables(), tables()
    for model in whole, sharded:
        model["a"].assign([0, 1, 2, 3], torch.ones(4, 4))
    sharded = el.parallelize(sharded.to(device))
    found = by_key(sharded, train(sharded, batches[:, rank::world].to(device)))
    for (name, number), columns in by_key(whole, train(whole, batches)).items():
        own = tables_of(sharded)[name].owns(columns["key"])
        torch.testing.assert_close(found[name, number], {n: c[own] for n, c in columns.items()})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
