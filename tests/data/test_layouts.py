"""Headers, separators and records as the field's tools write them."""

import gzip
import random

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from embedloom import InputError, to_keys
from embedloom.data import DataConfig, Dataset, infer_schema, open_source
from tests.data.support import example, frame, read, sequence_example


def rows_of(path, **settings):
    return [row for batch in open_source(path, DataConfig(**settings)) for row in batch.to_pylist()]


def lines(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def shuffled(path, **settings):
    """All rows, read piece by piece."""
    config = DataConfig(shuffle_rows=100, **settings)
    return list(Dataset(path, infer_schema(path, config), config).batches(50, training=True))


@pytest.mark.parametrize("seed", range(10))
def test_lists_in_a_file_without_a_header_do_not_decide_its_separator(seed, save):
    draw = random.Random(seed).randint
    bags = [
        ["|".join(str(draw(1, 99)) for _ in range(draw(1, 2))) for _ in range(3)] for _ in range(60)
    ]
    rows = [[draw(0, 1), *(draw(2, 9999) for _ in range(16)), *bag] for bag in bags]
    assert [list(row.values()) for row in rows_of(save(lines(rows)))] == [
        [*map(str, r)] for r in rows
    ]


def test_a_header_of_numbers_is_known_by_its_one_word_or_by_a_setting(save):
    body = [[i % 2, i % 7, i % 5, i % 3] for i in range(40)]
    assert list(rows_of(save(lines([["click", 301, 302, 410], *body])))[0]) == [
        "click",
        "301",
        "302",
        "410",
    ]
    path = save(lines([[100, 301, 302, 410], *body]))
    assert len(rows_of(path)) == 41
    assert rows_of(path, header=True)[0] == {"100": "0", "301": "0", "302": "0", "410": "0"}
    assert len(rows_of(save(lines([["f100", 301, 302, 410], *body])), label="f100")) == 40


def test_a_first_row_of_words_is_data_if_the_setting_says_so(save):
    path = save(lines([["ann", "tea"], ["bob", "jam"], ["cy", "tea"]]))
    assert len(rows_of(path)) == 2
    assert rows_of(path, header=False)[0] == {"column_1": "ann", "column_2": "tea"}


@pytest.mark.parametrize("first", ["NA", "85123A", "C536379"])
def test_an_odd_value_in_the_first_row_does_not_make_it_a_header(first, save):
    assert len(rows_of(save(lines([[1, first, 7], *([i % 2, i, 9] for i in range(30))])))) == 31


def test_row_names_that_the_header_leaves_out_are_no_feature(save, caplog):
    draw = random.Random(0)
    rows = [[name, draw.randint(1, 9), draw.randint(0, 1)] for name in draw.sample(range(900), 300)]
    path = save("user_id,label\n" + lines(rows))
    assert [column.name for column in infer_schema(path).of_kind("id", "number")] == ["user_id"]
    assert read(path).labels.tolist() == [row[2] for row in rows]
    assert "a field more than the header" in caplog.text


def test_movielens_double_colons(save, small_blocks):
    titles = ['"Big" Cats, The (1998)', "Heat: 2 (1995)", "Up (2009)"]
    rows = [[i + 2, titles[i % 3], "Drama|War"[: 5 + i % 2 * 4]] for i in range(90)]
    assert [list(row.values()) for row in rows_of(save(lines(rows, "::")))] == [
        [*map(str, r)] for r in rows
    ]
    ratings = save(lines(([i % 7, 1000 + i % 11, i % 2] for i in range(300)), "::"))
    batches = shuffled(
        ratings, label="column_3", columns={"column_*": {}, "column_2": {"kind": "id"}}
    )
    found = sorted(key for batch in batches for key in batch.id("column_2").tolist())
    assert found == sorted(1000 + i % 11 for i in range(300))


def test_any_longer_separator_can_be_set(save):
    assert rows_of(save('a<>b\n1<>"x y"\n'), separator="<>") == [{"a": "1", "b": "x y"}]


@pytest.mark.parametrize("label", [None, "label", "label:float"])
def test_recbole_headers_state_each_columns_kind(label, save):
    header = ["user_id:token", "year:token", "class:token_seq", "size:float", "label:float"]
    draw = random.Random(0).randint
    rows = [
        [draw(1, 9), draw(1990, 1999), f"Punk M{draw(1, 3)}", draw(1, 5), draw(0, 1)]
        for _ in range(200)
    ]
    path = save(lines([header, *rows], "\t"))
    kinds = {
        column.name: column.kind for column in infer_schema(path, DataConfig(label=label)).columns
    }
    assert kinds == {
        "user_id": "id",
        "year": "id",
        "class": "list",
        "size": "number",
        "label": "label",
    }
    assert read(path).lists["class"][0][:2].tolist() == to_keys(rows[0][2].split()).tolist()


def test_a_last_line_that_is_cut_within_its_last_value_is_a_bad_row(save):
    text = "user_id,label,at\n" + lines([i % 5, i % 2, 1_700_000_000 + i] for i in range(99))
    assert len(rows_of(save(text[:-1]))) == 99
    with pytest.raises(InputError, match="line 100: the file seems cut off"):
        rows_of(save(text[:-9]))
    assert sum(map(len, shuffled(save(text[:-9]), skip_bad_rows=True))) == 98


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_libsvm_as_scikit_learn_writes_it(pack, tmp_path):
    draw, path = np.random.default_rng(0), tmp_path / "train"
    values = draw.integers(1, 9, (300, 40)) / 8 * (draw.random((300, 40)) < 0.1)
    labels = draw.choice([-1, 1], 300)
    dump_svmlight_file(values, labels, str(path), comment="a log", query_id=np.arange(300) // 9)
    path.write_bytes(pack(path.read_bytes().replace(b"\n1 ", b"\n+1 ")))
    batch, (rows, ids) = read(path), values.nonzero()
    assert batch.labels.tolist() == (labels == 1).tolist()
    assert batch.lists["features"][0].tolist() == ids.tolist()
    assert batch.lists["features"][1].tolist() == rows.searchsorted(np.arange(300)).tolist()
    assert batch.list_weights["features"].tolist() == values[rows, ids].tolist()
    assert sum(b.list_weights["features"].sum() for b in shuffled(path)) == values.sum()


def test_libffm_has_a_column_for_each_field(save):
    text = "".join(f"{i % 2} 10:{i % 5}:1 2:7:0.5 2:{i % 3}:2\n" for i in range(59))
    path = save(text + "0 2:9:1 # a remark\n")
    assert rows_of(path)[-2:] == [
        {"label": "0", "field_2": [("7", 0.5), ("1", 2)], "field_10": [("3", 1)]},
        {"label": "0", "field_2": [("9", 1)], "field_10": []},
    ]
    schema = infer_schema(path)
    assert read(save("10:4:1 2:3:1\n" * 2, "new"), schema, labels=False).lists["field_10"][
        0
    ].tolist() == [4, 4]
    with pytest.raises(InputError, match="line 60: '2:9' is not field:index:value"):
        rows_of(save(text + "1 2:9\n"))


@pytest.mark.parametrize("line", ["1 |user u2 |item i3 price:0.5\n", "-1 2 'tag| a:1 b:0.5\n"])
def test_vowpal_wabbit_is_refused_by_name(line, save):
    with pytest.raises(InputError, match="Vowpal Wabbit"):
        rows_of(save(line * 9))
    assert len(rows_of(save("1 | u2 | i3\n" * 9))[0]) == 3


def test_the_feature_lists_of_a_sequence_example_are_lists(save):
    histories = [[i + j for j in range(i % 4)] for i in range(200)]
    records = [
        sequence_example(
            {"label": i % 2, "user_id": i % 7}, {"seen": ids, "tags": ["a", ["b", "c"]]}
        )
        for i, ids in enumerate(histories)
    ]
    path = save(b"".join(map(frame, records)))
    batch = read(path)
    assert batch.lists["seen"][0].tolist() == [key for ids in histories for key in ids]
    assert batch.lists["seen"][1][:5].tolist() == [0, 0, 1, 3, 6]
    assert batch.lists["tags"][0].tolist() == to_keys(["a", "b", "c"] * 200).tolist()
    assert sum(len(batch.lists["seen"][0]) for batch in shuffled(path)) == 300
    mixed = frame(sequence_example({"label": 1}, {"seen": [1, "a"]}))
    with pytest.raises(InputError, match="record 201: not a valid"):
        read(save(path.read_bytes() + mixed))


def test_a_record_of_two_rows_or_of_two_labels_needs_a_setting(save):
    draw = random.Random(0).randint
    records = [
        {"label": [draw(0, 1), draw(0, 1)], "ids": [draw(1, 50) for _ in range(6)]}
        for _ in range(150)
    ]
    path = save(b"".join(frame(example(record)) for record in records))
    with pytest.raises(InputError, match=r"2 rows, or one row with 2 labels.*data\.packed"):
        read(path)
    two_labels = read(path, packed=False, label=["label_1", "label_2"])
    assert two_labels.labels.tolist() == [record["label"] for record in records]
    labels = [label for record in records for label in record["label"]]
    assert read(path, packed=True).labels.tolist() == labels
    assert sum(batch.labels.sum() for batch in shuffled(path, packed=True)) == sum(labels)
