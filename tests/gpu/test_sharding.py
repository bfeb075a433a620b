import subprocess
import sys
from pathlib import Path


def test_two_ranks_on_gpus_match_one_cpu():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, "--local-addr=127.0.0.1", "-m", "tests.gpu.sharded"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
