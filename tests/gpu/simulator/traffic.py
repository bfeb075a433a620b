"""Count how often the host waits for the device, and what is copied between them."""

import contextlib
import dataclasses
import sys
import traceback
import warnings

import torch

_watchers = []


@dataclasses.dataclass
class Traffic:
    """On a real GPU, waits are those that torch's sync debug mode sees, and bytes stay 0."""

    stacks: list[str] = dataclasses.field(default_factory=list)
    """For each wait, its cause and where it happened."""
    to_device: int = 0
    to_host: int = 0
    launches: list[str] = dataclasses.field(default_factory=list)
    """The names of the interpreted kernels."""

    @property
    def waits(self):
        return len(self.stacks)

    def __str__(self):
        head = f"{self.waits} waits, {self.to_device} bytes to the device, {self.to_host} back"
        return "\n".join([head, *self.stacks])


@contextlib.contextmanager
def watch():
    """Gives the `Traffic` of all threads within the block."""
    traffic = Traffic()
    _watchers.append(traffic)
    try:
        with _watching_cuda() if torch.cuda.is_available() else contextlib.nullcontext():
            yield traffic
    finally:
        _watchers.pop()


@contextlib.contextmanager
def _watching_cuda():
    def show(message, *_):
        if "called a synchronizing" in str(message):
            count_wait("a synchronizing operation")

    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def count_wait(cause):
    if not _watchers:
        return
    places = [
        f"  {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_stack(sys._getframe())
        if not any(part in frame.f_code.co_filename for part in ("simulator/", "pytest", "pluggy"))
    ]
    for traffic in _watchers:
        traffic.stacks.append("\n".join([cause, *places[:8]]))


def count_bytes(*, to_device=0, to_host=0):
    for traffic in _watchers:
        traffic.to_device += to_device
        traffic.to_host += to_host


def count_launch(name):
    for traffic in _watchers:
        traffic.launches.append(name)
