import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import embedloom as el
from embedloom.retrieval import Retriever
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.export import TreeExport
from embedloom.retrieval.rounds import next_end, round_ends
from tests import processes
from tests.retrieval.support import ITEMS, SMALL, SMALL_WINDOW, USERS, sequences, sets, write_log


@pytest.fixture
def fit(command, world):
    def run(out, *settings, flags=(), data=world / "log.csv", status=0):
        arguments = "--data", data, "--out", out, "--json", *flags, *sets(*SMALL, *settings)
        return command("tree", "fit", *arguments, status=status)

    return run


def exported(run):
    export = TreeExport.open(run)
    return {"keys": export.catalogue.keys, "vectors": export.vectors, **export.weights.dense()}


def assert_same_bits(first, second):
    torch.testing.assert_close(exported(first), exported(second), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        ["tree.children=3"],
        ["model.scorer=hstu"],
        ["loss.kind=binary"],
        SMALL_WINDOW,
        [*SMALL_WINDOW, "loss.kind=binary"],
    ],
    ids=["softmax", "hstu", "binary", "window", "window-binary"],
)
def test_learns_the_next_item_and_reports_what_retrieval_gives(fit, tmp_path, settings):
    result = fit(tmp_path, "train.steps=80", *settings)
    walks = list(sequences().values())
    times = [1_700_000_000 + 60 * np.arange(len(walk)) for walk in walks]
    found = Retriever(tmp_path).retrieve_batch(
        [walk[:-1] for walk in walks],
        exclude_seen=True,
        times=[own[:-1] for own in times],
        now=[own[-1] for own in times],
    )
    ranks = [row.ids.index(walk[-1]) for row, walk in zip(found, walks, strict=True)]
    assert result["hit_rate"] == {str(k): sum(r < k for r in ranks) / USERS for k in (10, 50, 200)}
    gains = [(rank < 10) / np.log2(rank + 2) for rank in ranks]
    assert result["ndcg"]["10"] == pytest.approx(np.mean(gains))
    assert result["coverage"]["10"] == len({i for row in found for i in row.ids[:10]}) / len(ITEMS)
    assert sum(rank < 3 for rank in ranks) > 0.8 * USERS
    assert (result["rows"], result["items"], result["steps"]) == (USERS, len(ITEMS), 80)


def test_the_held_out_items_leave_no_trace(fit, tmp_path):
    walks = sequences()
    other = {user: [*items[:-1], ITEMS[0]] for user, items in walks.items()}
    for name, log in ("a", walks), ("b", other):
        fit(tmp_path / name, "train.steps=4", data=write_log(tmp_path / f"{name}.csv", log))
    assert_same_bits(tmp_path / "a", tmp_path / "b")


def test_no_holdout_trains_on_the_last_items(fit, tmp_path):
    log = write_log(tmp_path / "log.csv", {f"u{n}": [f"a{n % 9}", f"b{n % 9}"] for n in range(90)})
    result = fit(tmp_path / "run", "train.steps=60", data=log, flags=["--no-holdout"])
    assert result["hit_rate"] is None
    found = Retriever(tmp_path / "run").retrieve_batch([[f"a{n}"] for n in range(9)], top=1)
    assert [row.ids for row in found] == [[f"b{n}"] for n in range(9)]


def test_the_stages_add_up_to_fit(command, fit, world, tmp_path):
    staged, data = tmp_path / "staged", ["--data", world / "log.csv"]
    whole = fit(tmp_path / "whole", "train.steps=9")
    command("tree", "init", *data, "--out", staged, *sets(*SMALL, "train.steps=9"))
    assert "has not been trained" in command("tree", "cluster", staged, status=2)
    command("tree", "train", staged, *data)
    first = Catalogue.load(staged).digest
    command("tree", "cluster", staged)
    assert TreeExport.open(staged).catalogue.digest == first != Catalogue.load(staged).digest
    assert command("tree", "train", staged, *data, "--json")["hit_rate"] == whole["hit_rate"]
    assert_same_bits(staged, tmp_path / "whole")

    command("tree", "cluster", staged, *sets("tree.children=5"))
    later = write_log(tmp_path / "later.csv", sequences(seed=5) | {"x": ["unheard", *ITEMS[:2]]})
    result = command("tree", "train", staged, "--data", later, "--json", *sets("loss.negatives=3"))
    assert (result["steps"], result["children"]) == (14, 5)
    assert "1 new items join" in command.stderr


def test_rounds_share_the_steps():
    config = RetrievalConfig(train={"epochs": 2, "batch_size": 10}, tree={"rounds": 3})
    assert round_ends(config, events=41) == [4, 7, 10]
    assert [next_end([4, 7, 10], step, resume=False) for step in (0, 4, 5, 10)] == [4, 7, 9, 14]
    assert [next_end([4, 7, 10], step, resume=True) for step in (5, 11, 14)] == [7, 14, 18]


