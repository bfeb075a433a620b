import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedloom.errors import InputError
from embedloom.retrieval.inputs import InteractionsConfig, read_interactions, read_item_list

EXPECTED = {9: [5, 7, 6], 3: [8]}
ROWS = [(9, 7, 20), (3, 8, 5), (9, 6, 20), (9, 5, 3)]


def read(path, **settings):
    log = read_interactions(path, InteractionsConfig(**settings))
    ids = dict(zip(log.item_keys.tolist(), log.item_ids.to_pylist(), strict=True))
    lists = [
        own
        for _, block, bounds in log.events.blocks()
        for own in np.split(block["key"], bounds[1:-1])
    ]
    users = zip(log.columns[0].to_pylist(), lists, strict=True)
    return {user: [ids[key] for key in keys] for user, keys in users}


def saved(tmp_path, text):
    path = tmp_path / "log"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def table(header, form):
    return "\n".join([header, *(form.format(*row) for row in ROWS)]).lstrip()


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (table("user,item,time", "{},{},{}"), {}),
        (table("Time\tItem ID\tUser ID\trating", "{2}\t{1}\t{0}\t5"), {}),
        (table("user_id item_id timestamp", "{} {} {}"), {}),
        (table("", "{}\t{}\t{}"), {}),
        (table("userId;movieId;timestamp", "{};{};{},5"), {}),
        (table("user,item,time", "{},{},17000000000000000{:02}"), {}),
        (table("user,item,time", "{},{},2024-01-01 10:00:00.{:03}"), {}),
        (table("user,item,time", "{},{},2024-01-{:02}T10:00:00+02:00"), {}),
        (table("user,item,time", "{},{},{}/1/2024"), {"time_format": "%d/%m/%Y"}),
        (table("user,item,time", "{},{},202401{:02}"), {"time_format": "%Y%m%d"}),
        (table("user,item,time", "{},{},2024-01-01T10:00:00.{:09}Z"), {}),
        (
            "user,item,time\n9,7,2024-01-02\n3,8,2024-01-01\n9,6,2024-01-01T23:00-02\n9,5,2024-01-01",
            {},
        ),
        ("user,item,time\n9,7,100000000000\n3,8,1\n9,6,100000000001\n9,5,99999999999", {}),
        (table("a,b,c", "{},{},{}"), {"user": "a", "item": "b", "time": "c"}),
        (table("", '{{"user": {}, "item": {}, "time": {}}}'), {}),
        ("user,item\n9,5\n3,8\n9,7\n9,6\n", {"time": "none"}),
        ("9 5 7 6\n3 8\n", {}),
        ("\ufeff9\t5 7\r\n\r\n3\t8 \r\n9\t6", {}),
        ("9\t5\t7\t6\n3\t8\n", {}),
        ("9\xa05\xa07 6\n3 8\n\x1a", {}),
        ('"9 5 7 6"\n"3 8"\n', {}),
        ('9 "5 7 6"\n3 "8"\n', {}),
        ("9.0 5 7.00 6\n3 8.0\n", {}),
        (table("user;item;time", "{},0;{},0;{},5"), {}),
        ("9 6 7 5\n3 8\n", {"newest_first": True}),
        (gzip.compress(b"9 5 7 6\n3 8\n", mtime=0), {}),
        ("9 5 7 6\n3 8\n".encode("utf-16"), {}),
    ],
)
def test_users_come_in_order_of_appearance_and_events_in_order_of_time(tmp_path, text, settings):
    assert list(read(saved(tmp_path, text), **settings).items()) == list(EXPECTED.items())


def test_a_log_in_a_data_frame():
    frame = pd.DataFrame(ROWS, columns=["user", "item", "time"])
    assert read(frame) == EXPECTED
    assert read(frame.assign(time=pd.to_datetime(frame["time"], utc=True))) == EXPECTED


def test_ids_come_back_as_they_were_given(tmp_path):
    assert read(saved(tmp_path, "ann 007 7 é\nbob\n")) == {"ann": ["007", "7", "é"], "bob": []}
    assert repr(read(saved(tmp_path, "user,item,time\n255.0,7.0,1\n"))) == repr({255: [7]})
    extremes = [-(2**63), -1, 0, 2**63 - 1]
    assert read(saved(tmp_path, " ".join(map(str, [1, *extremes])))) == {1: extremes}
    floats = pa.table({"user": [4.0, 4.0], "item": [1e15, 2.0], "time": [1, 2]})
    pq.write_table(floats, tmp_path / "p")
    assert repr(read(tmp_path / "p")) == repr({4: [10**15, 2]})
    for items in ["1", "2"], [2**64 - 1, 0]:
        column = pa.array(items, pa.uint64() if items[1] == 0 else None)
        times = pa.array([1, 2], pa.timestamp("ns"))
        pq.write_table(pa.table({"user": [4, 4], "item": column, "time": times}), tmp_path / "p")
        assert read(tmp_path / "p") == {4: items}


