"""Starts the ranks of a job on this machine, and makes sure that none outlives the others.

This imports no torch. Its launchers would add that import to the start of every job, and they kill
ranks that take over 30 seconds to save after a signal.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from embedloom.signals import STOP_SIGNALS, StopRequest

# Local ranks meet through this file, so that no port has to be picked or opened to the network.
STORE_VARIABLE = "EMBEDLOOM_STORE"

_GRACE_SECONDS = 10.0


def is_rank() -> bool:
    """Whether `launch` or torchrun started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def launch(count: int, arguments: Sequence[str]) -> int:
    """Run `python ARGUMENTS` as `count` ranks, and pass a stop signal on to them.

    Returns:
        The job's exit status: 0, a failed rank's, or 128 plus the number of the signal.
    """
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="embedloom-") as folder, StopRequest() as stop:
        try:
            for rank in range(count):
                environment = rank_environment(rank, count, Path(folder) / "store")
                # A rank leaves when its stdin closes, so even SIGKILL here leaves no orphan.
                command = [sys.executable, "-P", *arguments]
                ranks.append(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE))
            return _supervise(ranks, stop)
        finally:
            for process in ranks:
                process.kill()
                process.communicate()


def rank_environment(rank: int, count: int, store: Path) -> dict[str, str]:
    """Return the environment of one of `count` local ranks that meet in the file `store`."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // count)),
        "NCCL_SOCKET_IFNAME": loopback,
        **os.environ,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GLOO_SOCKET_IFNAME": loopback,
        STORE_VARIABLE: str(store),
    }


def _supervise(ranks: list[subprocess.Popen[bytes]], stop: StopRequest) -> int:
    forwarded = False
    while not any(statuses := [process.poll() for process in ranks]):
        if None not in statuses:
            return 0
        if stop.signal and not forwarded:
            # Ranks may have had a Ctrl-C from the terminal, and a second would abort their save.
            for process in ranks:
                process.terminate()
            forwarded = True
        time.sleep(0.05)

    # A rank that was killed has a negative status, and is the cause of the others' failures.
    status, rank = min((status, rank) for rank, status in enumerate(statuses) if status)
    if status < 0:
        if not (stop.signal and -status in STOP_SIGNALS):
            print(f"error: rank {rank} was ended: {signal.strsignal(-status)}", file=sys.stderr)
        return 128 + (stop.signal or -status)
    # The others are about to leave by themselves, and one of them may be printing the cause.
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline and any(process.poll() is None for process in ranks):
        time.sleep(0.05)
    # Whichever signal came here, the ranks were sent SIGTERM.
    return 128 + stop.signal if stop.signal and status > 128 else status
