"""Where compiled kernels are kept."""

import os
import subprocess
import sys

PROGRAM = """
from embedloom.kernels.cpu.jit import helper, kernel

@helper
def add(x, y):
    return x + y

@kernel
def double(x):
    return add(x, x)

print(double(21), double(0.5), sum(double.stats.cache_hits.values()))
"""


def run(folder):
    environment = os.environ | {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull}
    environment.pop("NUMBA_CACHE_DIR", None)
    program = [sys.executable, folder / "program.py"]
    ended = subprocess.run(program, env=environment, capture_output=True, text=True, check=True)
    return ended.stdout.split(), ended.stderr.splitlines()


def test_a_kernel_is_compiled_once_with_one_notice(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    printed, [notice] = run(tmp_path)
    assert printed == ["42", "1.0", "0"]
    assert notice.startswith("Compiling kernels")
    assert run(tmp_path) == (["42", "1.0", "2"], [])


def test_it_runs_where_nothing_can_be_written(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "__pycache__").touch()  # Unlike permissions, this stops root too.
    printed, [notice] = run(tmp_path)
    assert printed == ["42", "1.0", "0"]
    assert "NUMBA_CACHE_DIR" in notice
