"""Sharded against unsharded, with real processes over gloo."""

import json
import subprocess
import sys

import pytest

from tests.distributed.cases import CASES


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", "tests.distributed.cases", folder]
    subprocess.run(command, cwd=pytestconfig.rootpath, timeout=400, check=False)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("case", CASES)
def test_three_ranks_match_one(results, case):
    outcomes = [rank.get(case, "not reached") for rank in results]
    assert outcomes == ["passed"] * 3, "\n".join(outcomes)
