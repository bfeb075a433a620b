import contextlib
import importlib.metadata
import os
import pty
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import embedloom as el
from embedloom.data import Dataset
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import build_model
from embedloom.ranking.trained import read_schema
from embedloom.training.config import TrainConfig
from embedloom.training.reports import open_reports
from embedloom.training.run_folder import RunFolder
from embedloom.training.settings import load_config
from tests.cli.runs import OWN_MODEL, ROOT, records, saved_steps, weights, write_log


def test_help_loads_neither_torch_nor_numba():
    trace = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "embedloom", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "train" in trace.stdout
    loaded = {line.rpartition("|")[2].strip() for line in trace.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "numba"}


def test_a_run_reports_what_its_checkpoint_scores(train, command, logs, tmp_path):
    result = train(tmp_path, "train.epochs=5", "train.tensorboard=true")
    assert (result["steps"], result["rows"]) == (30, 103)
    assert result["auc"] > 0.7
    assert records(tmp_path, "eval", "step") == [(6,), (12,), (18,), (24,), (30,)]
    assert result["best_auc"] == max(records(tmp_path, "eval", "auc"))[0]
    keys = [value for name, value in weights(tmp_path).items() if name.endswith(" keys")]
    assert result["keys"] == sum(map(len, keys))

    config = load_config(RankingConfig, [tmp_path / "config.toml"])
    schema = read_schema(RunFolder(tmp_path))
    model = build_model(schema, config).eval()
    el.load(tmp_path / f"checkpoints/step-{result['best_step']:08}", model)
    with Dataset(logs / "test.csv", schema, config.data).batches(1000) as (batch,):
        scores = model(batch).detach().double().sigmoid()
    assert result["auc"] == pytest.approx(roc_auc_score(batch.labels, scores))
    assert result["logloss"] == pytest.approx(log_loss(batch.labels, scores))

    again = command("eval", tmp_path, "--data", logs / "test.csv", "--json")
    assert (again["auc"], again["grouped_auc"]) == (result["auc"], result["grouped_auc"])
    curve = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("eval/auc")
    logged = [(point.step, point.value) for point in curve]
    np.testing.assert_allclose(logged, records(tmp_path, "eval", "step", "auc"), 1e-6)


def test_the_loop_takes_the_steps_of_a_plain_one(train, logs, tmp_path):
    settings = ["dense.optimizer=sgd", "dense.lr=0.4", "dense.warmup_steps=4", "sparse.lr=0.1"]
    train(tmp_path, *settings, "train.log_every=1", "train.clip_norm=0.3", "data.shuffle=false")
    config = load_config(RankingConfig, [tmp_path / "config.toml"])
    schema = read_schema(RunFolder(tmp_path))
    model = build_model(schema, config)
    dense, sparse = torch.optim.SGD(model.parameters()), el.optim.Adagrad(model, lr=0.1)
    expected = []
    with Dataset(logs / "train.csv", schema, config.data).batches(60) as batches:
        for step, batch in enumerate(batches, 1):
            dense.param_groups[0]["lr"] = rate = 0.4 * min(1, step / 4)
            loss = torch.nn.functional.binary_cross_entropy(model(batch).sigmoid(), batch.labels)
            model.zero_grad()
            loss.backward()
            el.clip_grad_norm_(model, 0.3)
            dense.step()
            sparse.step()
            expected.append((step, loss.item(), rate))
    np.testing.assert_allclose(
        records(tmp_path, "train", "step", "loss", "dense_lr"), expected, 1e-4
    )


@pytest.mark.parametrize(
    "settings",
    [
        ["sparse.optimizer=sgd", "dense.optimizer=adam", "dense.betas=0.8,0.9", "model.name=dcn"],
        ["sparse.optimizer=rowwise_adagrad", "train.precision=bf16", "tables.admit_after=3"],
        ["sparse.optimizer=adam", "dense.optimizer=adamw", "dense.weight_decay=0.1"],
        ["sparse.optimizer=adamw", "sparse.weight_decay=0.1", "tables.init=variance_scaling"],
        [
            "sparse.optimizer=ftrl",
            "sparse.lr=1",
            "sparse.l2=0.01",
            OWN_MODEL,
            "model.options.width=4",
        ],
    ],
)
def test_other_optimizers_and_models_learn(train, tmp_path, settings):
    assert train(tmp_path, "train.steps=60", *settings)["auc"] > 0.68


def test_scores_are_corrected_for_dropped_negatives(train, tmp_path):
    data = write_log(tmp_path / "large.csv", rows=6000)
    result = train(tmp_path / "run", "data.keep_negatives=0.2", "train.epochs=2", data=data)
    assert result["steps"] < 110
    assert result["calibration"] == pytest.approx(1, abs=0.2)


