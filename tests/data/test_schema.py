"""What columns are taken for, and what the model then sees of them."""

import datetime
import json
from pathlib import Path

import numpy as np
import pytest

from embedloom import InputError, to_keys
from embedloom.data import Column, DataConfig, Schema, infer_schema, to_batch
from embedloom.keys import MISSING_KEY
from tests.data.support import delimited, read, tfrecords
from tests.data.test_formats import parquet

N = 6000


def test_kinds(save):
    random = np.random.default_rng(0)
    zipf = random.zipf(1.3, N) % 3000
    expected = {
        "label": ("label", random.integers(2, size=N)),
        "converted": ("ignore", random.integers(2, size=N)),
        "sample_weight": ("weight", random.random(N)),
        "line": ("ignore", np.arange(N) + 7),
        "request_id": ("ignore", random.integers(2**62, size=N)),
        "token": ("ignore", [random.bytes(8).hex() for _ in range(N)]),
        "timestamp": ("time", random.integers(1.6e9, 1.7e9, N)),
        "day": ("ignore", [f"{i % 28 + 1} Mar 2024" for i in range(N)]),
        "blank": ("ignore", [None] * N),
        "userId": ("id", random.permutation(N)),
        "zip": ("id", random.integers(10_000, 10_020, N)),
        "scattered": ("id", random.permutation(50_000)[zipf]),
        "hashed": ("id", random.integers(2**62, size=3000)[zipf]),
        "even": ("id", random.integers(500, size=N)),
        "padded": ("id", [f"{i:04}" for i in zipf]),
        "city": ("id", random.choice(["Oslo", "Washington, DC", "Lima"], N)),
        "member": ("number", random.choice(["true", "FALSE"], N)),
        "num_items": ("number", random.integers(500, size=N)),
        "skewed": ("number", random.lognormal(3, 1.5, N).astype(int)),
        "bell": ("number", random.normal(500, 60, N).astype(int)),
        "fraction": ("number", random.random(N)),
        "history": ("list", [" ".join(map(str, zipf[i : i + i % 5])) for i in range(N)]),
        "genres": ("list", random.choice(["Drama", "Drama,War", "War,Crime,Music"], N)),
    }
    rows = [{name: values[i] for name, (_, values) in expected.items()} for i in range(N)]
    schema = infer_schema(save(delimited(rows)))
    assert [(c.name, c.kind) for c in schema.columns] == [
        (name.lower(), kind) for name, (kind, _) in expected.items()
    ]
    assert schema.group == "userid"
    assert "left out: line - a row number" in schema.describe()


def test_settings_overrule_guesses(save):
    path = save("liked,w,a1,a2,a3,n,seen\n1,2,5,5,5,3,4/5\n0,0.5,6,6,6,10,\n")
    columns = {
        "a*": {"kind": "id", "table": "items"},
        "A3": {"kind": "ignore"},
        "n": {"transform": "bucket", "buckets": [0, 10]},
        "seen": {"separator": "/", "table": "items"},
    }
    schema = infer_schema(path, DataConfig(label="Liked", weight="w", group="a3", columns=columns))
    assert schema.id_features == (("a1", "items"), ("a2", "items"), ("n", "n"))
    assert schema.list_features == (("seen", "items"),)
    batch = read(path, schema)
    assert batch.ids.tolist() == [[5, 5, 1], [6, 6, 2]]
    assert batch.numbers.shape == (2, 0)
    assert [part.tolist() for part in batch.lists["seen"]] == [[4, 5], [0, 2]]
    assert (batch.weights.tolist(), batch.groups.tolist()) == ([2, 0.5], [5, 6])
    with pytest.raises(InputError, match="line 3, column 'w': a weight must be 0 or more"):
        read(save(path.read_text().replace("0.5", "-1")), schema)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"label": "clickd"}, "did you mean 'clicked'"),
        ({"weight": "clicked"}, "is the label"),
        ({"columns": {"x*": {"kind": "id"}}}, "matches no column"),
        ({"columns": {"item": {"kind": "id", "offset": 1}}}, "`offset` does not apply"),
        ({"columns": {"*": {"kind": "ignore"}}}, "no column is left"),
    ],
)
def test_settings_that_do_not_fit(settings, cause, shop, save):
    with pytest.raises(InputError, match=cause):
        infer_schema(save(shop.text), DataConfig(**settings))


