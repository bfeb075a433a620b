"""The default model from files to scores: its pairs, its counts, and that no label leaks."""

import json
import logging
import math
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score

import embedloom as el
from embedloom import ranking
from embedloom.data import Batch, Column, DataConfig, Dataset, Schema, infer_schema
from embedloom.models.crosses import choose_crosses, find_balanced
from embedloom.nn import tables_of
from embedloom.ranking.task import build_model
from embedloom.serving.export import export
from embedloom.training.settings import load_config
from tests import processes
from tests.cli.runs import assert_same_bits, records

QUICK = ["model.top=[32]", "tables.dim=4", "report.page=false", "train.batch_size=100"]


def log(rows, seed, label):
    """Three id columns. `label` maps them and a generator to the labels."""
    random = np.random.default_rng(seed)
    ids = {name: random.integers(30, size=rows) for name in ("item_id", "shop_id", "user_id")}
    return pa.table({"label": label(ids, random), **ids})


def taste(ids):
    """A coin for each pair of user and item, which neither tells alone."""
    return np.random.default_rng(5).integers(2, size=(30, 30))[ids["user_id"], ids["item_id"]]


def chosen(rows, **config):
    schema = infer_schema(rows, DataConfig(**config))
    return choose_crosses(next(Dataset(rows, schema).batches(len(rows))), schema, 16)


@pytest.mark.parametrize(
    ("label", "pairs"),
    [
        (lambda ids, _: taste(ids), [("item_id", "user_id")]),
        (lambda ids, random: taste(ids) + random.normal(size=6000), [("item_id", "user_id")]),
        (lambda ids, random: ids["user_id"] + ids["item_id"] > random.logistic(30, 5, 6000), []),
        (lambda _, random: random.random(6000) < 0.02, []),
    ],
    ids=["binary", "regression", "additive", "chance"],
)
def test_a_pair_is_chosen_only_if_it_tells_more_than_its_columns(label, pairs):
    assert chosen(log(6000, 0, label), label="label") == pairs


def test_a_pair_that_agrees_only_within_a_session_is_not_chosen():
    sessions = log(900, 0, lambda _, random: random.integers(2, size=900))
    sessions = sessions.append_column("at", pa.array(1_700_000_000 + 60 * np.arange(900)))
    rows = sessions.take(np.random.default_rng(1).permutation(7200) % 900)
    assert chosen(rows.drop_columns("at"))
    assert not chosen(rows, time="at")