def test_evaluation_can_be_cut_short_and_counts_unknown_ids(train, command, logs, tmp_path):
    assert train(tmp_path / "run", "eval.batches=1", "data.columns.tags.kind=ignore")["rows"] == 60
    strangers = tmp_path / "strangers.csv"
    strangers.write_text(
        (logs / "train.csv").read_text().replace(",u", ",v").replace(",vser", ",user")
    )
    result = command("eval", tmp_path / "run", "--data", strangers, "--json")
    assert (result["rows"], result["unknown_id_share"]) == (301, pytest.approx(1 / 3))


def test_early_stopping_keeps_the_best(train, command, logs, tmp_path):
    result = train(tmp_path, "train.epochs=100", "eval.patience=3", "train.keep_last=1")
    assert result["steps"] == result["best_step"] + 3 * 6 < 600
    assert saved_steps(tmp_path) == [result["best_step"], result["steps"]]
    for run in ([tmp_path, "--best"], [min((tmp_path / "checkpoints").iterdir())]):
        assert (
            command("eval", *run, "--data", logs / "test.csv", "--json")["auc"]
            == result["best_auc"]
        )


def test_without_eval_the_end_is_held_out(command, logs, tmp_path):
    assert (
        command("train", "--train", logs / "train.csv", "--out", tmp_path, "--json")["rows"] == 60
    )
    assert "held out" in command.stderr


def test_skipped_rows_are_counted_and_reported(train, command, logs, tmp_path):
    flawed = tmp_path / "flawed.csv"
    flawed.write_text((logs / "train.csv").read_text() + "7,u1,i1,1.0,a\n" * 8)
    assert "flawed.csv, line 303" in train(tmp_path / "run", data=flawed, status=2)
    result = train(tmp_path / "run", "data.skip_bad_rows=true", data=flawed)
    assert (result["skipped_training_rows"], result["skipped_rows"]) == (8, 0)
    assert "Skipped 8 bad rows" in command.stderr
    assert "301 rows, 8 bad rows skipped" in command("eval", tmp_path / "run", "--data", flawed)


def test_a_folder_with_a_run_stays_untouched(train, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    train(tmp_path)
    before = contents()
    assert "already holds a run" in train(tmp_path, "seed=1", status=2)
    assert "tables.dim cannot change" in train(
        tmp_path, "tables.dim=3", flags=["--resume"], status=2
    )
    with RunFolder(tmp_path).claimed():
        assert "in use" in train(tmp_path, "train.epochs=2", flags=["--resume"], status=2)
    assert contents() == before


def test_resume_overwrites_neither_an_export_nor_someones_config(train, command, tmp_path):
    run, export, other = (tmp_path / name for name in ("run", "export", "other"))
    train(run)
    command("export", run, "--out", export)
    other.mkdir()
    (other / "config.toml").write_text("seed = 3")
    assert "is an export" in train(export, flags=["--resume"], status=2)
    assert "is an export" in train(tmp_path / "new", f"train.warm_start={export}", status=2)
    assert "no checkpoint to go on from" in train(other, flags=["--resume"], status=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.epoch=2"], "did you mean train.epochs?"),
        (["model.name=nowhere:Model"], "cannot import nowhere"),
        (["model.name=json:loads"], "no torch.nn.Module class loads"),
        ([OWN_MODEL, "model.options.depth=2"], "depth"),
        ([OWN_MODEL, "model.options.batch_norm=true", "deterministic=true"], "BatchNorm1d"),
        (["train.warm_start=nowhere"], "nowhere"),
        (["tables.ttl_seconds=60"], "data.time"),
        (["tables.memory_budget=9999"], "disk_folder"),
        (["tables.by_name.user.max_keys=5"], "'user' is none of item_id, user_id"),
    ],
)
def test_a_run_that_cannot_start_writes_nothing(train, tmp_path, settings, message):
    assert message in train(tmp_path / "run", *settings, status=2).splitlines()[-1]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("mishap", "message"), [("nan", "loss at step 3 is nan"), ("shape", "one logit per row")]
)
def test_a_failed_start_can_be_tried_again(train, tmp_path, monkeypatch, mishap, message):
    monkeypatch.setenv("TRIP", f"0,3,{mishap}")
    updates = []
    monkeypatch.setattr(el.optim.Adagrad, "step", lambda self: updates.append(self.zero_grad()))
    assert message in train(tmp_path, OWN_MODEL, "train.log_every=1", status=2)
    assert len(updates) == 2
    monkeypatch.undo()
    train(tmp_path, OWN_MODEL, "train.log_every=2")
    assert records(tmp_path, "train", "step") == [(2,), (4,), (6,)]