def test_two_ranks_give_the_same_bits_and_the_same_results(command, fit, world, tmp_path):
    described = ["--items", world / "items.csv", "--users", world / "users.csv"]
    settings = ["deterministic=true", "train.slices=2", "train.steps=6"]
    alone = fit(tmp_path / "one", *settings, flags=described)
    fit(
        tmp_path / "plain", "train.steps=2", "tree.rounds=1", "dense.optimizer=sgd", flags=described
    )
    data, fitting = ["--data", world / "log.csv"], ["tree", "fit", *described, *sets(*SMALL)]
    retrieving = ["tree", "retrieve", tmp_path / "one", *data, *described[2:], "--batch-size", 7]
    command(*retrieving, "--out", tmp_path / "one.parquet")
    commands = [
        [*fitting, *data, "--out", tmp_path / "two", "--json", *sets(*settings)],
        [
            *fitting,
            *data,
            "--out",
            tmp_path / "plain two",
            *sets("train.steps=2", "tree.rounds=1", "dense.optimizer=sgd"),
        ],
        [*retrieving, "--out", tmp_path / "two.parquet"],
    ]
    done = processes.on_ranks(2, processes.commands, *commands).succeeded()

    assert json.loads(done.out.partition("\n")[0])["hit_rate"] == alone["hit_rate"]
    assert_same_bits(tmp_path / "one", tmp_path / "two")
    plain = (exported(tmp_path / name) for name in ("plain", "plain two"))
    torch.testing.assert_close(*plain, rtol=0, atol=5e-4)
    one, two = (pq.read_table(tmp_path / f"{name}.parquet").to_pydict() for name in ("one", "two"))
    torch.testing.assert_close(
        one.pop("recall_scores"), two.pop("recall_scores"), rtol=0, atol=1e-4
    )
    assert one == two


def test_user_features_speak_for_users_without_history(command, fit, world, tmp_path):
    fit(tmp_path, "train.steps=100", flags=["--users", world / "users.csv"])
    retriever = Retriever(tmp_path)
    for group in range(4):
        found = retriever.retrieve([], {"city": f"city{group}", "age": 22.5}, top=3)
        assert {item[:2] for item in found.ids} == {f"g{group}"}
    with pytest.raises(el.InputError, match="needs the user features"):
        retriever.retrieve([])

    (tmp_path / "rows.csv").write_text("age,city,history\n22.5,city3,\n")
    retrieving = "tree", "retrieve", tmp_path, "--out", tmp_path / "out.parquet", "--top", 3
    command(*retrieving, "--data", tmp_path / "rows.csv")
    assert pq.read_table(tmp_path / "out.parquet")["recall_ids"].to_pylist() == [found.ids]
    assert "add --users" in command(*retrieving, "--data", world / "log.csv", status=2)


@pytest.mark.parametrize("settings", [[], SMALL_WINDOW], ids=["recurrent", "window"])
def test_one_item_is_a_catalogue(fit, tmp_path, settings):
    (tmp_path / "lines").write_text("1 5 5 5\n2 5\n3\n")
    result = fit(tmp_path / "run", "train.steps=2", *settings, data=tmp_path / "lines")
    assert result["hit_rate"]["10"] == 0.5  # Only user 2 has not seen it.
    assert Retriever(tmp_path / "run").retrieve([5, 6]).ids == [5]


def test_items_alone_are_sorted_by_category(command, tmp_path):
    (tmp_path / "items.csv").write_text("item_id,category\n4,b\n10,a\n2,b\n9,a\n7,\n")
    command("tree", "init", "--items", tmp_path / "items.csv", "--out", tmp_path / "run")
    assert Catalogue.load(tmp_path / "run").ids.to_pylist() == [9, 10, 2, 4, 7]


def test_bad_input_leaves_no_folder(fit, tmp_path):
    (tmp_path / "items.csv").write_text("item_id,category\ng0-1,a\ng0-2,a\ng0-1,b\n")
    (tmp_path / "short").write_text("1 5\n2 6\n")
    out = tmp_path / "run"
    assert "item 'g0-1' is a duplicate" in fit(
        out, flags=["--items", tmp_path / "items.csv"], status=2
    )
    assert "no event is left" in fit(out, data=tmp_path / "short", status=2)
    assert "did you mean tree.children" in fit(out, "tree.childs=3", status=2)
    assert "max_keys does not apply" in fit(out, "tables.max_keys=3", status=2)
    assert "layout" in fit(out, "data.layout=ab", status=2)
    assert "BatchNorm" in fit(out, "deterministic=true", "model.scorer=window", status=2)
    assert not out.exists()


def test_online_retail_runs_as_it_is(command, real_data, tmp_path):
    data = "--data", real_data / "online-retail/events.csv.gz"
    settings = sets("train.steps=30", "tree.rounds=1", "model.history=10", "eval.batches=1")
    result = command("tree", "fit", *data, "--out", tmp_path, "--json", *settings)
    assert result["hit_rate"]["200"] > 3 * 200 / result["items"]
    assert "85123A" in Retriever(tmp_path).retrieve(["85123A", 71053], top=5000).ids
