"""Logs as MovieLens, RecBole and impression loggers write them."""

import pytest

from embedloom.errors import InputError
from embedloom.retrieval.inputs import InteractionsConfig, read_feature_table
from tests.retrieval.test_inputs import read, saved

ROWS = [
    (user, 100 + (7 * user + i) % 20, 1 + i % 5, 1_700_000_000 - i)
    for user in range(1, 7)
    for i in range(8)
]


def histories(rows):
    return {user: [row[1] for row in rows[::-1] if row[0] == user] for user, *_ in rows}


def text(separator, rows=ROWS):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("separator", ["::", "\t", " ", ","])
def test_a_user_an_item_a_rating_and_a_time_without_a_header(separator, tmp_path):
    assert read(saved(tmp_path, text(separator))) == histories(ROWS)


def test_columns_between_spaces_that_may_be_items_need_a_setting(tmp_path):
    path = saved(tmp_path, text(" ", [(user, time % 100, item) for user, item, _, time in ROWS]))
    with pytest.raises(InputError, match=r"may be columns.*data\.layout=lines"):
        read(path)
    assert len(read(path, layout="lines")[1]) == 16
    in_order = {user: items[::-1] for user, items in histories(ROWS).items()}
    assert read(path, user="column_1", item="column_3", time="none") == in_order


def test_lines_take_a_header_and_say_which_settings_cannot_apply(tmp_path, caplog):
    path = saved(tmp_path, "who what\n1 5 6\n2 7\n")
    assert read(path, header=True, item="sku_code") == {1: [5, 6], 2: [7]}
    assert "no column 'sku_code'" in caplog.text


def test_recbole_files(tmp_path):
    header = "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
    assert read(saved(tmp_path, header + text("\t"))) == histories(ROWS)
    items = "item_id:token\tclass:token_seq\tyear:token\n1\tPunk Metal\t1995\n2\tFolk\tunkonwn\n"
    schema = read_feature_table(saved(tmp_path, items), "item", InteractionsConfig()).schema
    assert {c.name: (c.kind, c.separator) for c in schema.columns} == {
        "class": ("list", " "),
        "year": ("id", None),
    }


def test_only_the_clicked_impressions_are_events(tmp_path, caplog):
    caplog.set_level("INFO")
    rows = [(user, item, int(rating > 3), time) for user, item, rating, time in ROWS]
    clicked = histories([row for row in rows if row[2]])
    path = saved(tmp_path, "user_id,item_id,click,timestamp\n" + text(",", rows))
    assert read(path) == clicked
    assert "12 of 48 rows with 'click'" in caplog.text
    assert read(path, label="none") == histories(rows)
    path = saved(tmp_path, "user_id,item_id,played,timestamp\n" + text(",", rows))
    assert read(path, label="played") == clicked
