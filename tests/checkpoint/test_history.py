from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from torch import nn

import embedloom as el
from embedloom.checkpoint import History, read_state, saving
from embedloom.errors import InputError


def save(history, step):
    el.save(history.path(step), nn.Identity(), state={"step": step}, rng=False)


def test_a_run_stands_for_its_newest_whole_checkpoint(tmp_path):
    history = History(tmp_path / "checkpoints")
    assert history.newest() is None
    for step in 9, 99_999_999, 100_000_000:
        save(history, step)
    history.path(100_000_001).mkdir()
    for path in tmp_path, history.folder, history.newest() / "manifest.json":
        assert read_state(path) == {"step": 100_000_000}


def test_keeps_the_last_the_best_and_one_every_so_often(tmp_path, monkeypatch):
    history, start = History(tmp_path), datetime(2030, 1, 1, tzinfo=UTC)
    (tmp_path / "step-mine").mkdir()
    for step in range(12):
        now = start + timedelta(minutes=25 * step)
        monkeypatch.setattr(saving, "datetime", SimpleNamespace(now=lambda zone, now=now: now))
        save(history, step)
        history.prune(keep_last=2, keep_steps=[3], every_hours=2)
    assert history.steps() == [0, 3, 5, 10, 11]
    history.prune(keep_last=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-00000011", "step-mine"]
    with pytest.raises(InputError, match="at least the last"):
        history.prune(keep_last=0)


def test_pruning_a_link_spares_the_checkpoint_that_it_points_to(tmp_path):
    theirs, mine = History(tmp_path / "theirs"), History(tmp_path / "mine")
    save(theirs, 1)
    save(mine, 2)
    mine.path(1).symlink_to(theirs.path(1))
    mine.prune(keep_last=1)
    assert mine.steps() == [2]
    assert read_state(theirs.folder) == {"step": 1}
