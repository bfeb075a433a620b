"""The error kernels, against plain Python."""

import math
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from embedloom.compare.arrays import Place, compare_by_key, measure
from embedloom.compare.options import CompareOptions
from tests.oracle import EXTREME_KEYS

FORMATS = {
    torch.float16: (16, lambda x: struct.pack(">e", x)),
    torch.bfloat16: (32, lambda x: struct.pack(">f", x)[:2]),
    torch.float32: (32, lambda x: struct.pack(">f", x)),
    torch.float64: (64, lambda x: struct.pack(">d", x)),
}


def place_among_floats(value, dtype):
    return int.from_bytes(FORMATS[dtype][1](abs(value))) * (-1 if value < 0 else 1)


@pytest.mark.parametrize("dtype", FORMATS)
@given(data=st.data())
def test_errors_of_any_floats(dtype, data):
    width = FORMATS[dtype][0]
    odd = st.sampled_from([math.nan, math.inf, -math.inf, 0.0, -0.0])
    number = st.floats(-60000, 60000, width=width) | odd
    pairs = data.draw(
        st.lists(st.tuples(number, number) | number.map(lambda x: (x, x)), min_size=1)
    )
    test, golden = torch.tensor(pairs, dtype=dtype).T
    errors = measure(test, golden, CompareOptions(exact=True))

    pairs = list(zip(test.tolist(), golden.tolist(), strict=True))
    unequal = [(t, g) for t, g in pairs if t != g and not (math.isnan(t) and math.isnan(g))]
    finite = [(t, g) for t, g in unequal if math.isfinite(t) and math.isfinite(g)]
    assert errors.unequal == errors.beyond == len(unequal)
    assert errors.not_finite == len(unequal) - len(finite)
    assert errors.absolute == pytest.approx(
        max((abs(t - g) for t, g in finite), default=0), 1e-6, 0
    )
    ulps = (abs(place_among_floats(t, dtype) - place_among_floats(g, dtype)) for t, g in finite)
    assert errors.ulp == max(ulps, default=0)
    assert len(errors.worst) == min(10, len(unequal))


@pytest.mark.parametrize("dim", [1, 7, 300])
def test_rows_are_joined_by_key(dim):
    random = torch.Generator().manual_seed(dim)
    count = 100_000 // dim
    keys = torch.tensor([*EXTREME_KEYS, *range(5, count - 5)])
    golden = torch.randn(len(keys), dim, generator=random)
    test = golden + 0.01 * torch.randn(golden.shape, generator=random)
    order = 2 + torch.randperm(len(keys) - 2, generator=random)
    key_sets, weights = compare_by_key(
        Place(1, "lookup", "item"),
        {"key": keys[order], "weight": test[order]},
        {"key": keys[:-3], "weight": golden[:-3]},
        CompareOptions(rtol=2**-7, atol=2**-6),
        {},
    )
    assert key_sets.only_golden.lowest == sorted(keys[:2].tolist())
    assert key_sets.only_test.lowest == keys[-3:].tolist()

    keys, test, golden = keys[2:-3], test[2:-3], golden[2:-3]
    error, off = (test - golden).abs(), ~torch.isclose(test, golden, 2**-7, 2**-6)
    assert (weights.errors.values, weights.errors.beyond) == (off.numel(), off.sum())
    assert weights.errors.relative == pytest.approx(float((error / golden.abs()).max()))
    assert weights.errors.norm == pytest.approx(float(error.norm() / golden.norm()), rel=1e-3)
    worst = (error * off).amax(1).topk(10).indices
    assert [entry.key for entry in weights.errors.worst] == keys[worst].tolist()


def test_integers_get_no_tolerance():
    test, golden = torch.tensor([2**63 - 1, 2**60 + 1, 5]), torch.tensor([-(2**63), 2**60, 5])
    errors = measure(test, golden, CompareOptions(rtol=1, atol=1e30))
    assert (errors.beyond, errors.absolute) == (2, 2.0**64)
    assert [entry.index for entry in errors.worst] == [0, 1]


@pytest.mark.parametrize(
    ("scale", "atol"), [(1e-6, 1e-8), (0.01, 1e-4), (1, 1e-4), (10, 1e-4), (1000, 1e-2)]
)
def test_the_default_atol_follows_very_small_and_very_large_arrays(scale, atol):
    test, golden = torch.tensor([[scale, 0.9 * atol, 1.1 * atol], [scale, 0, 0]])
    assert [worst.index for worst in measure(test, golden, CompareOptions()).worst] == [2]
    assert measure(test, golden, CompareOptions(atol=2 * atol)).beyond == 0


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint64, torch.complex64, torch.float8_e5m2])
def test_other_dtypes(dtype):
    test, golden = (torch.from_numpy(np.array(row)).to(dtype) for row in ([1, 0, 1], [1, 1, 1]))
    assert measure(test, golden, CompareOptions()).beyond == 1
