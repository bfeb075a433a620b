"""Where compiled kernels are kept."""

import os
import subprocess
import sys

PROGRAM = """
from embedloom.kernels.cpu.jit import kernel

@kernel
def double(x):
    return 2 * x

print(double(21), sum(double.stats.cache_hits.values()))
"""


def run(folder):
    environment = os.environ | {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull}
    environment.pop("NUMBA_CACHE_DIR", None)
    return subprocess.check_output([sys.executable, folder / "program.py"], env=environment).split()


def test_a_kernel_is_compiled_once(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    assert [run(tmp_path), run(tmp_path)] == [[b"42", b"0"], [b"42", b"1"]]


def test_it_runs_where_nothing_can_be_written(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "__pycache__").touch()  # Unlike permissions, this stops root too.
    assert run(tmp_path) == [b"42", b"0"]
