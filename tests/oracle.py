"""What a table must do, with a dict, NumPy and plain torch, one key at a time."""

import collections
import math

import numpy as np
import torch
import xxhash

EXTREME_KEYS = [0, -1, 1, 2**63 - 1, -(2**63), 2**63 - 2, -(2**63) + 1, 2**32, 2**32 - 1, 2**53 + 1]
QUANTILE = 75.629906, -230.984, 298.4845, -210.66223, 91.8991, -26.617914, 9.818765


def mix64(value):
    z = (value + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def new_row(name, key, dim, seed=0, std=0.01):
    """A row from the default initializer, by the recipe in docs/architecture.md."""
    state = mix64(mix64(key) ^ xxhash.xxh64_intdigest(name.encode(), seed=seed))
    x = np.arange(dim, dtype=np.uint32) * np.uint32(0x9E3779B9) + np.uint32(state % 2**32)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B) ^ np.uint32(state >> 32)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    uniform = ((x >> 8).astype(np.float32) - (2**23 - 0.5)) * 2**-23
    t, quantile = 1 - np.sqrt(np.sqrt(np.sqrt(1 - np.abs(uniform)))), np.float32(0)
    for coefficient in QUANTILE:
        quantile = (quantile + coefficient) * t
    return torch.from_numpy(np.copysign(quantile, uniform) * std)


def sgd(w, g, slots, step, lr):
    return w - lr * g


def adagrad(w, g, slots, step, lr):
    slots["sum"] = slots.get("sum", 0) + g * g
    return w - lr * g / (slots["sum"].sqrt() + 1e-6)


def row_wise_adagrad(w, g, slots, step, lr):
    slots["sum"] = slots.get("sum", 0) + (g * g).mean()
    return w - lr * g / (slots["sum"].sqrt() + 1e-6)


def adam(w, g, slots, step, lr):
    m = slots["m"] = 0.9 * slots.get("m", 0) + 0.1 * g
    v = slots["v"] = 0.999 * slots.get("v", 0) + 0.001 * g * g
    return w - lr * math.sqrt(1 - 0.999**step) / (1 - 0.9**step) * m / (v.sqrt() + 1e-8)


def adamw(w, g, slots, step, lr):
    return adam(w * (1 - lr * 0.01), g, slots, step, lr)


def ftrl(w, g, slots, step, lr, l1=0.0, l2=0.0):
    before = slots.get("n", torch.full_like(g, 0.1))
    n = slots["n"] = before + g * g
    z = slots["z"] = slots.get("z", 0) + g - (n.sqrt() - before.sqrt()) / lr * w
    return torch.where(z.abs() > l1, (z.sign() * l1 - z) / (n.sqrt() / lr + 2 * l2), 0)


RULES = {
    "SGD": sgd,
    "Adagrad": adagrad,
    "RowWiseAdagrad": row_wise_adagrad,
    "Adam": adam,
    "AdamW": adamw,
    "FTRL": ftrl,
}


class Oracle:
    def __init__(self, dim, name, padding_idx=None, admit_after=1, fallback=False, **limits):
        self.dim, self.name, self.padding_idx = dim, name, padding_idx
        self.admit_after, self.limits = admit_after, limits
        self.rows, self.slots, self.last_seen = {}, collections.defaultdict(dict), {}
        self.counts = collections.Counter()
        self.default = torch.zeros(dim, requires_grad=fallback)
        self.clock = self.steps = 0
        self.has_gradient = False

    def __call__(self, ids, training=True):
        keys = ids.reshape(-1).tolist()
        if training:
            for key, count in collections.Counter(keys).items():
                if key != self.padding_idx:
                    self._count(key, count)
            self.has_gradient = True
        rows = [self._read(key) for key in keys] or [torch.zeros(0, requires_grad=True)]
        vectors = torch.cat(rows).view(*ids.shape, self.dim)
        return vectors + torch.zeros((), requires_grad=True) if training else vectors.detach()

    def _count(self, key, count):
        self.counts[key] += count
        self.last_seen[key] = self.clock
        if key not in self.rows and self.counts[key] >= self.admit_after:
            self.rows[key] = new_row(self.name, key, self.dim).requires_grad_()

    def _read(self, key):
        if key == self.padding_idx:
            return self.rows.get(key, torch.zeros(self.dim)).detach()
        return self.rows.get(key, self.default)

    def pool(self, ids, offsets, weights=None, mode="sum"):
        vectors = self(ids) if weights is None else self(ids) * weights[:, None]
        bags = []
        for start, stop in zip(offsets.tolist(), [*offsets[1:].tolist(), len(ids)], strict=True):
            members = [i for i in range(start, stop) if int(ids[i]) != self.padding_idx]
            bags.append(vectors[members].sum(0) / (max(len(members), 1) if mode == "mean" else 1))
        return torch.stack(bags)

    def assign(self, key, row):
        if key not in self.rows:
            self.counts[key], self.last_seen[key] = 0, self.clock
            self.rows[key] = torch.empty(self.dim, requires_grad=True)
        self.rows[key].data.copy_(row)

    def remove(self, key):
        for part in self.rows, self.slots, self.last_seen, self.counts:
            part.pop(key, None)

    def step(self, rule, lr, **settings):
        self.steps += self.has_gradient
        for key, row in [*self.rows.items(), ("default", self.default)]:
            if row.grad is not None:
                row.data = rule(row.data, row.grad, self.slots[key], self.steps, lr, **settings)
                row.grad = None
        self._evict()
        self.clock, self.has_gradient = self.clock + 1, False

    def _evict(self):
        keys = [key for key in self.rows if key != self.padding_idx]
        if ttl := self.limits.get("ttl_steps"):
            for key in keys:
                if self.clock - self.last_seen[key] >= ttl:
                    self.remove(key)
        by_count = self.limits.get("when_full") == "lfu"
        order = sorted(
            (by_count * self.counts[key], self.last_seen[key], mix64(key), key)
            for key in keys
            if key in self.rows
        )
        surplus = len(self.rows) - self.limits.get("max_keys", len(self.rows))
        for *_, key in order[: max(surplus, 0)]:
            self.remove(key)


def contents(module):
    """A one-table module's keys in order, and their rows."""
    keys = module.keys().cpu().sort().values
    store = getattr(module, "table", module).store
    return keys, store.columns["weight"].gather(store.find(keys))


def assert_holds(module, oracle, **tolerances):
    keys, rows = contents(module)
    assert keys.tolist() == sorted(oracle.rows)
    if len(keys):
        expected = torch.stack([oracle.rows[key].detach() for key in keys.tolist()])
        torch.testing.assert_close(rows.cpu(), expected, **tolerances)


def assert_same_bits(first, second):
    for ours, theirs in zip(contents(first), contents(second), strict=True):
        assert torch.equal(ours.cpu(), theirs.cpu())


def some_ids(*shape, among=40):
    """Ids with many repeats, extreme ones among them."""
    pool = torch.tensor([*EXTREME_KEYS, *(n << 40 for n in range(1, among))][:among])
    return pool[torch.randint(among, shape)]
