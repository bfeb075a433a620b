"""Where compiled kernels are kept."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import embedloom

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


VALUE = """
from embedloom.kernels.cpu.jit import helper

@helper
def value():
    return {}
"""
FILLING = """
from embedloom.kernels.cpu.threads import parallel
from embedloom.keys import (
    middle,
)

@parallel(grain=1)
def fill(_, start, stop, out):
    out[start] = {} + middle.value()
"""
FILL = """
import numpy as np
from embedloom.keys.filling import fill

out = np.zeros(1, int)
fill(1, out)
print(*out)
"""


def test_a_kernel_is_compiled_again_only_if_code_that_it_reaches_has_changed(tmp_path):
    package = tmp_path / "embedloom"
    left_out = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(embedloom.__file__).parent, package, ignore=left_out)
    (tmp_path / "program.py").write_text(FILL)
    (package / "keys/middle.py").write_text("from embedloom.keys.value import value")
    (package / "keys/value.py").write_text(VALUE.format(0))
    for name, text, expected, notices in [
        ("filling", FILLING.format(1), "1", 1),
        ("filling", FILLING.format(22), "22", 1),
        ("value", VALUE.format(300), "322", 1),
        ("unrelated", VALUE.format(4), "322", 0),
    ]:
        (package / f"keys/{name}.py").write_text(text)
        printed, said = run(tmp_path)
        assert (printed, len(said)) == ([expected], notices)
