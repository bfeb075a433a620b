"""New rows, buckets and rounding are part of the stored formats: these values never change."""

import pytest
import scipy.stats
import torch
import xxhash

import embedloom as el
from embedloom.tables import buckets_of
from tests.oracle import EXTREME_KEYS, contents, mix64, new_row

KEYS = torch.tensor(EXTREME_KEYS)


def digest(tensor):
    return xxhash.xxh64_hexdigest(tensor.detach().view(torch.uint8).numpy().tobytes())


def test_buckets():
    assert mix64(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output for the seed 0.
    assert buckets_of(KEYS).tolist() == [mix64(key) >> 54 for key in EXTREME_KEYS]


def test_a_row_depends_on_seed_name_and_key_alone():
    torch.manual_seed(99)
    rows = el.Embedding(19, name="né", seed=5)(KEYS.flip(0)).flip(0)
    assert torch.equal(rows, torch.stack([new_row("né", key, 19, seed=5) for key in EXTREME_KEYS]))


@pytest.mark.parametrize(
    ("options", "golden"),
    [
        ({}, "9baf90cf5b0772e0"),
        ({"init": el.init.TruncatedNormal(mean=1, std=2)}, "271b56e0a2e4f902"),
        ({"init": el.init.Uniform(-1, 3)}, "49515c949a264404"),
        ({"init": el.init.VarianceScaling(2)}, "26aba1897e7ca5d9"),
        ({"dtype": torch.bfloat16}, "1a0a8e3c8dcab518"),
        ({"dtype": torch.float16}, "302faacd7baf706c"),
    ],
)
def test_golden_rows_after_a_step(options, golden):
    table = el.Embedding(19, name="item", seed=7, **options)
    optimizer = el.optim.SGD(table, lr=2**-12)
    table(KEYS).sum().backward()
    optimizer.step()
    assert digest(contents(table)[1]) == golden


@pytest.mark.parametrize(
    ("init", "distribution"),
    [
        (el.init.Normal(mean=1, std=2), scipy.stats.norm(1, 2)),
        (el.init.TruncatedNormal(std=3), scipy.stats.truncnorm(-2, 2, scale=3)),
        (el.init.Uniform(-1, 3), scipy.stats.uniform(-1, 4)),
        (el.init.VarianceScaling(4), scipy.stats.norm(0, 0.5)),
        (el.init.VarianceScaling(4, "uniform"), scipy.stats.uniform(-(0.75**0.5), 3**0.5)),
    ],
)
def test_distributions(init, distribution):
    rows = el.Embedding(16, name="t", init=init)(torch.arange(10_000)).detach()
    assert scipy.stats.kstest(rows.flatten(), distribution.cdf).pvalue > 0.01
    low, high = distribution.support()
    assert low <= rows.min() <= rows.max() <= high
    neighbours = torch.cat([rows[:-1], rows[1:]], dim=1)
    assert (neighbours.t().corrcoef() - torch.eye(32)).abs().max() < 0.05


@pytest.mark.parametrize(
    ("dtype", "start"), [(torch.bfloat16, 1), (torch.float16, -1), (torch.float16, 2**-20)]
)
def test_rounding_keeps_updates_that_are_too_small_to_store(dtype, start):
    table = el.Embedding(50, name="t", dtype=dtype, init=el.init.Constant(start))
    optimizer, change = el.optim.SGD(table, lr=1), start * 2**-13
    for _ in range(40):
        (table(torch.arange(1000)) * -change).sum().backward()
        optimizer.step()
    moved = contents(table)[1].double() - start
    assert moved.mean() == pytest.approx(40 * change, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_reads_as_in_torch(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 4)
    table, keys = el.Embedding(4, name="t", dtype=dtype), torch.arange(2**14)
    table.assign(keys, values)
    torch.testing.assert_close(table(keys), values.float(), rtol=0, atol=0, equal_nan=True)
