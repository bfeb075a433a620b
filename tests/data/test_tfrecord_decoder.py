from hypothesis import given
from hypothesis import strategies as st

from tests.data import fuzz
from tests.data.support import example

_VALUES = (
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=100)
    | st.lists(st.floats(width=32))
    | st.lists(st.text())
)


@given(st.dictionaries(st.text(), _VALUES, max_size=5))
def test_what_protobuf_wrote(features):
    assert fuzz.outcome(example(features)) == "same"


def test_varints_of_every_length_at_every_alignment():
    values = [sign * 2**bits for bits in range(63) for sign in (1, -1)]
    for shift in range(64):
        padded = [0] * shift + values
        assert fuzz.ours(example({"a": padded})) == {b"a": padded}


def test_odd_and_damaged_records():
    outcomes = fuzz.run(seed=0, count=1500)
    assert min(outcomes["same"], outcomes["refused by both"]) > 200
    assert outcomes.keys() == {"same", "refused by both"}
