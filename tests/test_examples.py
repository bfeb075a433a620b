import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import embedloom as el

# `make test-release` names the examples of an earlier revision here.
EXAMPLES = Path(
    os.environ.get("EMBEDLOOM_TEST_DOCS", Path(__file__).parents[1]), "examples"
).resolve()


def assert_learns(output):
    first, *_, last = map(float, re.findall(r"loss (\d+\.\d+)", output))
    assert last < first / 2


@pytest.mark.parametrize("name", ["plain_loop", "converted_model", "two_towers", "with_lightning"])
def test_an_example_learns(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert_learns(capsys.readouterr().out)


def test_the_torchrun_example_learns_and_saves(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", EXAMPLES / "many_ranks.py", tmp_path / "saved"]
    assert_learns(subprocess.check_output(command, text=True, timeout=300))
    assert len(el.read_table(tmp_path / "saved", "item")[0]) == 300