def test_init_hands_out_a_recipe_as_it_is_or_filled_in(command, tmp_path):
    recipe = ["init", "--recipe", "recsdk-dlrm", "--out"]
    command(*recipe, tmp_path / "copy")
    assert (tmp_path / "copy").read_text() == (ROOT / "recipes/recsdk-dlrm.toml").read_text()
    (tmp_path / "log").write_text("label,i1,c1\n0,5,a\n1,9,b\n")
    command(*recipe, tmp_path / "filled", "--data", tmp_path / "log")
    config = load_config(RankingConfig, [tmp_path / "filled"])
    assert (config.tables.dim, config.data.columns["c1"].table) == (128, "sparse_feature")

    assert "--data" in command(*recipe, tmp_path / "none", "--set", "seed=1", status=2)
    assert "recsdk-dlrm" in command("init", "--recipe", "dlrm", status=2)
    assert "--data or --recipe" in command("init", status=2)
    command(*recipe, new := tmp_path / "new/folder.toml")
    assert command(*recipe, new, status=2) == f"error: {new} already exists. Choose another --out\n"
    assert "Not a directory" in command(*recipe, new / "below-a-file", status=2)
    assert [*new.parent.iterdir()] == [new]


def test_version(command):
    assert command("--version") == f"embedloom {importlib.metadata.version('embedloom')}\n"


def test_init_writes_a_config_that_changes_nothing(command, train, logs, tmp_path):
    config = tmp_path / "mine.toml"
    arguments = ["init", "--data", logs / "train.csv", "--out", config, "--set", "train.epochs=2"]
    command(*arguments, "--set", "tables.by_name.tags.max_keys=99")
    assert tomllib.loads(config.read_text())["data"]["columns"]["tags"]["kind"] == "list"
    assert "#batch_size = 256" in config.read_text()
    plain = train(tmp_path / "plain", "train.epochs=2")
    assert train(tmp_path / "configured", flags=["--config", config])["logloss"] == plain["logloss"]
    assert "already exists" in command(*arguments, status=2)


def test_the_demo_says_that_it_is_synthetic_and_learns(command):
    result = command("demo", "--json")
    assert "synthetic" in command.stderr
    first = float(command.stderr.split("eval: AUC ")[1][:6])
    assert result["auc"] > first + 0.03


def test_the_live_demos_server_learns_two_new_items(command):
    result = command("demo", "--live", "--json")
    launch = next(own for own in result["rounds"] if own["hit"] is not None)
    assert abs(launch["hit"] - launch["flop"]) < 0.1
    assert result["hit"] > result["flop"] + 0.4
    assert result["version"] > launch["version"]
    assert "delta of" in command.stderr


def read_to_the_end(screen):
    """A terminal delivers its text in pieces, and on Linux ends with an error."""
    shown = b""
    with contextlib.suppress(OSError):
        while piece := os.read(screen, 1 << 16):
            shown += piece
    os.close(screen)
    return shown.decode()


def test_a_terminal_gets_a_live_bar(monkeypatch, tmp_path):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with os.fdopen(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        figures = {"loss": 0.5, "dense_lr": 0.01, "sparse_lr": 0.02, "rows_per_second": 1234}
        with open_reports(RunFolder(tmp_path), TrainConfig(), 0, 10) as report:
            print("[bold]a column[/bold]", file=sys.stderr)
            report({"kind": "train", "step": 5, "keys": 77, "peak_memory_bytes": 2e9, **figures})
    shown = read_to_the_end(screen)
    for part in ["━", "loss 0.5000", "0.01/0.02", "1,234 rows/s", "77 keys", "2.0 GB", "[bold]a"]:
        assert part in shown


def test_defaults_reach_the_quality_target_on_criteo(command, real_data, tmp_path):
    train, test = (real_data / f"criteo/{name}.tsv.gz" for name in ("train", "test"))
    result = command("train", "--train", train, "--eval", test, "--out", tmp_path, "--json")
    assert result["rows"] == 27_139
    assert result["auc"] >= 0.757
    assert result["logloss"] <= 0.486


def test_defaults_reach_the_quality_target_on_movietweetings(command, real_data, tmp_path):
    data = real_data / "movietweetings/liked.csv.gz"
    result = command(
        "train", "--train", data, "--set=data.label=liked", "--out", tmp_path, "--json"
    )
    assert result["rows"] == 28_339
    assert result["auc"] >= 0.778


def test_the_recsdk_recipe_runs_on_packed_tfrecords(command, real_data, tmp_path):
    data = real_data / "criteo-tfrecord"
    result = command(
        *["train", "--config", ROOT / "recipes/recsdk-dlrm.toml", "--set", "train.epochs=1"],
        *["--train", data / "train", "--eval", data / "test", "--out", tmp_path, "--json"],
    )
    assert (result["steps"], result["rows"], result["keys"]) == (3, 5120, 76_551)
