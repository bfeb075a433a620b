"""The train step of several ranks, and the exchange under it, with real processes."""

import collections
import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embedloom as el
from embedloom.distributed.collectives import new_group, world
from embedloom.distributed.exchange import INLINE_BYTES, Exchange, Part
from embedloom.training.config import RunConfig, TrainConfig
from embedloom.training.optimizers import Optimizers
from embedloom.training.step import open_step
from tests.oracle import contents, some_ids
from tests.processes import in_a_group, on_ranks

ROWS, STEPS = 12, 4


def piece(turn, part, source, target):
    """Empty, small or too large for an inbox, and not the same on all ranks."""
    random = torch.Generator().manual_seed(hash((turn, part, source, target)))
    size = [0, 0, 1, 7, 1000, INLINE_BYTES // 2][(turn * (source + 1) + part) % 6]
    size = int(torch.randint(size // 2, size + 1, (), generator=random))
    return torch.randint(100, (size,), generator=random).to([torch.int64, torch.float32][part])


def every_piece_arrives():
    group = new_group()
    exchange, ranks, received = Exchange(group), range(group.size), []
    for turn in range(12):
        pieces = [[piece(turn, part, group.rank, other) for other in ranks] for part in (0, 1)]
        received.append(exchange(*(Part(torch.cat(own), list(map(len, own))) for own in pieces)))
    for turn, parts in enumerate(received):  # Later messages must have left these alone.
        for part, (values, sizes) in enumerate(parts):
            expected = [piece(turn, part, other, group.rank) for other in ranks]
            assert list(sizes) == list(map(len, expected))
            assert torch.equal(values, torch.cat(expected))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.columns = el.EmbeddingCollection([f"c{n}" for n in range(5)], 4, admit_after=2)
        self.item = el.Embedding(4, name="item", fallback=True, admit_after=3)
        self.top, self.rare, self.unused = (nn.Linear(4, 1) for _ in range(3))
        self.transposed = nn.Parameter(torch.randn(4, 4).T)

    def forward(self, ids):
        hidden = self.columns(ids).sum(1) @ self.transposed + self.item(ids[:, 0])
        loss = (self.top(hidden) - 1).square().sum()
        is_rare = ids[:, 1] == 777
        return loss + self.rare(hidden[is_rare]).sum() if is_rare.any() else loss


Rows = collections.namedtuple("Rows", ["ids", "global_rows"])


class Task:
    knows_lookups = True

    def __init__(self, model):
        self.model = model

    def lookups(self, batch):
        return [(self.model.columns, batch.ids), (self.model.item, batch.ids[:, 0])]

    def loss(self, model, batch):
        return model(batch.ids)


def steps_match_a_plain_loop():
    torch.manual_seed(0)
    job, whole, batches = world(), Model(), some_ids(STEPS + 1, ROWS, 5)
    batches[::2, 0, 1] = 777  # Only the first rank uses `rare`, and only in every other step.
    model = copy.deepcopy(whole)
    config = RunConfig(dense={"optimizer": "adamw"}, sparse={"optimizer": "sgd"})
    plain = [torch.optim.AdamW(whole.parameters(), 0.01), el.optim.SGD(whole, 0.04)]
    with open_step(Task(model), config) as step:
        optimizers = Optimizers(model, config)
        shares = [Rows(ids[slice(*step.replica.share(ROWS))], ROWS) for ids in batches]
        for number, ids in enumerate(batches[:STEPS]):
            # A receive outlasts each of these profiles.
            with torch.profiler.profile() as profile:
                loss, notes = step.backward(
                    shares[number],
                    number,
                    notes=lambda: [job.rank],
                    following=lambda: shares[number + 1],  # noqa: B023
                )
                step.update(optimizers, number, 1.0, ROWS)
            (expected := whole(ids) / ROWS).backward()
            for optimizer in plain:
                optimizer.step()
                optimizer.zero_grad()
            assert loss == pytest.approx(expected.item(), rel=1e-5)
            assert notes == [list(range(job.size))]

    calls = collections.Counter(e.name for e in profile.events() if e.name.startswith("c10d::"))
    # Rows, gradients and two sums for admission's limits. Over two ranks gather the dense sums.
    assert calls == {"c10d::send": (4 + (job.size > 2)) * (job.size - 1)}, calls
    for name in "top", "rare", "unused":
        assert_close(getattr(model, name).state_dict(), getattr(whole, name).state_dict())
    assert_close(model.transposed, whole.transposed)
    # The keys of a batch that was sent ahead and never trained on are not in the tables.
    for name, table in el.nn.tables_of(model).items():
        keys, rows = contents(el.nn.tables_of(whole)[name])
        assert_close(contents(table), (keys[table.owns(keys)], rows[table.owns(keys)]))


def other_lookups_than_were_planned_are_refused():
    task, ids = Task(Model()), some_ids(ROWS, 5)
    with open_step(task, RunConfig()) as step:
        task.loss = lambda model, batch: model(batch.ids + 1)
        with pytest.raises(RuntimeError, match="other ids than were planned"):
            step.backward(Rows(ids, ROWS), 0)


def open_files():
    return len([*Path("/proc/self/fd").iterdir()])


def rounds_of_training_leave_nothing_open():
    before = open_files()
    for _ in range(5):
        with open_step(Task(Model()), RunConfig()):
            pass
    assert open_files() <= before + 1  # The watchdog opens its store at times.


def run_all():
    every_piece_arrives()
    steps_match_a_plain_loop()
    rounds_of_training_leave_nothing_open()
    other_lookups_than_were_planned_are_refused()


@pytest.mark.parametrize("count", [2, 3])
def test_exchange_and_step(count):
    on_ranks(count, in_a_group, run_all).succeeded()


@pytest.mark.parametrize(("rows", "slices"), [(1, 2), (511, 2), (512, 4), (768, 6), (10**6, 12)])
def test_slices_follow_the_batch_size(rows, slices):
    assert TrainConfig(batch_size=rows).num_slices == slices
    assert TrainConfig(batch_size=rows, slices=7).num_slices == 7
