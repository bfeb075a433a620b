"""What a fit learns from times, how validation sets its length, and the baselines beside it."""

import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from embedloom import InputError, retrieval
from embedloom.retrieval import Retriever
from embedloom.retrieval.baselines import measure_baselines
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.datasets import HeldOutSet
from tests.retrieval.support import SMALL, sets, split_lists
from tests.retrieval.test_fit import assert_same_bits
from tests.retrieval.test_runs import kill

START, DAY = 1_700_000_000, 86_400


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    """After item n comes n + 1 within a minute, or else n + 10 on the next day."""
    random, rows = np.random.default_rng(0), []
    for user in range(2000):
        item, time = random.integers(40), START
        for late in random.integers(2, size=6):
            rows.append((user, item, time))
            item, time = (item + (10 if late else 1)) % 40, time + (DAY if late else 30)
    run = tmp_path_factory.mktemp("timed")
    log = pd.DataFrame(rows, columns=["user", "item", "time"])
    retrieval.fit(log, run, overrides=[*SMALL, "train.steps=300", "tree.rounds=1"])
    return run


def test_the_time_of_a_request_changes_its_results(timed):
    retriever, moment = Retriever(timed), datetime.fromtimestamp(START, UTC)

    def best(**times):
        return retriever.retrieve([99, 5], top=2, **times).ids

    assert best(times=[START, START], now=START + 30)[0] == 6
    assert best(times=[moment, moment], now=1000 * (START + DAY))[0] == 15
    assert best(times=[None, moment.isoformat()], now="2023-11-15T22:13:20Z")[0] == 15
    days = np.array(["2023-11-13", "2023-11-14"], "M8[D]")
    assert best(times=days, now=np.datetime64("2023-11-15T00:00"))[0] == 15
    assert sorted(best()) == sorted(best(times=[START, START])) == [6, 15]
    soon = {"times": [START], "now": START + 30}
    user = retriever.user_vectors([[5]], times=[[START]], now=START + 30)[0]
    ids, vectors = retriever.item_vectors()
    assert retriever.score([5], [6], **soon) == pytest.approx(vectors[ids.index(6)] @ user, 1e-4)
    for wrong in {"times": [1]}, {"times": 7}, {"times": ["soon", "x"]}, {"now": START}:
        with pytest.raises(InputError, match="time"):
            best(**wrong)


def test_the_command_takes_times_from_a_log_and_from_requests(command, timed, tmp_path):
    def best(text, *flags, status=0):
        (tmp_path / "in.csv").write_text(text)
        paths = "--data", tmp_path / "in.csv", "--out", tmp_path / "out.parquet"
        message = command("tree", "retrieve", timed, *paths, "--top", 1, *flags, status=status)
        return message if status else pq.read_table(paths[-1])["recall_ids"].to_pylist()

    log = f"user,item,time\n1,5,{START}\n2,7,{START + DAY}\n"
    assert best(log, "--now", START + DAY + 30) == [[15], [8]]
    rows = f"history,times,time\n4|5,{START}|{START + 30},{START + 60}\n5,{START},{START + DAY}\n"
    assert best(rows) == best(rows.replace("|", " ")) == [[6], [15]]
    undated = f"{rows}5,{START},\n5,{START + DAY - 30},\n"
    assert best(undated, "--now", START + DAY) == [[6], [15], [15], [6]]
    assert "a time for each item" in best(f"{rows}4|5,{START},{START}\n", status=2)


def test_validation_ends_training_where_there_is_nothing_to_learn(command, tmp_path):
    random = np.random.default_rng(0)
    walks = random.integers(300, size=(700, 9))

    def fitting(name, last):
        lines = (" ".join(map(str, [user, *walk, last])) for user, walk in enumerate(walks))
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
        settings = sets(*SMALL[:2], "loss.negatives=8", "train.batch_size=700", "model.history=4")
        settings += sets("deterministic=true", "train.slices=1")
        return "--data", tmp_path / f"{name}.txt", "--out", tmp_path / name, *settings

    result = command("tree", "fit", *fitting("whole", 0), "--json")
    records = map(json.loads, (tmp_path / "whole/metrics.jsonl").read_text().splitlines())
    scores = {r["step"]: r["validation_ndcg_200"] for r in records if "validation_ndcg_200" in r}
    assert result["steps"] == max(scores) + max(scores, key=scores.get) < 48 * 9

    # Other test events, and a kill between the validation and the first round.
    kill("os.mkdir", f"step-{max(scores) + 1:08}", "tree", "fit", *fitting("killed", 1))
    command("tree", "fit", *fitting("killed", 1), "--resume")
    assert_same_bits(tmp_path / "whole", tmp_path / "killed")


def test_validation_events_have_no_say_in_the_first_tree_or_the_first_steps(tmp_path):
    walks = np.random.default_rng(0).integers(100, size=(520, 11))
    settings = sets(*SMALL[:2], "loss.negatives=8", "model.history=2", "train.batch_size=512")
    settings += sets("data.holdout=0", "train.log_every=1", "train.checkpoint_every=2")

    def beginning(name, last):
        lines = (" ".join(map(str, row)) for row in np.column_stack([range(520), walks, last]))
        (data := tmp_path / f"{name}.txt").write_text("\n".join(lines))
        run = tmp_path / name
        kill("os.mkdir", "step-00000002", "tree", "fit", "--data", data, "--out", run, *settings)
        records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return Catalogue.load(run).digest, [record["loss"] for record in records]

    assert beginning("one", walks[:, 0]) == beginning("other", np.zeros(520, int))


def test_the_baselines_match_dense_matrices():
    random, count = np.random.default_rng(0), 250
    starts = random.zipf(1.2, 900) % count
    lists = [(start + random.integers(6, size=14).cumsum()) % count for start in starts]
    events, targets = split_lists(lists, range(count), holdout=1)
    with HeldOutSet(events, targets, 20).batches(64) as batches:
        found = measure_baselines(events, batches, exclude_seen=5)

    popularity, follows = np.zeros(count), np.zeros((count, count))
    for items in lists:
        np.add.at(popularity, items[:-1], 1)
        for step in range(1, 6):
            np.add.at(follows, (items[: -1 - step], items[step:-1]), 1 / step)
    follows /= np.sqrt(np.outer(*[popularity.clip(min=1)] * 2))
    rankers = {
        "popularity": lambda history: popularity - np.arange(count) / count,
        "item_knn": lambda history: 0.7 ** np.arange(10) @ follows[history[::-1][:10]],
    }
    for name, rank in rankers.items():
        hits = []
        for *history, target in lists:
            scores = rank(history)
            scores[history[-5:]] = -np.inf
            hits.append((scores > scores[target]).sum() < 10)
        assert found[name]["hit_rate_10"] == pytest.approx(np.mean(hits), abs=0.003)
    assert found["item_knn"]["hit_rate_10"] > 2 * found["popularity"]["hit_rate_10"]
