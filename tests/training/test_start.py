"""What a run does to reach its first step soon."""

import subprocess
import sys

import pytest
import torch

from embedloom.training.optimizers import _DENSE
from tests.cli.runs import train_arguments, write_log


def test_a_whole_run_never_imports_torchs_compiler(tmp_path):
    for name in "train.csv", "test.csv":
        write_log(tmp_path / name)
    arguments = train_arguments(tmp_path, tmp_path / "run")
    program = [sys.executable, "-X", "importtime", "-m", "embedloom", *arguments]
    trace = subprocess.run(program, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in trace.stderr.splitlines()}
    assert "torch.optim" in loaded
    assert "torch._dynamo" not in loaded


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW"])
def test_a_dense_optimizer_steps_and_calls_hooks_as_torchs(name):
    def train(make):
        weight, calls = torch.nn.Parameter(torch.arange(5.0)), []
        optimizer = make([weight], lr=0.1, fused=True, **({} if name == "SGD" else {"eps": 1e-6}))
        optimizer.register_step_post_hook(lambda *_: calls.append(weight.grad))
        for _ in range(3):
            weight.sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return weight, calls, optimizer.state_dict()["state"]

    expected = train(getattr(torch.optim, name))
    torch.testing.assert_close(train(_DENSE[name.lower()]), expected, rtol=0, atol=0)
