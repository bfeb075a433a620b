"""Other people's models, trainers and runtimes. `make test-peers` installs and runs them."""

import os
import sys
import types

import pytest

# Before any of them is imported: no telemetry, and no look for a newer version.
os.environ |= dict.fromkeys(
    ["ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "DO_NOT_TRACK"], "1"
)
sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)


def _stay_offline(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise ConnectionRefusedError(f"these tests use no network: {event}{arguments}")


sys.addaudithook(_stay_offline)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    """The trainers write logs and checkpoints into the working folder."""
    monkeypatch.chdir(tmp_path)


def pytest_terminal_summary(terminalreporter):
    """Print the table of docs/converting.md."""
    for report in terminalreporter.getreports("passed"):
        for _, line in report.user_properties:
            terminalreporter.write_line(line)
