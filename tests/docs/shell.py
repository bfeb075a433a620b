"""Runs a page's shell commands without starting Python for each."""

import contextlib
import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

from embedloom.cli import main
from tests import processes
from tests.serving.servers import serving

# With no PATH, bash expands every command and hands it over, and runs none.
_LIST_COMMANDS = r"""
PATH=/dev/null
command_not_found_handle() { local IFS=$'\x1f'; echo "$*"; }
"""


def run(script):
    with contextlib.ExitStack() as stack:
        _run(script, stack)


def _run(script, stack):
    listed = subprocess.check_output(["bash", "-ec", _LIST_COMMANDS + script], text=True)
    for line in listed.splitlines():
        match words := line.split("\x1f"):
            case ["embedloom", "serve", *arguments]:
                server = stack.enter_context(serving(Path("server.log"), *arguments))
            case ["curl", url, "-d", body]:
                server.ok(url.removeprefix("localhost:8000"), body.encode())
            case ["embedloom", *arguments]:
                _embedloom(arguments, int(_value(words, "--ranks") or 1))
            case ["torchrun" | "ip", *_] if "embedloom" in words:
                if _value(words, "--node-rank") in (None, "0"):  # All hosts' ranks run here.
                    count = _value(words, "--nproc-per-node") or _value(words, "--nnodes")
                    _embedloom(words[words.index("embedloom") + 1 :], int(count))
            case ["make", target]:
                assert re.search(f"^{target}:", (processes.ROOT / "Makefile").read_text(), re.M)
            case ["python", "-m", module, *_]:
                assert importlib.util.find_spec(module)
            case [program, *_]:
                assert program in ("ip", "pip"), line


def _embedloom(arguments, ranks):
    if arguments[:2] == ["tree", "fit"]:
        arguments += ["--set", "train.steps=2"]  # in place of at least 300
    if ranks > 1:
        processes.on_ranks(ranks, processes.commands, arguments).succeeded()
        return
    differs = arguments[:3] == ["compare", "bf16", "fp32"]
    with pytest.raises(SystemExit) as exit_:
        main(arguments)
    assert exit_.value.code == differs, arguments


def _value(words, option):
    return words[words.index(option) + 1] if option in words else None
