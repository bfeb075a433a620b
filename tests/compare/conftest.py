import json

import pytest

from embedloom.cli import main


@pytest.fixture
def command(capsys):
    """Runs `embedloom` in this process. Gives its JSON or text, or the message of a refusal."""

    def run(*arguments, status):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        out, error = capsys.readouterr()
        assert exit_.value.code == status, out + error
        if status == 2:
            assert not out
            return error
        return json.loads(out) if "--json" in arguments else out

    return run
