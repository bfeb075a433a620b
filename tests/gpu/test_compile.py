"""What the interpreter cannot show: that the kernels compile for sm_90, and to what."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from triton.runtime import build

import embedloom as el
from embedloom.kernels.cuda.launching import launch

VECTOR_KERNELS = "_create", "_expand", "_pool", "_sum_pieces", "_sum_keys", "_update"


def test_every_kernel_compiles_to_exactly_rounded_code_with_wide_accesses():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compiling"],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert sorted({name.split()[0] for name in result["instructions"]}) == result["declared"]
    for name, instructions in result["instructions"].items():
        inexact = [i for i in instructions if re.search(r"^fma|\.approx|\.full|\.ftz", i)]
        assert not inexact, name
        if name.split()[0] in VECTOR_KERNELS:
            is_wide = any(re.match(r"(ld|st)\.global.*\.v4\.b32", i) for i in instructions)
            assert is_wide == ("'align': 4" in name), name


def test_a_machine_without_a_c_compiler_is_told_so(device, monkeypatch, tmp_path):
    def first_launch():
        build._build("launcher", "launcher.c", str(tmp_path), [], [], [], [])

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(el.InputError, match="Triton needs a C compiler"):
        launch({(1,): lambda **_: first_launch()}, device, (1,))
