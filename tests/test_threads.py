"""The suite must reach the kernels' threaded paths, as users' programs do."""

import subprocess
import sys

import torch


def test_the_suite_has_the_threads_of_a_fresh_process():
    ask = [sys.executable, "-c", "import torch; print(torch.get_num_threads())"]
    assert torch.get_num_threads() == int(subprocess.check_output(ask))
