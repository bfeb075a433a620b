import pytest
import torch

import embedloom as el
from tests.cli.runs import OWN_MODEL, assert_same_bits, records, saved_steps, weights, write_log

SETTINGS = [
    OWN_MODEL,
    "train.epochs=2",
    "train.log_every=4",
    "dense.optimizer=adam",
    "sparse.optimizer=adam",
    "sparse.warmup_steps=9",
]
RESUME = ["--resume"]


# An epoch is six forward calls, and the seventh evaluates.
@pytest.mark.parametrize(
    ("call", "signal", "status", "step"),
    [(3, "SIGINT", 130, 3), (6, "SIGTERM", 143, 6), (7, "SIGTERM", 143, 6), (10, "SIGINT", 130, 9)],
)
def test_a_signal_saves_and_the_run_goes_on_as_if_never_stopped(
    train, tmp_path, monkeypatch, call, signal, status, step
):
    train(tmp_path / "unbroken", *SETTINGS)
    monkeypatch.setenv("TRIP", f"0,{call},{signal}")
    assert "--resume" in train(tmp_path / "run", *SETTINGS, status=status)
    assert saved_steps(tmp_path / "run")[-1] == step
    monkeypatch.delenv("TRIP")
    train(tmp_path / "run", OWN_MODEL, flags=RESUME)
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")


def test_after_a_crash_the_lost_steps_are_taken_and_logged_once(train, tmp_path, monkeypatch):
    train(tmp_path / "unbroken", *SETTINGS, flags=RESUME)
    monkeypatch.setenv("TRIP", "0,10,crash")
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", *SETTINGS, "train.checkpoint_every=7")
    assert records(tmp_path / "run", "train", "step")[-1] == (8,)
    monkeypatch.delenv("TRIP")
    train(tmp_path / "run", OWN_MODEL, flags=RESUME)
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")


def test_a_finished_run_can_be_lengthened(train, tmp_path):
    finished = train(tmp_path / "run", "train.steps=4")
    assert train(tmp_path / "run", flags=RESUME) == finished | {"rows_per_second": 0}
    train(tmp_path / "run", "train.steps=14", flags=RESUME)
    train(tmp_path / "unbroken", "train.steps=14")
    torch.testing.assert_close(
        weights(tmp_path / "run"), weights(tmp_path / "unbroken"), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("settings", "kept"),
    [(["train.keep_last=3"], [4, 5, 6]), (["train.keep_every_hours=1"], [1, 5, 6])],
)
def test_old_checkpoints_are_removed(train, tmp_path, settings, kept):
    train(tmp_path, "train.checkpoint_every=1", *settings)
    assert saved_steps(tmp_path) == kept


def test_tomorrows_files_go_on_as_one_longer_file_would(train, tmp_path):
    header, *rows = write_log(tmp_path / "both.csv", rows=360).read_text().splitlines(True)
    for name, part in [("today.csv", rows[:240]), ("tomorrow.csv", rows[240:])]:
        (tmp_path / name).write_text("".join([header, *part]))
    settings = ["data.shuffle=false", "sparse.optimizer=adam", "data.columns.price.transform=log"]
    train(tmp_path / "unbroken", *settings, data=tmp_path / "both.csv")
    run, tomorrow = tmp_path / "run", tmp_path / "tomorrow.csv"
    train(run, *settings, data=tmp_path / "today.csv")

    assert "--new-data" in train(run, data=tomorrow, flags=RESUME, status=2)
    for _ in range(2):  # a scheduler may run the command again
        assert train(run, data=tomorrow, flags=[*RESUME, "--new-data"])["steps"] == 6
    torch.testing.assert_close(weights(run), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_a_bad_row_late_in_the_evaluation_costs_no_training(train, tmp_path):
    late = write_log(tmp_path / "late.csv", rows=120_000)
    late.write_text(late.read_text() + "7,u1,i1,1.0,a\n")
    message = train(tmp_path / "run", flags=["--eval", late], status=2)
    assert "late.csv" in message
    assert saved_steps(tmp_path / "run") == [6]
    assert train(tmp_path / "run", flags=RESUME)["rows"] == 103


def test_warm_start_takes_the_chosen_tables_and_nothing_else(train, tmp_path):
    train(tmp_path / "old", "train.epochs=2")
    settings = [f"train.warm_start={tmp_path / 'old'}", "train.warm_tables=user_id", "sparse.lr=0"]
    assert train(tmp_path / "new", *settings, "train.steps=1")["steps"] == 1
    old, new = weights(tmp_path / "old"), weights(tmp_path / "new")
    assert torch.equal(new["user_id rows"], old["user_id rows"])
    assert not torch.equal(new["item_id rows"], old["item_id rows"])


def test_warm_start_from_an_imported_checkpoint(train, command, tmp_path):
    parts = tmp_path / "model.ckpt-5-embedding"
    parts.mkdir()
    keys, rows = torch.tensor([-4, 9]), torch.arange(10.0).view(2, 5)
    keys.numpy().tofile(parts / "embed-layer__users:0-part-0.key")
    rows.numpy().tofile(parts / "embed-layer__users:0-part-0.val")
    command("checkpoint", "import", "--from", "easyrec", parts, "--out", tmp_path / "imported")
    source = f"train.warm_start={tmp_path / 'imported'}"
    train(tmp_path / "run", source, "train.warm_tables=user_id=layer__users")
    table = dict(
        zip(*(part.tolist() for part in el.read_table(tmp_path / "run", "user_id")), strict=True)
    )
    assert [table[-4], table[9]] == rows.tolist()
