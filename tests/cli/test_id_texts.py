"""The text behind a hashed key is kept, and shown wherever its row is."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedloom as el
from embedloom import ranking
from embedloom.compare import compare
from embedloom.compare.report import as_html, as_text
from embedloom.data import Dataset, id_texts, infer_schema
from embedloom.data.id_texts import IdTexts, IdTextWriter, compact, list_parts

ODD = ["<b>x</b>", "=1+1", "a\nb", "é😀", "12a", "-", str(2**64), "x" * 3000]
QUICK = ["model.name=dlrm", "train.epochs=1", "report.page=false"]


def make_log(users, rows=200):
    random = np.random.default_rng(0)
    columns = {
        "user_id": [users[n % len(users)] for n in range(rows)],
        "item_id": random.integers(9, size=rows),
        "tags": [[f"t{n}" for n in random.integers(7, size=2)] for _ in range(rows)],
        "click": random.integers(2, size=rows),
    }
    return pd.DataFrame(columns)


def exported(command, run, table):
    command("export", run, "--table", table, "--out", run.parent / "table.parquet")
    rows = pq.read_table(run.parent / "table.parquet").to_pydict()
    return dict(zip(rows["key"], rows["text"], strict=True)) if "text" in rows else None


def by_key(texts):
    return dict(zip(el.to_keys(texts).tolist(), texts, strict=True))


def test_an_exported_table_has_its_texts(command, tmp_path):
    run, log = tmp_path / "run", make_log([*ODD, "7", None])
    items = pd.DataFrame({"item_id": range(9), "genre": ["noir", "jazz", "folk"] * 3})
    ranking.train(log, log, run, items=items, overrides=QUICK)
    assert exported(command, run, "user_id") == by_key([*ODD, None]) | {7: None}
    assert exported(command, run, "tags") == by_key([f"t{n}" for n in range(7)])
    assert exported(command, run, "genre") == by_key(["noir", "jazz", "folk"])
    assert exported(command, run, "item_id") is None

    command("export", run, "--out", tmp_path / "export")
    assert not any(b"noir" in file.read_bytes() for file in (tmp_path / "export").iterdir())
    assert exported(command, tmp_path / "export", "genre") is None
    assert "give its run" in command.stderr

    (part,) = list_parts(run)
    part.write_bytes(part.read_bytes().replace(b"noir", b"nour"))
    assert exported(command, run, "genre") is None
    assert part.name in command.stderr


def test_texts_last_as_long_as_their_rows(command, tmp_path):
    run, days = tmp_path / "run", [[f"day{day}-{n}" for n in range(10)] for day in range(4)]
    settings = [*QUICK, "train.keep_last=1", "tables.by_name.user_id.max_keys=20"]
    for users in days:
        log = make_log(users)
        more = {"resume": True, "new_data": True, "accept_worse": True}
        ranking.train(log, log, run, overrides=settings, **more)
    assert exported(command, run, "user_id") == by_key(days[2] + days[3])
    (part,) = list_parts(run)
    assert b"day0" not in part.read_bytes()


@pytest.mark.parametrize("file_rows", [100, 600])
def test_a_stream_drops_only_the_texts_of_evicted_ids(command, tmp_path, monkeypatch, file_rows):
    monkeypatch.setattr("embedloom.ranking.id_texts._SAVES_BETWEEN_COMPACTIONS", 3)
    run, users = tmp_path / "run", [f"user-{n}" for n in range(600)]
    (tmp_path / "log").mkdir()
    for start in range(0, 600, file_rows):
        make_log(users[start:], file_rows).to_parquet(tmp_path / "log" / f"{start:03}.parquet")
    settings = ["model.name=dlrm", "train.batch_size=50", "train.steps=12", "train.keep_last=1"]
    settings += ["train.checkpoint_every=1", "tables.by_name.user_id.max_keys=100"]
    ranking.follow(str(tmp_path / "log"), run, overrides=[*settings, "follow.idle_seconds=5"])
    found = exported(command, run, "user_id")
    assert found == by_key(list(found.values()))
    assert len(found) == 100
    if file_rows < 600:  # The texts of rows that are still being learned must stay.
        assert IdTexts(run).find(el.to_keys(users[:100]).numpy()).null_count == 100
    assert "AUC of click" in (run / "report.html").read_text()


def test_none_are_kept_if_none_are_wanted(tmp_path):
    log = make_log(ODD)
    ranking.train(log, log, tmp_path, overrides=[*QUICK, "report.id_texts=false"])
    assert not (tmp_path / "ids").exists()


@pytest.mark.parametrize("settings", [[], ["record.steps=1"]])
def test_compare_names_the_id(command, tmp_path, settings):
    for name, user in ("test", "<i>only here</i>"), ("golden", "u1"):
        log = make_log(["u1", "u2", user])
        ranking.train(log, log, tmp_path / name, overrides=QUICK + settings)
    shutil.move(tmp_path / "test", tmp_path / "moved")
    result = compare(tmp_path / "moved", tmp_path / "golden", tables=["user_id"])
    assert "<i>only here</i>" in result.to_json()["first_difference"]["texts"]
    assert "user_id['<i>only here</i>']" in as_text(result)
    assert "&lt;i&gt;only here" in as_html(result)
    assert "<i>only" not in as_html(result)


def test_many_parts_merge_into_files_that_depend_only_on_their_texts(tmp_path, monkeypatch):
    monkeypatch.setattr(id_texts, "_PART_BYTES", 4000)
    texts = [f"id-{n}" for n in range(1000)]
    keys, schema = el.to_keys(texts).numpy(), infer_schema(make_log(texts)[["user_id", "click"]])
    for name, step in ("few", 1000), ("many", 70):
        for start in range(0, 1000, step):  # as ranks would, which read some ids in common
            writer, rows = (
                IdTextWriter(tmp_path / name),
                {"user_id": texts[start : start + 2 * step]},
            )
            list(Dataset(pa.table(rows), schema, labels=False, id_texts=writer).batches(50))
            writer.flush()
        assert IdTexts(tmp_path / name).find(keys).to_pylist() == texts
        compact(tmp_path / name, np.array_split(keys[:600], 3))
        assert IdTexts(tmp_path / name).find(keys).to_pylist() == texts[:600] + [None] * 400
    few, many = ([part.name for part in list_parts(tmp_path / name)] for name in ("few", "many"))
    assert few == many
    assert len(few) > 1
