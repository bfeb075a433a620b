"""The file that CONTRIBUTING.md prints is all that a new model takes."""

import json
import re
import subprocess
import sys
import tomllib

from tests.cli.runs import ROOT, write_log

# The first lines put the new file into the package without touching the checkout.
PROGRAM = """
import embedloom.models
embedloom.models.__path__.append("added")

import contextlib, embedloom as el
from embedloom.cli import main

for line in [
    "init --data log.csv --set model.name=deepfm",
    "train --train log.csv --out run --config embedloom.toml --set model.dropout=0.25",
    "export run --out export",
    "eval export --data log.csv --json",
    "train --train log.csv --out other --set model.name=deepfm --set model.dropout=2",
]:
    with contextlib.suppress(SystemExit):
        main(line.split())
"""


def test_a_model_is_added_by_adding_one_file(tmp_path):
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    (source,) = re.findall(r"^```py\n(.*?@register.*?)^```", guide, re.S | re.M)
    (tmp_path / "added").mkdir()
    (tmp_path / "added/deepfm.py").write_text(source)
    write_log(tmp_path / "log.csv", rows=6000)
    program = [sys.executable, "-c", PROGRAM]
    ended = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, check=True)

    assert "DeepFM: the share of" in (tmp_path / "embedloom.toml").read_text()
    model = tomllib.loads((tmp_path / "run/config.toml").read_text())["model"]
    assert (model["name"], model["dropout"], model["top"]) == ("deepfm", 0.25, [200, 200])
    assert json.loads(ended.stdout.splitlines()[-1])["auc"] > 0.7
    (error,) = re.findall("^error: .*", ended.stderr, re.M)
    assert "model.dropout cannot be 2" in error
