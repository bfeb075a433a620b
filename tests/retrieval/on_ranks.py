"""Runs a JSON list of commands on two ranks that are started once."""

import json
import sys

from embedloom.cli import main
from embedloom.training.launch import is_rank, launch

if __name__ == "__main__":
    if not is_rank():
        sys.exit(launch(2, [__file__, sys.argv[1]]))

    from embedloom.training.job import joined_job

    with joined_job():
        for command in json.loads(sys.argv[1]):
            try:
                main(list(map(str, command)))
            except SystemExit as done:
                if done.code:
                    raise