def test_the_settings_of_a_schema_give_it_again(shop, save):
    config = DataConfig(columns={column.name: column.settings() for column in shop.schema.columns})
    again = infer_schema(save(shop.text), config)
    assert [c.model_dump(exclude={"reason"}) for c in again.columns] == [
        c.model_dump(exclude={"reason"}) for c in shop.schema.columns
    ]


def encoded(values, **settings):
    return to_batch({"x": values}, Schema(columns=[Column(name="x", kind="number", **settings)]))


def test_logarithms():
    sizes = np.float32([0, *range(1, 2000), *np.geomspace(1e-30, 3e38, 20_000)])
    values = np.concatenate([sizes, -sizes])
    exact = np.sign(values) * np.log1p(np.abs(values), dtype=float)
    np.testing.assert_allclose(encoded(values, transform="log").numbers[:, 0], exact, rtol=4e-7)
    shifted = encoded(sizes, transform="log", offset=0.25).numbers[:, 0]
    np.testing.assert_allclose(shifted, np.log(sizes + np.float32(0.25), dtype=float), rtol=4e-7)
    with pytest.raises(InputError, match=r"row 1, column 'x': .* above -3, not '-3'"):
        encoded([1, -3], transform="log", offset=3)


@pytest.mark.parametrize(
    "settings",
    [
        {"transform": "log"},
        {"transform": "log", "offset": 3},
        {"transform": "standardize", "mean": 5},
        {"transform": "none"},
    ],
)
def test_a_missing_number_is_zero_with_a_bucket_of_its_own(settings):
    batch = encoded([None, 1.0], buckets=True, **settings)
    assert (batch.numbers[0].item(), batch.ids[0].item()) == (0, MISSING_KEY)


def test_buckets_are_half_octaves():
    ids = encoded([0, 1, 2, 3, 4, 5, 6, 7, 8, 11, 12, -1], transform="log", buckets=True).ids
    assert ids[:, 0].tolist() == [0, 254, 256, 257, 258, 258, 259, 259, 260, 260, 261, -254]


SECONDS = 1_706_704_200
MOMENT = datetime.datetime.fromtimestamp(SECONDS, datetime.UTC)


@pytest.mark.parametrize(
    ("write", "times"),
    [
        (delimited, [SECONDS, SECONDS + 0.5, SECONDS * 1000 + 1, SECONDS * 10**9]),
        (delimited, ["2024-01-31 12:30:00"]),
        (delimited, ["2024-01-31T12:30:00Z", "2024-01-31 14:30:00+02:00", "2024-01-31 12:30"]),
        (parquet, [MOMENT]),
        (parquet, [MOMENT.astimezone(datetime.timezone(datetime.timedelta(hours=2)))]),
        (tfrecords, [SECONDS]),
    ],
)
def test_times(write, times, save):
    path = save(write([{"label": 1, "uid": 1, "at": time} for time in [*times, None]]))
    batch = read(path, time="at", columns={"at": {"kind": "ignore"}})
    assert batch.times.tolist() == [SECONDS] * len(times) + [0]


def test_what_is_no_time(save):
    with pytest.raises(InputError, match="line 2, column 'at': a time must be ISO 8601"):
        read(save("label,uid,at\n1,1,noon\n"), time="at")


def test_a_schema_of_version_1_always_loads():
    stored = Path(__file__).parents[1] / "release/formats/schema-1.json"
    schema = Schema.from_json(stored.read_text())
    row = {"user_id": 7, "item": "007", "price": 3, "views": 30, "tags": "a|b"}
    batch = to_batch(row, schema)
    assert batch.ids.tolist() == [[to_keys("007").item(), 7, 257, 2]]
    assert batch.numbers[0].tolist() == pytest.approx([np.log(4), 2.5])
    assert batch.lists["tags"][0].equal(to_keys(["a", "b"]))


def test_saving_a_schema(shop):
    text = shop.schema.to_json()
    assert Schema.from_json(text) == shop.schema
    for other, cause in [
        (text[:-5], "damaged"),
        (text.replace('"list"', '"heap"'), "damaged at columns.5.kind"),
        (json.dumps({"version": 3}), "needs a newer"),
    ]:
        with pytest.raises(InputError, match=cause):
            Schema.from_json(other)