@pytest.mark.parametrize("header", [None, True, False])
def test_a_list_of_items_is_read_whole_or_refused(tmp_path, header):
    def ids(text):
        return read_item_list(saved(tmp_path, text), InteractionsConfig(header=header))[
            1
        ].to_pylist()

    assert ids("101\n102\n") == ids("item_id\n101\n102\n") == ["101", "102"]
    assert ids("price,item_id\n5,101\n") == ["101"]
    assert ids("item_id\nred hat\na|b\n") == ["red hat", "a|b"]
    for text in "101,102,103\n", "1;2\n3;4\n", "a|b\nc|d\n":
        with pytest.raises(InputError, match="an id on each line"):
            ids(text)


def test_a_stray_word_among_numbers_is_named(tmp_path, caplog):
    assert read(saved(tmp_path, "ann 5\nbob 6 7\n3 8\n")) == {"ann": [5], "bob": [6, 7], "3": [8]}
    assert not caplog.text
    assert list(read(saved(tmp_path, "1 5\n2 6 7\nTotal 3\n"))) == ["1", "2", "Total"]
    assert "but not 'Total'" in caplog.text


def test_lines_may_span_blocks_and_files(tmp_path):
    lists = {user: list(range(10**12, 10**12 + 900 + user)) for user in range(200)}
    lines = [
        f"{user} {json.dumps(items)[1:-1].replace(',', '')}\n" for user, items in lists.items()
    ]
    (tmp_path / "a").write_text("".join(lines[:190]))
    (tmp_path / "b").write_text("".join(lines[190:]))
    assert read(tmp_path) == lists


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,thing,time\n1,2,3\n", "no item column.*data.item.*'thing'"),
        ("who,item,time\n1,2,3\n", "no user column"),
        ("user,item\n1,2\n", "no time column.*none"),
        ("user,item,time\n", "no rows"),
        ("user,item,time\n1,2,3\n1,,4\n", "line 3, column 'item': it must be an id"),
        ("user,item,time\n1,2,3\n1,2,\n", "line 3, column 'time': it must be a time"),
        ("user,item,time\n1,2,3\n1,2,noon\n", "'noon'.*data.time_format"),
        ("user,item,time\n1,2,3\n1,2,noon\n", "line 3, column 'time'"),
        ("user,item,time\n1,2,3\n1,2,2024-01-01\n", "some times are numbers and others are dates"),
        ("1\t2\t5\t99\n1\t3\t4\t98\n", "no user column"),
        ("1 2 NULL 3\n2 4\n", "user '1' has NULL"),
        (b"1 2 \xff 3\n2 4\n", "not UTF-8"),
    ],
)
def test_bad_logs_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, text))


def test_bad_rows_are_skipped_on_request(tmp_path, caplog):
    path = saved(tmp_path, "user,item,time\n1,2,3\n1,,4\n1,5,6\n")
    assert read(path, skip_bad_rows=True) == {1: [2, 5]}
    assert "skipped 1 bad" in caplog.text


@pytest.mark.parametrize("block", [7, 1000])
def test_a_log_of_many_blocks_and_files_is_grouped_as_a_sort_would(tmp_path, monkeypatch, block):
    monkeypatch.setattr("embedloom.retrieval.sequences.BLOCK", block)
    rows = np.random.default_rng(0).integers([30, 50, 9], size=(400, 3)).tolist()
    for part in range(8):
        lines = [f"{u},{i},{t},n{i}" for u, i, t in rows[50 * part : 50 * part + 50]]
        (tmp_path / f"{part}.csv").write_text("\n".join(["user,item,time,note", *lines]))
    expected = {user: [] for user, _, _ in rows}
    for user, item, _ in sorted(rows, key=lambda row: row[2]):
        expected[user].append(item)
    assert list(read(tmp_path).items()) == list(expected.items())
    notes = read_interactions(tmp_path, InteractionsConfig(), ["note"]).columns["note"]
    assert notes.to_pylist() == [f"n{items[-1]}" for items in expected.values()]
