"""Sharded against unsharded, with real processes over gloo."""

import json

import pytest

from tests.distributed.cases import CASES, run_all
from tests.processes import in_a_group, on_ranks


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    on_ranks(3, in_a_group, run_all, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("case", CASES)
def test_three_ranks_match_one(results, case):
    outcomes = [rank.get(case, "not reached") for rank in results]
    assert outcomes == ["passed"] * 3, "\n".join(outcomes)
