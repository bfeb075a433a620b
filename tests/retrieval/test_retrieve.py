import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from embedloom.errors import InputError
from embedloom.retrieval import Retriever
from tests.retrieval.support import ITEMS, sequences, sets

HISTORIES = [["g0-1", "g0-2"], [], ["nowhere", "g3-4"], ["g2-7", "g2-8", "g2-9"]]
TARGETS = ["g0-3", "nowhere", "g3-5", "g1-1"]
VERSION_1 = Path(__file__).parents[1] / "release/formats/tree-1"


@pytest.fixture(scope="module")
def retriever(fitted):
    return Retriever(fitted)


@pytest.fixture
def retrieve(command, fitted, tmp_path):
    def run(data, *flags, out="out.parquet", status=0, run=fitted):
        arguments = run, "--data", data, "--out", tmp_path / out, "--json", *flags
        result = command("tree", "retrieve", *arguments, status=status)
        return result if status else (result, read(tmp_path / out))

    return run


def read(path):
    if path.suffix == ".jsonl":
        return pa.Table.from_pylist(
            list(map(json.loads, path.read_text().splitlines()))
        ).to_pydict()
    if path.suffix == ".csv":
        columns = pa.csv.read_csv(path).to_pydict()
        return {k: list(map(json.loads, v)) if "recall" in k else v for k, v in columns.items()}
    return pq.read_table(path).to_pydict()


@pytest.fixture
def requests(tmp_path):
    table = pa.table({"n": [7, 8, 9, 10], "history": HISTORIES, "target": TARGETS})
    pq.write_table(table, tmp_path / "requests.parquet")
    return tmp_path / "requests.parquet"


def test_results_are_distinct_items_best_first(retriever):
    for history, found in zip(HISTORIES, retriever.retrieve_batch(HISTORIES), strict=True):
        assert sorted(found.ids) == ITEMS
        assert found.scores == sorted(found.scores, reverse=True)
        alone = retriever.retrieve(iter(history), top=5)
        assert (alone.ids, alone.scores) == (
            found.ids[:5],
            pytest.approx(found.scores[:5], abs=1e-4),
        )
        unseen = retriever.retrieve(history, exclude_seen=True).ids
        assert unseen == [item for item in found.ids if item not in history]
    assert retriever.retrieve(["nowhere", None, 3]) == retriever.retrieve([])
    assert retriever.retrieve_batch([]) == []


def test_a_narrow_beam_finds_the_next_item(retriever):
    walks = list(sequences(seed=3).values())
    found = retriever.retrieve_batch([walk[:-1] for walk in walks], top=1, beam=3)
    assert sum(row.ids == walk[-1:] for row, walk in zip(found, walks, strict=True)) > 0.9 * len(
        walks
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"history": "g0-1"}, "a history is a list"),
        ({"history": [["g0-1"]]}, "retrieve_batch"),
        ({"history": [], "top": 0}, "at least 1"),
        ({"history": [], "top": 9, "beam": 8}, "cannot hold the top 9"),
        ({"history": [], "features": {"age": 3}}, "without user features"),
    ],
)
def test_bad_arguments_are_named(retriever, arguments, message):
    with pytest.raises(InputError, match=message):
        retriever.retrieve(**arguments)


@pytest.mark.parametrize("out", ["out.parquet", "out.csv", "out.jsonl"])
def test_a_log_gives_a_row_per_user(retrieve, retriever, world, out):
    flags = "--top", 4, "--exclude-seen", "--keep", "item_id", "--batch-size", 50
    result, found = retrieve(world / "log.csv", *flags, out=out)
    users = list(dict.fromkeys(pa.csv.read_csv(world / "log.csv")["user_id"].to_pylist()))
    walks = [sequences()[user] for user in users]
    times = [[1_700_000_000 + 60 * step for step in range(len(walk))] for walk in walks]
    expected = retriever.retrieve_batch(walks, top=4, exclude_seen=True, times=times)
    assert list(found) == ["user_id", "item_id", "recall_ids", "recall_scores"]
    assert (found["user_id"], found["item_id"]) == (users, [walk[-1] for walk in walks])
    assert found["recall_ids"] == [row.ids for row in expected]
    assert found["recall_scores"][5] == pytest.approx(expected[5].scores, abs=1e-4)
    assert (result["rows"], result["recall"]) == (len(users), None)


def test_requests_report_recall_over_all_rows(retrieve, retriever, requests, tmp_path):
    expected = [row.ids for row in retriever.retrieve_batch(HISTORIES, top=2)]
    result, found = retrieve(requests, "--top", 2, "--keep", "n,target", "--batch-size", 3)
    assert (found["n"], found["target"], found["recall_ids"]) == ([7, 8, 9, 10], TARGETS, expected)
    assert (result["recall"], result["unknown_id_share"]) == (0.5, 1 / 7)

    for header, join, order, flags in [
        ("history,target", "|".join, 1, []),
        ("history,item_id", " ".join, 1, []),
        ("history,target", lambda items: f'"{items}"', 1, []),
        ("click_50_seq__item_id,item_id", ";".join, -1, sets("data.newest_first=true")),
    ]:
        rows = [f"{join(h[::order])},{t}" for h, t in zip(HISTORIES, TARGETS, strict=True)]
        (tmp_path / "requests.csv").write_text("\n".join([header, *rows]))
        result, found = retrieve(tmp_path / "requests.csv", "--top", 2, *flags)
        assert (found["recall_ids"], result["recall"]) == (expected, 0.5)


