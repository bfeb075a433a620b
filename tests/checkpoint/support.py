"""A small training job, and views of it and its files that do not use the checkpoint code."""

import json
import os
import traceback
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import embedloom as el
from embedloom.errors import InputError
from embedloom.nn import dense_state_dict, tables_of

EXTREME_KEYS = [0, -1, 2**63 - 1, -(2**63)]
# A few steps of a job with these evict, expire and forget keys, and bring some back.
LIMITED = {
    "item": {"max_keys": 150, "when_full": "lfu", "dtype": torch.bfloat16},
    "user": {"ttl_steps": 3, "max_waiting": 120, "fallback": True},
}


class Net(nn.Module):
    def __init__(self, dim=5, hidden=3, item=None, user=None):
        super().__init__()
        self.item = el.Embedding(dim=dim, name="item", **(item or {}))
        self.user = el.Embedding(dim=2, name="user/id", **{"admit_after": 2} | (user or {}))
        self.unused = el.Embedding(dim=1, name="unused")
        self.top = nn.Sequential(nn.Linear(dim + 2, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, ids):
        return self.top(torch.cat([self.item(ids), self.user(ids)], dim=-1))


class Job:
    def __init__(self, sparse=el.optim.Adam, parallel=False, seed=0, **shape):
        torch.manual_seed(seed)
        self.model = el.parallelize(Net(**shape)) if parallel else Net(**shape)
        self.dense = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.sparse = sparse(self.model, lr=0.1)
        self.optimizers = [self.dense, self.sparse]
        self.schedulers = [
            torch.optim.lr_scheduler.MultiStepLR(self.dense, [2, 4]),
            torch.optim.lr_scheduler.ExponentialLR(self.sparse, 0.9),
        ]

    def train(self, steps, batch=200):
        """The data comes from torch's global generator, so a resumed job needs its state."""
        for _ in range(steps):
            ids = torch.cat([torch.randint(-400, 400, (batch,)) << 40, torch.tensor(EXTREME_KEYS)])
            self.model.zero_grad()
            (self.model(ids) - 1).square().mean().backward()
            for stepper in *self.optimizers, *self.schedulers:
                stepper.step()
        return self

    def save(self, path, **options):
        el.save(path, self.model, self.optimizers, schedulers=self.schedulers, **options)
        return self

    def load(self, path, **options):
        return el.load(path, self.model, self.optimizers, schedulers=self.schedulers, **options)

    def snapshot(self):
        """Everything, as plain values that compare bit for bit."""
        stores = {}
        for name, table in tables_of(self.model).items():
            stores[name] = rows_of(table.store, self.sparse.slots[name])
            if table.waiting is not None:
                stores[f"{name} waiting"] = rows_of(table.waiting)
        rest = {
            "clocks": [(table.clock, table.now) for table in tables_of(self.model).values()],
            "dense": dense_state_dict(self.model),
            "optimizers": [self.dense.state_dict(), self.sparse.settings_dict()],
            "schedulers": [scheduler.state_dict() for scheduler in self.schedulers],
        }
        stats = {name: asdict(table.stats) for name, table in tables_of(self.model).items()}
        return {"stores": stores, "stats": stats, "rest": plain(rest)}


def plain(value):
    if isinstance(value, torch.Tensor):
        raw = value.detach().flatten().clone(memory_format=torch.contiguous_format)
        return str(value.dtype), tuple(value.shape), raw.view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def rows_of(store, slots=None):
    """{key: {column: bytes}} of a live store, each key checked against the index."""
    columns = {n: c.read(0, len(store)) for n, c in (store.columns | dict(slots or {})).items()}
    assert store.find(columns["key"]).tolist() == list(range(len(store)))
    return by_key(columns)


def by_key(columns):
    keys = columns["key"].tolist()
    assert len(set(keys)) == len(keys)
    raw = {
        name: values.reshape(len(keys), -1).view(torch.uint8).numpy()
        for name, values in columns.items()
        if keys and name != "key"
    }
    return {key: {name: raw[name][i].tobytes() for name in raw} for i, key in enumerate(keys)}


def best_keys(rows, policy, count):
    """Those that eviction spares: the highest by count under LFU, then by time, then by hash."""

    def rank(key):
        z = (key + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        seen, time = (int.from_bytes(rows[key][name], "little") for name in ("count", "last_seen"))
        return seen * (policy == "lfu"), time, z ^ z >> 31

    return sorted(rows, key=rank)[-count:]


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def stored_rows(folder, table):
    """{key: {column: bytes}}, read with the safetensors library as the documentation describes."""
    return rows_in(folder, manifest_of(folder)["tables"][table]["parts"])


def rows_in(folder, parts):
    rows = {}
    for part in parts:
        columns = {}
        for file in filter(None, (part["rows"], part["slots"])):
            columns |= load_file(folder / file["path"])
        del columns["bucket_offsets"]
        found = by_key({name.removeprefix("slot."): values for name, values in columns.items()})
        assert not rows.keys() & found.keys()
        rows |= found
    return rows


def assert_refused(job, path, message):
    before, generator = job.snapshot(), torch.get_rng_state()
    with pytest.raises(InputError, match=message):
        job.load(path)
    assert job.snapshot() == before
    assert torch.equal(torch.get_rng_state(), generator)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def fork(function, *args):
    """Start a process that need not import torch or load the kernels again."""
    if pid := os.fork():
        return pid
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
