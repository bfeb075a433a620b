import copy
import resource
import signal
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

import embedloom as el
from tests.oracle import assert_same_bits

BUDGET = 200_000


def twins(folder, **options):
    place = {"disk_folder": folder, "memory_budget": BUDGET}
    return el.Embedding(24, name="t", **options, **place), el.Embedding(24, name="t", **options)


def train(table, optimizer, batches):
    for ids in batches:
        table(ids).sin().sum().backward()
        optimizer.step()


def skewed(steps):
    return (torch.rand(steps, 300) ** 3 * 5000).long()


@pytest.mark.parametrize("options", [{}, {"max_keys": 2500, "dtype": torch.bfloat16}])
def test_same_bits_within_the_budget_and_a_bounded_file(tmp_path, options):
    (disk, memory), batches = twins(tmp_path, **options), skewed(150)
    optimizers = [el.optim.Adam(table, lr=0.1) for table in (disk, memory)]
    for table, optimizer in zip((disk, memory), optimizers, strict=True):
        train(table, optimizer, batches)
    assert_same_bits(disk, memory)
    assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers), rtol=0, atol=0)
    assert disk.table.nbytes < BUDGET + 70 * disk.num_keys < memory.table.nbytes
    assert 0 < disk.table.disk_bytes < 2 * memory.table.nbytes
    assert not list(tmp_path.iterdir())


def test_optimizers_come_and_go_and_the_dtype_changes(tmp_path):
    both, batches = twins(tmp_path), skewed(60).split(20)
    for table in both:
        train(table, el.optim.Adam(table, lr=0.1), batches[0])
        optimizer = el.optim.FTRL(table, lr=0.1)
        train(table, optimizer, batches[1])
        train(table.half(), optimizer, batches[2])
    assert_same_bits(*both)
    assert_same_bits(copy.deepcopy(both[0]), both[1])


def test_a_step_larger_than_the_budget_speaks_up(tmp_path):
    disk, memory = twins(tmp_path)
    with pytest.warns(UserWarning, match="memory_budget"):
        assert torch.equal(disk(torch.arange(9000)), memory(torch.arange(9000)))


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    (disk, memory), batches = twins(tmp_path), torch.arange(9000).view(30, 300)
    optimizer = el.optim.Adagrad(disk, lr=0.1)
    with files_limited_to(300_000), pytest.raises(el.InputError, match=str(tmp_path)):
        train(disk, optimizer, batches)
    train(disk, optimizer, batches[disk.table.clock :])
    train(memory, el.optim.Adagrad(memory, lr=0.1), batches)
    assert_same_bits(disk, memory)


def test_a_replacement_that_fills_the_disk_leaves_the_old_rows(tmp_path):
    both, batches = twins(tmp_path), torch.arange(9000).view(30, 300)
    optimizers = [el.optim.Adagrad(table, lr=0.1) for table in both]
    for table, optimizer in zip(both, optimizers, strict=True):
        train(table, optimizer, batches[:20])
        table(batches[0]).sum().backward()

    def replace_rows(table):
        with table.replacing():
            assert table.num_keys == 0
            table.clock = 99
            table.assign(-torch.arange(20_000), torch.ones(20_000, table.dim))

    with files_limited_to(300_000), pytest.raises(el.InputError, match="cannot write"):
        replace_rows(both[0].table)
    for table, optimizer in zip(both, optimizers, strict=True):
        train(table, optimizer, batches[10:])
    assert_same_bits(*both)
    assert both[0].table.stats == both[1].table.stats


def test_a_state_dict_that_fills_the_disk_leaves_the_old_rows(tmp_path):
    both, batches = twins(tmp_path), torch.arange(9000).view(30, 300)
    optimizers = [el.optim.Adagrad(table, lr=0.1) for table in both]
    for table, optimizer in zip(both, optimizers, strict=True):
        train(table, optimizer, batches[:5])
    other = copy.deepcopy(both[1])
    train(other, el.optim.SGD(other, lr=0.1), batches)
    with files_limited_to(300_000), pytest.raises(RuntimeError, match="cannot write"):
        both[0].load_state_dict(other.state_dict())
    assert_same_bits(*both)
    for table, optimizer in zip(both, optimizers, strict=True):
        table.load_state_dict(other.state_dict())
        train(table, optimizer, batches[:10])
    assert_same_bits(*both)


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(el.InputError, match="cannot write a table's rows"):
        twins(tmp_path / "file" / "rows")
