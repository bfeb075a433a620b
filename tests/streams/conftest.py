import pytest

from tests.cli.conftest import command as command
from tests.streams.events import follow_arguments, mock_topic


@pytest.fixture
def topic():
    with mock_topic() as topic:
        yield topic


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def follow(command, run):
    """Follows a source until it has been idle for a moment."""

    def until_idle(source, *settings, flags=(), status=0):
        idle = f"follow.idle_seconds={2 if str(source).startswith('kafka') else 0.3}"
        return command(*follow_arguments(source, run, idle, *settings, flags=flags), status=status)

    return until_idle
