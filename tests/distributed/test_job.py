"""The watchdog spares ranks that are only busy, and torchrun's hosts can be replaced."""

import contextlib
import ctypes
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.launcher import LaunchConfig, elastic_launch

import embedloom as el
from embedloom.distributed import job
from tests import processes

QUICK_PING = 0.1  # The watchdog then gives up on a rank after two seconds.
BUSY_SECONDS = 3


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def be_busy(port):
    """Rank 1 is late for `new_group` twice: it sleeps, and then it holds the GIL."""
    job.PING_SECONDS = QUICK_PING
    job.QUEUED_REPLIES = 35  # So few that they run out unless they are replaced.
    del os.environ[processes.STORE_VARIABLE]  # They meet in a TCP store, as under torchrun.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with job.joined_job():
        for sleep in time.sleep, ctypes.PyDLL(None).sleep:
            if dist.get_rank() == 1:
                sleep(BUSY_SECONDS)
            dist.new_group(backend="gloo")


def test_a_busy_rank_is_not_taken_for_dead():
    assert processes.on_ranks(2, be_busy, free_port()).succeeded().err == ""


def fill_the_disk():
    with job.joined_job():
        if dist.get_rank() == 1:
            Path("/dev/full").write_text("text")


def test_an_error_of_the_system_gets_one_message():
    ended = processes.on_ranks(2, fill_the_disk)
    assert ended.statuses == [2, 2]
    assert ended.err == "error: rank 1: [Errno 28] No space left on device\n"


@contextlib.contextmanager
def own_loop():
    el.parallelize(el.Embedding(2, name="item"))
    yield
    dist.barrier()


def rank_of_an_elastic_job(joined, folder):
    """Rank 1 fails in the first attempt, and takes its host with it in the second."""
    with joined():
        restarts = [None, None]
        dist.all_gather_object(restarts, int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        if dist.get_rank() == 0:
            with (folder / "attempts").open("a") as attempts:
                print(*sorted(restarts), file=attempts)
        dist.barrier()
        attempt = len((folder / "attempts").read_text().splitlines())
        if attempt < 3 and os.environ["HOST"] == "second":
            if attempt == 2:
                os.kill(os.getppid(), signal.SIGKILL)
            os._exit(1)


def torchrun(host, backend, port, joined, folder):
    """The agent that `torchrun --nnodes 2 --max-restarts 3` runs on a host."""
    os.environ.update(HOST=host, GLOO_SOCKET_IFNAME="lo")
    if backend == "c10d":  # Without this, torch's agent on the new host never starts its ranks.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    job.PING_SECONDS = QUICK_PING
    is_first = host == "first"
    config = LaunchConfig(
        min_nodes=2,
        max_nodes=2,
        nproc_per_node=1,
        run_id="job",
        rdzv_backend=backend,
        rdzv_endpoint=f"127.0.0.1:{port}",
        rdzv_configs={"rank": 0 if is_first else 1, "is_host": is_first, "keep_alive_interval": 1},
        local_addr="127.0.0.1",
        max_restarts=3,
        start_method="fork",
    )
    elastic_launch(config, rank_of_an_elastic_job)(joined, folder)


@pytest.mark.parametrize(
    ("backend", "joined"),
    [("static", job.joined_job), ("c10d", job.joined_job), ("static", own_loop)],
)
def test_a_host_can_be_replaced_after_a_restart(backend, joined, tmp_path):
    """With `static`, the store also holds the keys of the earlier attempts."""
    setup = backend, free_port(), joined, tmp_path
    with processes.started(torchrun, "first", *setup) as first:
        with processes.started(torchrun, "second", *setup) as second:
            second.join(60)
            assert second.exitcode == -signal.SIGKILL
        with processes.started(torchrun, "replacement", *setup) as replacement:
            replacement.join(60)
            first.join(10)
            assert (first.exitcode, replacement.exitcode) == (0, 0)
    assert (tmp_path / "attempts").read_text().splitlines() == ["0 0", "1 1", "0 2"]
