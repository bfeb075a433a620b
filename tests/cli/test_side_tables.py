"""Side tables, checked against a join that pandas makes."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import embedloom as el
from embedloom import checkpoint, ranking
from embedloom.data import DataConfig, Dataset
from embedloom.data.joining import check_keys, given_tables, infer_joined_schema, read_side_tables
from embedloom.data.sides import to_tensors
from tests.serving.servers import serving, wait_until

QUICK = ["train.batch_size=100", "train.epochs=1"]


def make_tables(seed=0, rows=600):
    random = np.random.default_rng(seed)
    users = pd.DataFrame(
        {
            "user_id": [f"u{n}" for n in range(40)],
            "country": random.choice(["fr", "de", "jp"], 40),
            "income": random.lognormal(size=40).round(3),
        }
    )
    items = pd.DataFrame(
        {
            "genre": random.choice(["comedy", "drama"], 30),
            "item_id": random.permutation(30),
            "tags": ["|".join(random.choice(list("abcdef"), 1 + n % 3)) for n in range(30)],
            "look": list(random.normal(size=(30, 3))),
        }
    )
    # Some of the log's users and items are in no table.
    log = pd.DataFrame(
        {
            "user_id": [f"u{n}" for n in random.integers(44, size=rows)],
            "item_id": random.integers(33, size=rows),
            "price": random.lognormal(size=rows).round(3),
        }
    )
    funny = log.item_id.isin(items.item_id[items.genre == "comedy"])
    log["click"] = (random.random(rows) < np.where(funny, 0.8, 0.2)).astype(int)
    return log, users, items


def joined_by_pandas(log, users, items):
    return log.merge(users, "left", "user_id").merge(items, "left", "item_id")


def sides_of(log, users=None, items=None, **settings):
    config, tables = DataConfig(**settings), given_tables(users, items)
    sides = read_side_tables(infer_joined_schema(log, config, tables), config, tables)
    check_keys(log, sides, config)
    return sides


def features(rows, schema, sides=None):
    with Dataset(rows, schema, sides=sides).batches(10_000) as batches:
        return to_tensors(next(batches))


def assert_joins_as(sides, log, expected):
    ours, theirs = features(log, sides.schema, sides), features(expected, sides.schema)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def kinds(sides):
    return {column.name: column.kind for column in sides.schema.columns}


def test_the_join_equals_a_left_join(caplog):
    log, users, items = make_tables()
    sides = sides_of(log, users, items)
    assert_joins_as(sides, log, joined_by_pandas(log, users, items))
    found = kinds(sides)
    assert [found[name] for name in ("country", "income", "tags")] == ["id", "number", "list"]
    unknown = (~log.user_id.isin(users.user_id)).sum()
    assert f"no row for {unknown} of the log's first 600" in caplog.text


def test_keys_mean_the_same_in_text_and_in_numbers(tmp_path):
    log, users, items = make_tables()
    items = items.drop(columns="look")
    saved = items.astype({"item_id": float}).rename(columns={"item_id": "ID", "genre": " Genre"})
    saved.to_csv(tmp_path / "items.csv", sep=";", index=False)
    sides = sides_of(log, users, str(tmp_path / "items.csv"))
    assert_joins_as(sides, log, joined_by_pandas(log, users, items))


def test_a_table_without_a_header_is_keyed_by_its_first_column(tmp_path):
    log, _, items = make_tables()
    items = items[["item_id"]].assign(item_column_2=items.item_id / 8)
    items.to_csv(tmp_path / "items.csv", header=False, index=False)
    expected = log.merge(items, "left", "item_id")
    assert_joins_as(sides_of(log, items=str(tmp_path / "items.csv")), log, expected)


def test_names_that_clash_get_the_tables_prefix():
    log, users, items = make_tables()
    items = items.assign(country=items.genre + "land", price=items.item_id / 7, click=[0, 1] * 15)
    sides = sides_of(log, users, items, columns={"item_click": {"kind": "number"}})
    renamed = items.rename(columns={name: f"item_{name}" for name in ("country", "price", "click")})
    expected = joined_by_pandas(log, users.rename(columns={"country": "user_country"}), renamed)
    assert_joins_as(sides, log, expected)
    assert sides.schema.labels == ("click",)
    assert {"user_country", "item_country", "price", "item_price"} < kinds(sides).keys()


def test_settings_reach_the_tables_and_a_key_may_be_hidden_from_the_model():
    log, users, items = make_tables()
    columns = {"user_id": {"kind": "ignore"}, "*e": {"kind": "ignore"}, "tags": {"table": "t"}}
    sides = sides_of(log, users, items, columns=columns)
    ignored = {name for name, kind in kinds(sides).items() if kind == "ignore"}
    assert ignored - {"look"} == {"user_id", "income", "price", "genre"}
    assert sides.schema.list_features == (("tags", "t"),)
    assert_joins_as(sides, log, joined_by_pandas(log, users, items))


def test_keys_of_other_names_are_set():
    log, users, _ = make_tables()
    other_log, other = (
        log.rename(columns={"user_id": "who"}),
        users.rename(columns={"user_id": "n"}),
    )
    with pytest.raises(el.InputError, match=r"set data\.users\.key to one of 'who'"):
        sides_of(other_log, other)
    with pytest.raises(el.InputError, match=r"set data\.users\.own_key to one of 'n'"):
        read(other_log, other)
    sides = read(other_log, other, own_key="n")
    assert_joins_as(sides, other_log, other_log.merge(other, "left", left_on="who", right_on="n"))


def read(log, users, **own):
    config = DataConfig(users={"key": "who", **own})
    return read_side_tables(
        infer_joined_schema(log, config, {"users": users}), config, {"users": users}
    )


def test_a_repeated_row_is_harmless_and_a_contradiction_is_named():
    log, users, items = make_tables()
    sides = sides_of(log, pd.concat([users, users[5:20]]), pd.concat([items, items]))
    assert_joins_as(sides, log, joined_by_pandas(log, users, items))
    with pytest.raises(el.InputError, match=r"rows 8 and 56 .* differ.* 'user_id' 'u7'"):
        sides_of(log, pd.concat([users, users[10:25], users[7:8].assign(country="xx")]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda users: users.assign(user_id="x" + users.user_id),
            "none of its values of 'user_id'",
        ),
        (lambda users: users.replace("u3", None), "row 4 of its data has no 'user_id'"),
        (lambda users: users[["user_id"]], "no column is left to learn from"),
        (lambda users: users.assign(price=1.5, user_price=2.5), "so is 'user_price'. Rename it"),
    ],
)
def test_an_unusable_table_gets_one_message(change, message):
    log, users, _ = make_tables()
    with pytest.raises(el.InputError, match=message):
        sides_of(log, change(users))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sides") / "run"
    log, users, items = make_tables()
    ranking.train(log, log, folder, users=users, items=items, overrides=QUICK)
    return folder


def test_the_tables_travel_with_the_model_and_newer_ones_replace_them(run, tmp_path, command):
    log, _, items = make_tables()
    log.to_csv(tmp_path / "log.csv", index=False)
    flipped = items.assign(genre=np.where(items.genre == "comedy", "drama", "comedy"))
    flipped.to_parquet(tmp_path / "newer.parquet")
    newer = ["--items", tmp_path / "newer.parquet"]
    command("export", run, "--out", tmp_path / "old")
    command("export", tmp_path / "old", "--out", tmp_path / "new", *newer)

    def predicted(model, *flags):
        command(
            "predict", model, "--data", tmp_path / "log.csv", "--out", tmp_path / "s.csv", *flags
        )
        return pd.read_csv(tmp_path / "s.csv").score

    old, new = (el.Predictor(tmp_path / name).predict(log) for name in ("old", "new"))
    np.testing.assert_allclose(predicted(run), old, atol=1e-6)
    np.testing.assert_allclose(predicted(run, *newer), new, atol=1e-6)
    np.testing.assert_allclose(el.Predictor(run, items=flipped).predict(log), new, atol=1e-6)
    known = log.item_id.isin(items.item_id)
    assert np.array_equal(old[~known], new[~known])
    assert (old[known] != new[known]).all()
    measure = ["eval", tmp_path / "old", "--data", tmp_path / "log.csv", "--json"]
    assert command(*measure, *newer)["logloss"] > command(*measure)["logloss"]


def test_a_server_needs_only_ids_and_switches_to_a_newer_table(run, tmp_path, command):
    _, _, items = make_tables()
    store, comedy = tmp_path / "store", items[items.genre == "comedy"][:1]
    newer = pd.concat([items, comedy.assign(item_id=77)])
    newer.to_parquet(tmp_path / "newer.parquet")
    request = {"user_id": "u3", "item_id": [77, 78], "price": 1.5}
    command("publish", shutil.copytree(run, tmp_path / "run"), "--to", store)
    shutil.rmtree(tmp_path / "run")

    with serving(tmp_path / "log", store) as client:
        assert {own["name"] for own in client.ok("/v2/models/model")["inputs"]} == request.keys()
        before = client.ok("/predict", request)["score"]
        np.testing.assert_allclose(before, el.Predictor(run).predict(request), atol=1e-6)
        result = command(
            "publish", store, "--to", store, "--items", tmp_path / "newer.parquet", "--json"
        )
        assert (result["delta"], result["changed"]) == (True, 0)
        wait_until(lambda: client.ok("/predict", request)["version"] == 2)
        after = client.ok("/predict", request)["score"]
    np.testing.assert_allclose(after, el.Predictor(run, items=newer).predict(request), atol=1e-6)
    assert after[0] > before[0]
    assert after[1] == before[1]
    command("rollback", store)
    np.testing.assert_allclose(el.Predictor(store).predict(request), before, atol=1e-6)


def test_a_damaged_table_is_named(run, tmp_path, command):
    command("export", run, "--out", tmp_path / "export")
    for folder in shutil.copytree(run, tmp_path / "run"), tmp_path / "export":
        assert not checkpoint.verify(folder)
        (file,) = folder.glob("items-*")
        file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
        assert file.name in "".join(checkpoint.verify(folder))
        with pytest.raises(el.InputError, match=f"{file.name} was altered"):
            el.Predictor(folder)


def test_a_daily_run_keeps_its_tables_until_newer_ones_come(run, tmp_path, caplog):
    folder, (log, users, items) = shutil.copytree(run, tmp_path / "run"), make_tables()
    (first,) = folder.glob("users-*")

    def train(day, **tables):
        rows = log.assign(price=log.price + day / 7)
        more = {"resume": True, "new_data": True, "overrides": ["train.keep_last=1"]}
        ranking.train(rows, log, folder, **more, **tables)

    train(1)
    assert list(folder.glob("users-*")) == [first]
    for day in 2, 3, 4:
        train(day, users=users[day:].assign(income=day + 0.5))
    assert "lacks 2 of the 40 keys" in caplog.text
    assert not first.exists()
    given = el.Predictor(folder, users=users[4:].assign(income=4.5), items=items)
    assert np.array_equal(el.Predictor(folder).predict(log), given.predict(log))
    assert not checkpoint.verify(folder)
    train(4, users=users)
    assert "keeps its own" in caplog.text
