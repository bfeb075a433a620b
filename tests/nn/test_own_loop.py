"""A converted model against its plain torch twin, in the loops that people write."""

import copy
import io
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import embedloom as el
from tests.oracle import assert_same_bits, contents

SIZE = 30


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.top = nn.Embedding(SIZE, 6), nn.Linear(6, 1)

    def forward(self, ids):
        return (
            self.top(self.item(ids[:, 0]) * self.item(ids[:, 1:]).mean(1)).float().square().mean()
        )


def batches(count=4):
    return torch.randint(SIZE, (count, 16, 3), generator=torch.Generator().manual_seed(1))


def train_twins(loop, **tolerances):
    plain = Model()
    ours = el.convert(copy.deepcopy(plain))
    start = plain.item.weight.detach().clone()
    loop(plain, [torch.optim.SGD(plain.parameters(), 0.1)])
    loop(ours, [torch.optim.SGD(ours.parameters(), 0.1), el.optim.SGD(ours, 0.1)])
    assert not torch.equal(start, plain.item.weight)
    assert_close(contents(ours.item)[1], plain.item.weight, **tolerances)
    assert_close(ours.top.state_dict(), plain.top.state_dict(), **tolerances)
    return ours


def step(optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def test_accumulation_and_clipping():
    norms = []

    def loop(model, optimizers):
        for micro_batches in batches(40).split(20):
            for ids in micro_batches:
                model(ids).backward()
            if not isinstance(model.item, el.Embedding):
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            else:
                norms.append(el.clip_grad_norm_(model, 0.5))
            step(optimizers)

    train_twins(loop)
    assert min(norms) > 0.5
    assert_close(norms[2:], norms[:2])


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_parents_zero_grad_reaches_the_table(set_to_none):
    def loop(model, optimizers):
        for dropped, kept in batches().split(2):
            model(dropped).backward()
            model.zero_grad(set_to_none)
            model(kept).backward()
            step(optimizers)

    train_twins(loop)


def test_autocast():
    def loop(model, optimizers):
        for ids in batches():
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(ids)
            loss.backward()
            step(optimizers)

    train_twins(loop)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_and_skips_an_overflow(unscale_first):
    def loop(model, optimizers):
        scaler = torch.amp.GradScaler("cpu")
        for number, ids in enumerate(batches()):
            scaler.scale(model(ids) * (1e38 if number == 1 else 1)).backward()
            for optimizer in optimizers:
                if unscale_first:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        assert scaler.get_scale() == 2**15

    train_twins(loop)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_keys_once(reentrant):
    def loop(model, optimizers):
        for ids in batches():
            one = torch.ones((), requires_grad=True)
            checkpoint(lambda i, x: model(i) * x, ids, one, use_reentrant=reentrant).backward()
            step(optimizers)

    state = train_twins(loop).item.state_dict()
    assert torch.equal(state["count"], batches().flatten().bincount()[state["key"]])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_repeated_forward_reads_what_the_first_did(reentrant):
    table = el.Embedding(1, name="t", admit_after=2, init=el.init.Constant(3))
    optimizer, ids = el.optim.SGD(table), torch.tensor([7])
    scales = [torch.ones(1, requires_grad=True) for _ in range(2)]
    outputs = [checkpoint(lambda x: table(ids) * x, s, use_reentrant=reentrant) for s in scales]
    sum(outputs).sum().backward()
    optimizer.step()
    assert [scale.grad.item() for scale in scales] == [0, 3]


def test_freezing():
    model = el.convert(Model())
    optimizer, before = el.optim.SGD(model, 1), copy.deepcopy(model.item)
    model.item.requires_grad_(False)
    model(batches()[0]).backward()
    optimizer.step()
    assert_same_bits(model.item, before)


def test_a_parents_to_converts_the_rows():
    model = el.convert(Model())
    rows = contents(model.item)[1]
    assert torch.equal(model.bfloat16().item(torch.arange(SIZE)), rows.bfloat16())


def through_torch_save(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copy_goes_on_alike_and_apart(duplicate):
    model = el.convert(Model(), max_keys=SIZE + 2, admit_after=2, fallback=True)
    optimizer = el.optim.Adam(model, 0.1)

    def train(model, optimizer):
        for ids in batches():
            model(ids * 3).backward()
            optimizer.step()

    train(model, optimizer)
    twin = duplicate((model, optimizer))
    train(model, optimizer)
    assert model.item.table.clock == 2 * twin[0].item.table.clock
    train(*twin)
    assert_same_bits(model.item, twin[0].item)


class Vectors(torch.utils.data.Dataset):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return 2

    def __getitem__(self, number):
        return self.table(torch.arange(20_000) + number, read_only=True)[-3:].clone()


def test_a_forked_loader_worker_can_look_up():
    table = el.Embedding(4, name="t")
    rows = table(torch.arange(20_001)).detach()  # Large enough to have started the thread team.
    loader = torch.utils.data.DataLoader(Vectors(table), num_workers=1, timeout=100)
    assert torch.equal(torch.cat(list(loader)), torch.stack([rows[-4:-1], rows[-3:]]))


def test_two_threads_share_a_table():
    table, alone = el.Embedding(4, name="t"), el.Embedding(4, name="t")
    ids = torch.randint(200_000, (2, 10, 5000))
    threads = [threading.Thread(target=lambda p=p: [table(b) for b in p]) for p in ids]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    alone(ids)
    assert_same_bits(table, alone)
