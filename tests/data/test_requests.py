"""A value means the same from a file, a DataFrame and a request."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from embedloom import InputError, to_keys
from embedloom.data import DataConfig, infer_schema, to_batch
from embedloom.keys import MISSING_KEY
from tests.data.support import assert_same, read

INPUTS = "numbers", "ids", "lists", "list_weights", "vectors"


def csv(name, values, separator=","):
    rows = [("label", name), *((str(i % 3 // 2), value) for i, value in enumerate(values * 5))]
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "values", "separator"),
    [
        ("item_id", ["001", "002", "130", "000"], ","),
        ("item_id", ["0012", "0340", "", "12345"], ","),
        ("item_id", ["True", "False"], ","),
        ("item_id", ["true", "FALSE", "", "TRUE"], ","),
        ("item_id", [" a", " b ", " 7", "c  "], ","),
        ("tag_ids", ["01|02", "03", "", "10|04"], ","),
        ("price", ["9.500", "1.234,5", "0,125", "12"], ";"),
        ("price", ["9,500", "1,234.5", "0.125", "12"], ";"),
        ("x", ["3", "", "17", "200"], ","),
    ],
)
def test_pandas_gives_what_the_file_gives(name, values, separator, save):
    text = csv(name, values, separator)
    schema = infer_schema(save(text))
    expected, frame = read(save(text), schema), pd.read_csv(io.StringIO(text), sep=separator)
    assert_same(to_batch(frame, schema), expected, INPUTS)
    for i, row in enumerate(frame.to_dict("records")[:4]):
        assert_same(to_batch(row, schema), expected[i : i + 1], INPUTS)


def test_true_and_false_as_ids(save):
    text = csv("x", ["True", "False", "maybe"])
    schema = infer_schema(save(text))
    keys = read(save(text), schema).id("x")[:3]
    assert len(keys.unique()) == 3
    for given in ([True, False], np.array([True, False]), ["true", "FALSE"]):
        assert to_batch({"x": given}, schema).id("x").equal(keys[:2])


def test_padded_ids_keep_the_keys_of_their_text(save):
    schema = infer_schema(save(csv("item_id", ["001", "130"])))
    for given in ([1, 130], ["1", "130"], ["001", 130.0], np.array([1, 130])):
        assert to_batch({"item_id": given}, schema).id("item_id").equal(to_keys(["001", "130"]))


def test_a_number_is_not_read_by_the_rules_for_text(save):
    schema = infer_schema(save(csv("price", ["9.500", "1.234,5", "9,125"], ";")))
    assert_same(to_batch({"price": 9.125}, schema), to_batch({"price": "9,125"}, schema), INPUTS)


@pytest.mark.parametrize(
    ("name", "values", "settings"),
    [
        ("item_id", ["7", "07", "007"], {}),
        ("item_id", ["1.1", "1.10", "2.5"], {}),
        ("price", ["9.500", "12.250", "950"], {"decimal": ","}),
    ],
)
def test_what_pandas_has_lost_is_refused_by_name(name, values, settings, save):
    text = csv(name, values, ";")
    schema = infer_schema(save(text), DataConfig(**settings))
    with pytest.raises(InputError, match=f"row 0, column '{name}': .* give the column as text"):
        to_batch(pd.read_csv(io.StringIO(text), sep=";"), schema)
    as_text = pd.read_csv(io.StringIO(text), sep=";", dtype=str)
    assert_same(to_batch(as_text, schema), read(save(text), schema, **settings), INPUTS)


def test_namibia_has_its_own_row():
    rows = {"label": [0, 1, 1, 0] * 3, "country": ["NA", "US", None, "DE"] * 3}
    for seen in (rows, {"label": [0, 1], "country": ["US", "DE"]}):
        keys = to_batch(rows, infer_schema(seen)).id("country")
        assert len(keys.unique()) == 4
        assert keys[2] == MISSING_KEY


@pytest.fixture(scope="module")
def schema():
    random = np.random.default_rng(0)
    return infer_schema(
        {
            "label": random.integers(2, size=200),
            "user_id": [f"u{i}" for i in random.integers(9, size=200)],
            "item_id": random.integers(30, size=200),
            "age": random.integers(18, 60, 200),
            "price": random.random(200),
            "seen": random.integers(30, size=(200, 3)).tolist(),
            "genres": random.choice(["a|b", "b", "c|a"], 200).tolist(),
            "likes": random.choice(["a:0.5|b:1", "b:0.1"], 200).tolist(),
            "taste": random.random((200, 2)),
            "look": random.random((200, 3)),
            "time": 1_700_000_000 + 5000 * np.arange(200),
        }
    )


USER = {
    "user_id": "u7",
    "age": 31,
    "seen": [4, 9],
    "likes": {"a": 0.25},
    "taste": [0.5, 0.75],
    "time": 1_700_000_000,
}


@pytest.mark.parametrize("count", [0, 1, 2, 40])
def test_a_single_value_stands_for_every_row(count, schema):
    items = {
        "item_id": list(range(count)),
        "price": [i / 7 for i in range(count)],
        "genres": ["b", "c", "a|b", None] * 10,
        "look": np.linspace(0, 1, 3 * count).reshape(count, 3),
    }
    items["genres"] = items["genres"][:count]
    expected = to_batch({name: [value] * count for name, value in USER.items()} | items, schema)
    for seen in ([4, 9], ["4", "9"], [[4, 9]], "4|9", np.array([4, 9])):
        batch = to_batch(USER | items | {"seen": seen}, schema)
        assert_same(batch, expected, INPUTS)
        assert count < 2 or batch.shared == {"seen", "likes"}


def test_a_bad_request_names_its_column(schema):
    items = {"item_id": [1, 2], "price": [1, 2], "genres": ["a", "b"], "look": [[0.0] * 3] * 2}
    for change, cause in [
        ({"age": "old"}, "column 'age': 'old' is not a number"),
        ({"price": [1, "dear"]}, "row 1, column 'price'"),
        ({"price": [1, 2, 3]}, "differ in length"),
        ({"time": "soon"}, "column 'time': a time must be"),
        ({"user_id": {"a": 1}}, "column 'user_id'"),
    ]:
        with pytest.raises(InputError, match=cause):
            to_batch(USER | items | change, schema)


def test_nested_values_are_columns_as_in_files():
    rows = {"label": [0, 1], "user": [{"city": "a"}, {"city": "b"}]}
    schema = infer_schema(rows)
    for given in (rows, pa.table(rows), {"user.city": ["a", "b"]}):
        assert to_batch(given, schema).id("user.city").equal(to_keys(["a", "b"]))
    assert to_batch({"user": {"city": "b"}}, schema).id("user.city").equal(to_keys(["b"]))
