import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from embedloom import InputError, to_keys
from embedloom.keys import MISSING_KEY

MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"]
BIG = 2**53 + 1

# Stored tables depend on these. They must never change.
GOLDEN = {
    "0": 0,
    "-1": -1,
    "260": 260,
    "260.00": 260,
    "9223372036854775807": 2**63 - 1,
    "-9223372036854775808": -(2**63),
    "9223372036854775808": -(2**63),
    "18446744073709551615": -1,
    "": -1205034819632174695,
    "007": -5647975354166609820,
    "12e45678": -8545009391078689228,
    "-0": -8190104675684289943,
    "+1": 711182520069386970,
    "1.5": 8474032230287774941,
    "260.": 8157463737758509373,
    "18446744073709551616": 487882369763067291,
    "68fd1e64": 6718470718629228516,
    "Zürich": -8795003695103573383,
    "123e4567-e89b-12d3-a456-426614174000": -8372326485770592481,
}


def signed(value):
    return (value + 2**63) % 2**64 - 2**63


def oracle(text):
    if text in MISSING:
        text = ""
    whole = re.fullmatch(r"(0|-?[1-9][0-9]*)(\.0+)?", text)
    if whole and -(2**63) <= int(whole[1]) < 2**64:
        return signed(int(whole[1]))
    return signed(xxhash.xxh64_intdigest(text.encode()))


def test_golden_keys():
    assert dict(zip(GOLDEN, to_keys(list(GOLDEN)).tolist(), strict=True)) == GOLDEN


@given(
    st.lists(
        st.text(max_size=100)
        | st.text("0123456789-.e", max_size=22)
        | st.integers(-(2**65), 2**65).map(str)
        | st.sampled_from(MISSING),
        max_size=30,
    )
)
def test_text_follows_the_rule(texts):
    assert to_keys(texts).tolist() == [oracle(text) for text in texts]


def test_every_length_of_text_and_both_ends_of_the_range():
    texts = ["".join(chr(97 + (i * n) % 26) for i in range(n)) for n in range(130)]
    texts += [str(edge + step) for edge in (-(2**63), 2**63, 2**64) for step in range(-12, 12)]
    assert to_keys(texts).tolist() == [oracle(text) for text in texts]


@pytest.mark.parametrize(
    "ids",
    [
        [BIG, None],
        [BIG, float("nan")],
        [str(BIG), "NA"],
        [f"{BIG}.0", pd.NA],
        [Decimal(BIG), b""],
        pa.array([BIG, None]),
        pa.chunked_array([[BIG], [None]]),
        pa.array([str(BIG), None]).dictionary_encode(),
        pd.Series([BIG, None], dtype="Int64"),
        pd.Series([str(BIG), None]),
        pd.Series([BIG, None], dtype="int64[pyarrow]"),
        pd.Series(pd.Categorical.from_codes([0, -1], [BIG])),
        np.array([str(BIG), ""]),
    ],
)
def test_a_large_id_beside_a_missing_one_stays_exact(ids):
    assert to_keys(ids).tolist() == [BIG, MISSING_KEY]


def test_shapes_and_types():
    assert to_keys("7").shape == ()
    assert to_keys([]).dtype == torch.int64
    assert to_keys([["1", 2], [3.0, True]]).tolist() == [[1, 2], [3, 1]]
    assert to_keys(np.array([2**64 - 1], np.uint64)).tolist() == [-1]
    assert to_keys(torch.tensor([2**64 - 1], dtype=torch.uint64)).tolist() == [-1]
    assert to_keys(torch.tensor([[260.0, 1.5]])).tolist() == [[260, oracle("1.5")]]
    assert to_keys(pd.DataFrame({"a": [BIG], "b": [2.0]})).tolist() == [[BIG, 2]]


@pytest.mark.parametrize(
    "ids",
    [
        [2.0**53],
        np.array([2**24], np.float32),
        [float("inf")],
        torch.ones(1, dtype=torch.bfloat16),
        [object()],
        [[1], [2, 3]],
    ],
)
def test_what_may_have_lost_digits_or_is_no_id_is_refused(ids):
    with pytest.raises(InputError):
        to_keys(ids)