def test_a_log_is_told_from_requests(retrieve, retriever, tmp_path):
    expected = [retriever.retrieve(HISTORIES[3], top=3).ids]
    for text in [
        "user,item,time,seq\n1,g2-7,5,1\n1,g2-8,6,2\n1,g2-9,7,3\n",
        "user,item,time,seq\n1,g2-0,5,g2-7|g2-8|g2-9\n",
        "history\ng2-7;g2-8;g2-9\n",
    ]:
        (tmp_path / "in.csv").write_text(text)
        assert retrieve(tmp_path / "in.csv", "--top", 3)[1]["recall_ids"] == expected


def test_lines_may_have_no_items(retrieve, retriever, tmp_path):
    (tmp_path / "lines").write_text(
        "".join(f"{n} {' '.join(h)}\n" for n, h in enumerate(HISTORIES))
    )
    _, found = retrieve(tmp_path / "lines")
    assert found["user_id"] == [0, 1, 2, 3]
    assert found["recall_ids"] == [row.ids for row in retriever.retrieve_batch(HISTORIES)]


def test_torcheasyrecs_flags(command, retrieve, fitted, requests, tmp_path):
    theirs = ["tree", "retrieve", "--scripted_model_path", fitted / "export"]
    theirs += ["--predict_input_path", requests, "--predict_output_path", tmp_path / "theirs"]
    theirs += ["--reserved_columns", "n", "--recall_num", 3, "--batch_size", 2, "--debug_level", 1]
    theirs += ["--dataset_type", "ParquetDataset", "--num_worker_per_level", 2]
    command(*theirs, "--n_cluster", 2, "--is_profiling")
    assert "Parsed" in command.stderr
    command(*theirs, "--writer_type", "CsvWriter")
    ours = retrieve(requests, "--top", 3, "--keep", "n", "--batch-size", 2)[1]
    assert read(tmp_path / "theirs/part-0.parquet") == ours == read(tmp_path / "theirs/part-0.csv")
    (trace,) = (tmp_path / "theirs").glob("*.json")
    assert any("aten::" in event["name"] for event in json.loads(trace.read_text())["traceEvents"])
    assert "have 2 children" in command(*theirs, "--n_cluster", 3, status=2)
    assert "MaxCompute" in command(*theirs, "--writer_type", "OdpsWriter", status=2)
    assert "MaxCompute" in retrieve("odps://project/tables/t", status=2)

    (tmp_path / "model").mkdir()
    (tmp_path / "model/scripted_model.pt").write_bytes(b"PK")
    assert "TorchEasyRec model" in retrieve(requests, run=tmp_path / "model", status=2)


def test_a_failed_run_leaves_the_old_output(retrieve, requests, tmp_path):
    (tmp_path / "parts").mkdir()
    shutil.copy(requests, tmp_path / "parts/a.parquet")
    (tmp_path / "parts/b.csv").write_text("n,target\n1,g0-1\n")
    (tmp_path / "out.csv").write_text("old")
    assert "b.csv: it lacks 'history'" in retrieve(tmp_path / "parts", out="out.csv", status=2)
    assert "no column 'm'" in retrieve(requests, "--keep", "m", out="out.csv", status=2)
    assert "among the input" in retrieve(requests, out=requests.name, status=2)
    assert (tmp_path / "out.csv").read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"parts", "out.csv", requests.name}


@pytest.mark.parametrize("name", ["tree.parquet", "vectors.npy", "dense.safetensors"])
def test_a_damaged_export_is_named(retrieve, requests, own_run, name):
    path = own_run / "export" / name
    path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    assert name in retrieve(requests, run=own_run, status=2)


def test_a_damaged_tree_is_named(command, own_run):
    path = own_run / "tree.parquet"
    whole, table = path.read_bytes(), pq.read_table(path)
    path.write_bytes(whole[: len(whole) // 2])
    assert "tree.parquet: the tree is damaged" in command("tree", "cluster", own_run, status=2)
    pq.write_table(table.slice(1), path)
    assert "tree.parquet: the tree is damaged" in command("tree", "cluster", own_run, status=2)


@pytest.mark.parametrize("scorer", ["recurrent", "window"])
def test_exports_of_version_1_still_serve(scorer):
    expected = json.loads((VERSION_1 / "results.json").read_text())[scorer]
    features = {"city": "city1", "age": 22.5}
    found = Retriever(VERSION_1 / scorer).retrieve(["g1-1", "g1-2"], features, top=3, beam=4)
    assert (found.ids, found.scores) == (
        expected["ids"],
        pytest.approx(expected["scores"], abs=1e-4),
    )
