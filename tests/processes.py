"""Real processes, forked from a server that has done the slow imports. That spares each seconds."""

import contextlib
import json
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from embedloom.cli import main
from embedloom.distributed.job import joined_job
from embedloom.distributed.launch import STORE_VARIABLE, rank_environment

ROOT = Path(__file__).parents[1]

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preloaded"])


class Ended(NamedTuple):
    statuses: list
    out: str
    err: str

    def succeeded(self):
        assert set(self.statuses) == {0}, self.err
        return self

    def results(self):
        return [json.loads(line) for line in self.out.splitlines()]


def alone(function, *arguments):
    """Call a module's function in a new process, which must end well."""
    return _run(lambda folder: [os.environ.copy()], function, arguments).succeeded()


def on_ranks(count, function, *arguments, variables=None, wait_for=None):
    """Call it on each rank of a job, set up as `--ranks` does. Wait for the first so many."""

    def environments(folder):
        return [
            rank_environment(rank, count, folder / "store") | (variables or {})
            for rank in range(count)
        ]

    return _run(environments, function, arguments, wait_for)


@contextlib.contextmanager
def started(function, *arguments):
    """Call it in a new process, and kill that and its children at the end of the block."""
    _start_server()
    process = _FORKS.Process(target=_lead_a_group, args=(function, arguments))
    process.start()
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _lead_a_group(function, arguments):
    os.setpgrp()
    function(*arguments)


def in_a_group(function, *arguments):
    """For `on_ranks`: join the other ranks first."""
    with joined_job():
        function(*arguments)


def commands(*lines):
    """For `on_ranks`: run `embedloom` with each list of arguments in turn."""
    for line in lines:
        os.environ[STORE_VARIABLE] += "+"  # A store serves one job.
        try:
            main(list(map(str, line)))
        except SystemExit as exit_:
            if exit_.code:
                raise


def _start_server():
    with contextlib.chdir(ROOT):  # where the server finds tests.preloaded
        multiprocessing.forkserver.ensure_running()


def _run(environments, function, arguments, wait_for=None):
    _start_server()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _FORKS.Process(target=_enter, args=(environment, folder, function, arguments))
            for environment in environments(folder)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes[:wait_for]:
                process.join(300)
            statuses = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
        return Ended(statuses, (folder / "out").read_text(), (folder / "err").read_text())


def _enter(environment, folder, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.stdin = os.fdopen(os.pipe()[0])  # A rank leaves when its stdin closes.
    for name, stream in [("out", sys.stdout), ("err", sys.stderr)]:
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream.fileno())
    function(*arguments)