def test_a_column_with_a_fixed_number_of_negatives_for_each_positive_is_not_counted():
    rows = log(4000, 0, lambda *_: np.arange(4000) % 4 == 0)
    rows = rows.set_column(3, "user_id", pa.array(np.arange(4000) // 8))
    schema = infer_schema(rows, DataConfig())
    assert find_balanced(next(Dataset(rows, schema).batches(4000)), schema) == ["user_id"]


def test_the_chosen_pairs_are_shown_kept_and_exported_exactly(tmp_path, caplog):
    train, test = (log(rows, rows, lambda ids, _: taste(ids)) for rows in (8000, 1000))
    with caplog.at_level(logging.INFO):
        result = ranking.train(train, test, tmp_path / "run", overrides=[*QUICK, "train.epochs=2"])
    assert "(model.crosses): item_id:user_id\n" in caplog.text
    config = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert config["model"]["crosses"] == [["item_id", "user_id"]]
    assert result["auc"] > 0.99

    export(tmp_path / "run", tmp_path / "export", dtype="int8")
    scores = el.Predictor(tmp_path / "export").predict(test.drop_columns("label"))
    assert roc_auc_score(test["label"], scores) > 0.99
    keys, counts = el.read_table(tmp_path / "export", "user_id.counts")
    users, labels = train["user_id"].to_numpy(), train["label"].to_numpy()
    expected = [np.bincount(users).tolist(), np.bincount(users, labels).tolist()]
    assert counts[keys.argsort()].T.tolist() == expected


def test_random_labels_teach_nothing_over_epochs_ranks_and_a_resume(tmp_path):
    def write(name, seed):
        """Each row has an id of its own, so a label that leaked would be read back exactly."""
        random, path = np.random.default_rng(seed), tmp_path / f"{name}.parquet"
        ids = {"user_id": random.permutation(1500), "item_id": random.integers(700, size=1500)}
        pq.write_table(pa.table({"label": random.integers(2, size=1500), **ids}), path)
        return path

    files = ["--train", write("train", 0), "--eval", write("test", 1)]
    settings = [*QUICK, "deterministic=true", "train.slices=2", "train.log_every=5"]
    settings += ['model.crosses=[["user_id", "item_id"]]', "train.epochs=3", "dense.lr=0.01"]
    settings += ["data.columns.*_id.kind=id", "train.keep_best=false"]

    def train(out, *more):
        sets = [f"--set={setting}" for setting in settings]
        return ["train", "--json", *files, "--out", tmp_path / out, *sets, *more]

    processes.on_ranks(1, processes.commands, train("whole")).succeeded()
    processes.on_ranks(2, processes.commands, train("run", "--set=train.steps=15")).succeeded()
    rest = train("run", "--resume", "--set=train.steps=45")
    processes.on_ranks(1, processes.commands, rest).succeeded()

    assert_same_bits(tmp_path / "run", tmp_path / "whole")
    losses = np.ravel(records(tmp_path / "run", "train", "loss"))
    aucs = np.ravel(records(tmp_path / "run", "eval", "auc"))
    assert (len(losses), len(aucs)) == (9, 3)
    assert losses.min() > math.log(2) - 0.01
    assert aucs == pytest.approx(0.5, abs=0.05)
    assert el.read_table(tmp_path / "run", "user_id:item_id.counts")[1][:, 0].sum() == 1500


def test_a_history_that_says_what_kind_of_user_it_is_helps_a_new_user(tmp_path):
    def visits(rows, seed):
        """Keen users have looked at even items, and like whatever they are shown."""
        random = np.random.default_rng(seed)
        keen = random.integers(2, size=rows)
        history = 2 * random.integers(100, size=(rows, 4)) + keen[:, None]
        items = random.integers(200, size=rows)
        return pa.table({"label": keen, "item_id": items, "history": list(history)})

    settings = [*QUICK, "train.epochs=1", "model.history_loss=0"]
    result = ranking.train(visits(4000, 0), visits(500, 1), tmp_path, overrides=settings)
    assert result["auc"] > 0.95
    assert len(el.read_table(tmp_path, "history.mean")[0]) == 200


def test_counts_have_the_limits_of_their_columns_unless_they_are_given_others():
    schema = infer_schema(log(300, 0, lambda ids, _: taste(ids)), DataConfig())

    def tables(*settings):
        crosses = f"model.crosses={json.dumps([['user_id', 'item_id']])}"
        config = load_config(ranking.RankingConfig, [], [crosses, *settings])
        return tables_of(build_model(schema, config))

    found = tables(
        "tables.dtype=bf16",
        "tables.admit_after=3",
        "tables.by_name.user_id.max_keys=10",
        "tables.by_name.item_id.max_keys=20",
        'tables.by_name={"shop_id.counts" = {max_keys = 5}}',
    )
    limits = {name: table.limits.max_keys for name, table in found.items() if table.counting}
    assert limits == {
        "item_id.counts": 20,
        "shop_id.counts": 5,
        "user_id.counts": 10,
        "user_id:item_id.counts": 10,
    }
    pair = found["user_id:item_id.counts"]
    assert (pair.limits.admit_after, str(pair.dtype)) == (3, "torch.float32")
    with pytest.raises(el.InputError, match=r"'shop\.counts' is none of"):
        tables('tables.by_name={"shop.counts" = {max_keys = 5}}')


def test_it_counts_when_compiled():
    columns = Column(name="a", kind="id"), Column(name="y", kind="label")
    schema = Schema(columns=columns)
    model = build_model(schema, ranking.RankingConfig())
    ids = torch.ones(8, 1, dtype=torch.long)
    batch = Batch(torch.zeros(8, 0), ids, labels=torch.ones(8), names=schema.batch_names)
    optimizer = el.optim.SGD(model.counts)
    torch.compile(model.counts, backend="aot_eager")(batch).sum().backward()
    optimizer.step()
    assert model.counts.tables.eval()(ids)[0].flatten().tolist() == [8, 8]
