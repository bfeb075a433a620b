import json

import torch

import embedloom as el
from tests.checkpoint.support import Job


def test_inspect(tmp_path, command):
    path = tmp_path / "checkpoints" / "step-00000002"
    job = Job().train(2).save(path, state={"step": 2})
    summary = json.loads(command("inspect", tmp_path, "--json").out)
    assert summary["path"] == str(path)
    assert summary["bytes"] == sum(file.stat().st_size for file in path.glob("data-*/*"))
    assert summary["state"] == {"step": 2}
    item = summary["tables"]["item"]
    assert (item["keys"], item["dim"]) == (job.model.item.num_keys, 5)
    assert item["slots"] == ["exp_avg", "exp_avg_sq"]
    lines = [line.split()[:4] for line in command("inspect", tmp_path).out.splitlines()]
    assert ["item", str(item["keys"]), "5", "float32"] in lines


def test_names_stay_text(tmp_path, command):
    table = el.Embedding(dim=2, name="../[red]\x1b[2J")
    table(torch.arange(3))
    el.save(tmp_path / "saved", table)
    assert r"../[red]\x1b[2J" in command("inspect", tmp_path / "saved").out
    command("export", "--to", "mxrec", tmp_path / "saved", "--out", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "saved"]


def test_verify(tmp_path, command):
    assert "holds no checkpoint" in command("verify", tmp_path, status=2).err
    Job().train(1).save(tmp_path)
    assert "is whole" in command("verify", tmp_path).out
    rows, slots = sorted(tmp_path.rglob("table0-*"))
    rows.unlink()
    slots.write_bytes(slots.read_bytes()[:-4] + b"junk")
    result = json.loads(command("verify", tmp_path, "--json", status=1).out)
    assert not result["ok"]
    assert result["problems"][0] == f"{rows} is missing"
    assert f"{slots} was altered" in result["problems"][1]
    assert f"{rows} is missing" in command("inspect", tmp_path).err
