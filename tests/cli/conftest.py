import json

import pytest

from embedloom.cli import main
from tests.cli.runs import train_arguments, write_log


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    """A folder with train.csv and test.csv."""
    folder = tmp_path_factory.mktemp("logs")
    write_log(folder / "train.csv")
    write_log(folder / "test.csv", rows=103, seed=1)
    return folder


@pytest.fixture
def command(capsys):
    """Runs `embedloom` in this process. Gives its JSON, or stderr if it is expected to fail."""

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        out, run.stderr = capsys.readouterr()
        assert exit_.value.code == status, run.stderr
        if status:
            assert not out
            return run.stderr
        return json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def train(command, logs):
    def run(out, *settings, flags=(), status=0, data=None):
        return command(*train_arguments(logs, out, *settings, train=data), *flags, status=status)

    return run
