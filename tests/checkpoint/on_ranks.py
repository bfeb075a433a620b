"""What each rank does for test_ranks.py. One launch starts every group, by forking."""

import contextlib
import os
import pickle
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from embedloom.checkpoint import History, saving, shards
from embedloom.errors import InputError
from tests.checkpoint.crashes import files_up_to, on_disk
from tests.checkpoint.support import LIMITED, Job, exit_code, fork, manifest_of

WORLDS = 1, 2, 3, 4


def save(folder, rank, world):
    job = Job(parallel=True)
    torch.manual_seed(rank)
    job.train(3, batch=60).save(folder / f"by{world}", state={"rank": rank})
    return job.snapshot() | {"draw": torch.rand(1).item()}


def load(folder, rank, world):
    job, opened, results = Job(parallel=True, seed=9).train(1), [], {}
    sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
    for saved_by in WORLDS:
        opened.clear()
        state = job.load(folder / f"by{saved_by}")
        seen = {"state": state, "draw": torch.rand(1).item(), "opened": set(opened)}
        results[saved_by] = job.snapshot() | seen
        job.train(1)
    return results


def extend(folder, rank, world):
    """Each rank count in turn goes on from the chain, and adds two deltas."""
    job, history = Job(parallel=True, **LIMITED), History(folder / "chain")
    if history.newest():
        job.load(history.folder)
    found = job.snapshot()
    torch.manual_seed(10 * world + rank)
    for step in 2 * world, 2 * world + 1:
        job.train(2, batch=20).save(history.path(step), since=history.base_for(step, 99))
    return {"found": found, "left": job.snapshot()}


def finish(folder, rank, world):
    job, smaller = Job(parallel=True, **LIMITED), Job(parallel=True, item={"max_keys": 40})
    for each in job, smaller:
        each.load(folder / "chain")
    return {"found": job.snapshot(), "smaller": smaller.snapshot()}


def refusal(action):
    try:
        action()
    except InputError as error:
        return str(error)


def damaged(folder, rank, world):
    """Only the last rank reads the file that is damaged."""
    path = folder / "damaged"
    job = Job(parallel=True).train(2).save(path).train(1)
    victim = path / manifest_of(path)["tables"]["item"]["parts"][-1]["slots"]["path"]
    if rank == 0:
        victim.write_bytes(victim.read_bytes()[:-4] + b"junk")
    dist.barrier()
    before = job.snapshot()
    message = refusal(lambda: job.load(path))
    return {"victim": victim.name, "message": message, "unchanged": job.snapshot() == before}


def crowded(folder, rank, world):
    """Only the last rank's disk is too small."""
    Job(parallel=True, dim=64, user={"fallback": True}).train(6).save(folder / "large")
    job = on_disk(folder, parallel=True, seed=1).train(3, batch=5)
    before = job.snapshot()
    with files_up_to(100_000) if rank == world - 1 else contextlib.nullcontext():
        message = refusal(lambda: job.load(folder / "large"))
    return {"message": message, "unchanged": job.snapshot() == before}


def unshared(folder, rank, world):
    return refusal(lambda: Job(parallel=True).train(1).save(folder / f"host{rank}"))


def killed(folder, rank, world):
    job = Job(parallel=True).train(1).save(folder / "killed", state={"step": 1}).train(1)
    if rank == 1:
        saving.capture_random_state = lambda: os.kill(os.getpid(), signal.SIGKILL)
    job.save(folder / "killed", state={"step": 2})


def launch(task, folder, world):
    name = f"{task.__name__}{world}"

    def run(rank):
        store = dist.FileStore(str(folder / f"{name}.store"), world)
        wait = timedelta(seconds=90)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=wait)
        (folder / f"{name}.{rank}").write_bytes(pickle.dumps(task(folder, rank, world)))
        dist.barrier()

    return [exit_code(pid) for pid in [fork(run, rank) for rank in range(world)]]


def launch_all(folder):
    shards.SHARD_BYTES = 3000
    Job(**LIMITED).train(2).save(folder / "warm-up").load(folder / "warm-up")
    for task in save, load, extend:
        for world in WORLDS:
            assert launch(task, folder, world) == [0] * world
    assert launch(finish, folder, 3) == [0, 0, 0]
    assert launch(damaged, folder, 3) == [0, 0, 0]
    assert launch(crowded, folder, 2) == [0, 0]
    assert launch(unshared, folder, 2) == [0, 0]
    assert launch(killed, folder, 2) == [1, -signal.SIGKILL]
