"""Numbers, lists, histories, vectors and times: what is inferred, and what the model then sees."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pytest

from embedloom import InputError, ranking, to_keys
from embedloom.data import DataConfig, Dataset, Schema, infer_schema, to_batch
from embedloom.data.joining import infer_joined_schema
from embedloom.keys import MISSING_KEY
from tests.data.support import delimited, read

N = 400
RANDOM = np.random.default_rng(0)
LABEL = RANDOM.integers(2, size=N).tolist()
LISTS = [RANDOM.integers(100, 140, size=i % 5).tolist() for i in range(N)]


def log(**columns):
    count = len(next(iter(columns.values())))
    return {"label": np.resize(LABEL, count).tolist(), **columns}


def as_csv(columns):
    return delimited(
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    )


def infer(settings=None, **columns):
    return infer_schema(log(**columns), DataConfig(columns=settings or {}))


def bags(batch, name):
    keys, offsets = batch.lists[name]
    return [bag.tolist() for bag in keys.tensor_split(offsets[1:])]


@pytest.mark.parametrize("name", ["x", "view_count"])
@pytest.mark.parametrize(
    "seen", [[0] * N, [0, 1] * N, RANDOM.normal(size=N), RANDOM.lognormal(3, 2, N).round()]
)
def test_no_later_number_is_large_to_the_model_and_their_order_is_kept(name, seen):
    later = [-3e38, -1e6, -2.0, 0.0, 1.0, 30.0, 48_000.0, 1e12, 3e38]
    numbers = to_batch({name: later}, infer(**{name: seen})).numbers[:, 0]
    assert numbers.abs().max() < 4
    assert (numbers.diff() > 0).all()


@pytest.mark.parametrize("name", ["x", "slot_size"])
def test_codes_stay_apart_beside_a_far_one(name):
    codes = [*range(5001, 5031), 900_000]
    ids = to_batch({name: [*codes, 5000, 10**8]}, infer(**{name: codes * 10})).ids
    assert len(ids.unique(dim=0)) == len(codes) + 2


def test_whole_numbers_are_an_id_and_a_quantity():
    schema = infer(x=RANDOM.integers(150, size=N))
    batch = to_batch({"x": [7, "1,200.0", 1200.0, 2**40 + 1, "A7", None]}, schema)
    assert batch.id("x").tolist() == [7, 1200, 1200, 2**40 + 1, to_keys("A7").item(), MISSING_KEY]
    assert batch.number("x")[0] < 0 < batch.number("x")[1] == batch.number("x")[2]
    large = to_batch({"x": np.float32([2e7])}, schema)
    assert large.id("x").tolist() == [20_000_000]


def test_buckets_agree_with_a_search_of_their_bounds():
    values = np.float32(RANDOM.normal(size=N))
    schema = infer(x=values)
    expected = np.searchsorted(np.float32(schema.columns[1].buckets), values, side="right")
    assert to_batch({"x": values}, schema).id("x").tolist() == expected.tolist()


def joined(separator, wrapper="{}", item="{}"):
    return lambda ids: wrapper.format(separator.join(map(item.format, ids)))


SPELLINGS = {
    **{
        repr(mark): joined(mark) for mark in ["|", ",", ";", " ", "^", ", ", "\x02", "\x03", "\x1d"]
    },
    "Python": str,
    "JSON texts": lambda ids: json.dumps([*map(str, ids)]),
    "tuple": lambda ids: str(tuple(ids)),
    "Postgres": joined(",", "{{{}}}"),
    "NumPy": lambda ids: str(np.array(ids, int)),
    "NumPy's repr": lambda ids: repr(np.array(ids, np.int32)),
    "NumPy scalars": joined(", ", "[{}]", "np.int64({})"),
    "NumPy texts": joined(", ", "[{}]", "np.str_('{}')"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_list_in_any_spelling(name, save):
    columns = log(x=[*map(SPELLINGS[name], LISTS)])
    assert bags(read(save(as_csv(columns))), "x") == LISTS
    for trained_on in (LISTS, [*map(str, LISTS)], [*map(joined("|"), LISTS)]):
        assert bags(to_batch(columns, infer(x=trained_on)), "x") == LISTS


def test_more_items_than_one_pass_has_room_for():
    ids = list(range(1000))
    batch = to_batch({"x": ["|".join(map(str, ids))] * 1100}, infer(x=["1|2", "3"]))
    assert bags(batch, "x") == [ids] * 1100


def test_torcheasyrecs_sequences_of_several_values():
    schema = infer(x=["1\x1d2;3", "4;5\x1d6", "7"] * 9)
    assert bags(to_batch({"x": "1\x1d2;3"}, schema), "x") == [[1, 2, 3]]


def test_brackets_and_commas_within_ids_are_kept():
    genres = ["Drama|War", "(no genres listed)", "Crime, True|Drama"]
    batch = to_batch({"x": genres}, infer(x=genres * 9))
    assert bags(batch, "x") == [to_keys(text.split("|")).tolist() for text in genres]
    assert infer(x=["(0,10]", "(250,500]", "500+", "[1k,5k)"] * 9).columns[1].kind == "id"


def test_lists_of_a_version_1_schema_split_as_they_did():
    column = {"name": "x", "kind": "list", "separator": ","}
    schema = Schema.from_json(json.dumps({"version": 1, "columns": [column]}))
    batch = to_batch({"x": ["{1,2}", "[np.int64(1), '2']", "1|2"]}, schema)
    items = [["{1", "2}"], ["np.int64(1)", "2"], ["1|2"]]
    assert bags(batch, "x") == [to_keys(row).tolist() for row in items]


WEIGHTED = [{"a": 0.5, "b": 0.25}, {}, {"c": -1.0}] * 9
MAPS = pa.array([list(row.items()) for row in WEIGHTED], pa.map_(pa.string(), pa.float32()))
WEIGHTED_SPELLINGS = {
    "pairs": ["|".join(f"{k}:{w}" for k, w in row.items()) for row in WEIGHTED],
    "TorchEasyRec": ["\x1d".join(f"{k}:{w}" for k, w in row.items()) for row in WEIGHTED],
    "native": [[f"{k}:{w}" for k, w in row.items()] for row in WEIGHTED],
    "JSON": [*map(json.dumps, WEIGHTED)],
    "map": MAPS,
}


@pytest.mark.parametrize("name", WEIGHTED_SPELLINGS)
def test_weighted_lists(name):
    schema = infer(x=WEIGHTED_SPELLINGS[name])
    for values in (WEIGHTED_SPELLINGS[name], WEIGHTED, MAPS, MAPS.to_pandas()):
        batch = to_batch({"x": values}, schema)
        assert bags(batch, "x") == [to_keys(list(row)).tolist() for row in WEIGHTED]
        assert batch.list_weights["x"].tolist() == [w for row in WEIGHTED for w in row.values()]


def test_weights_are_bounded_and_checked():
    schema = infer(x=WEIGHTED_SPELLINGS["pairs"])
    weights = to_batch({"x": "a|b:1e30|c:-3"}, schema).list_weights["x"]
    assert weights.tolist() == pytest.approx([1, 16, -1 - np.log(3)])
    with pytest.raises(InputError, match="row 1, column 'x': 'much' is not a number"):
        to_batch({"x": ["a:1", "b:much"]}, schema)


def test_ids_with_a_prefix_are_not_weighted():
    schema = infer(x=[f"city:{i % 9}|brand:{i % 7}" for i in range(N)])
    assert bags(to_batch({"x": "city:3"}, schema), "x") == [[to_keys("city:3").item()]]


VECTORS = RANDOM.normal(3, 2, (N, 4)).astype(np.float32)


@pytest.mark.parametrize("spell", [list, str, joined(" "), joined(","), joined("\x1d")])
def test_a_vector_is_one_feature(spell):
    values = [spell(row) for row in VECTORS.tolist()]
    schema = infer(x=values)
    expected = (VECTORS - VECTORS.mean(axis=0)) / VECTORS.std(axis=0)
    for given in (values, VECTORS):
        np.testing.assert_allclose(to_batch({"x": given}, schema).vector("x"), expected, atol=1e-5)
    assert to_batch({"x": [None, [1e30] * 4]}, schema).vectors.tolist() == [[0] * 4, [10] * 4]
    with pytest.raises(InputError, match="row 1, column 'x': a vector of 2 numbers, not 4"):
        to_batch({"x": [[0.5] * 4, [0.5] * 2]}, schema)


def visits(spell=int, users=20, each=20):
    """Each row's history is what its user saw before."""
    seen = [[*map(spell, row)] for row in RANDOM.integers(1000, 1200, (users, each))]
    return {
        "user_id": [user for user in range(users) for _ in range(each)],
        "film": [item for row in seen for item in row],
        "before": [row[:i] for row in seen for i in range(each)],
        "tags": [[i % 30, 1000 + i % 12] for i in range(users * each)],
    }


@pytest.mark.parametrize("spell", [int, "f{}".format, "{:06}".format])
def test_a_history_shares_its_candidates_table(spell):
    schema = infer(**visits(spell))
    assert schema.histories == {"before": "film"}
    assert dict(schema.list_features) == {"before": "film", "tags": "tags"}


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_history_keeps_its_newest_ids_and_ends_with_them(newest_first):
    columns = visits(users=3, each=130)
    expected = [row[-100:] for row in columns["before"]]
    columns["before"] = [row[::-1] if newest_first else row for row in columns["before"]]
    assert bags(to_batch(columns, infer(**columns)), "before") == expected


@pytest.mark.parametrize(
    "pad", [lambda row: row + [0] * 150, lambda row: ([-1] * 150 + row)[-150:]]
)
def test_a_history_loses_its_padding(pad):
    columns = visits()
    padded = columns | {"before": [pad(row)[:150] for row in columns["before"]]}
    assert bags(to_batch(padded, infer(**padded)), "before") == columns["before"]


def test_a_history_in_a_side_table():
    columns = visits()
    users = {"user_id": list(range(20)), "before": columns["before"][19::20]}
    rows = log(user_id=columns["user_id"], film=columns["film"])
    assert infer_joined_schema(rows, DataConfig(), {"users": users}).histories == {"before": "film"}


def test_settings_decide_about_histories():
    assert not infer({"before": {"candidate": ""}}, **visits()).histories
    assert not infer({"before": {"table": "own"}}, **visits()).histories
    schema = infer({"tags": {"candidate": "Film", "max_length": 1}}, **visits())
    assert schema.histories == {"before": "film", "tags": "film"}
    assert bags(to_batch(visits(), schema), "tags")[:2] == [[1000], [1001]]


START = datetime.datetime(2024, 1, 10, tzinfo=datetime.UTC)
MOMENTS = [START + datetime.timedelta(hours=5 * i) for i in range(N)]


@pytest.mark.parametrize(
    "spell",
    [
        lambda t: t,
        lambda t: int(t.timestamp()),
        lambda t: int(t.timestamp()) * 1000,
        datetime.datetime.isoformat,
        "{:%d/%m/%Y %H:%M}".format,
        "{:%m/%d/%Y %I:%M %p}".format,
        lambda t: int(f"{t:%Y%m%d%H}"),
    ],
)
def test_the_clock_is_found_and_gives_hour_and_weekday(spell):
    rows = log(x=[*map(spell, MOMENTS)])
    batch = read(rows)
    assert batch.times.tolist() == [t.timestamp() for t in MOMENTS]
    assert batch.id("x.hour").tolist() == [t.hour for t in MOMENTS]
    assert batch.id("x.weekday").tolist() == [t.weekday() for t in MOMENTS]
    assert to_batch({"x": MOMENTS[7].isoformat()}, infer_schema(rows)).ids.equal(batch.ids[7:8])


def test_which_time_is_the_clock():
    users = np.arange(N) % 150
    columns = {"user_id": users, "joined_at": [MOMENTS[user] for user in users]}
    assert infer(**columns).time is None
    columns |= {"day": [t.date() for t in MOMENTS], "seen_at": MOMENTS}
    assert infer(**columns).time == "seen_at"
    assert infer({"seen_at": {"kind": "ignore"}}, **columns).time == "seen_at"
    assert infer_schema(log(**columns), DataConfig(time="none")).time is None


@pytest.mark.parametrize("day", [45322.25, 20240131])
def test_day_numbers_are_not_taken_for_seconds_later(day):
    with pytest.raises(InputError, match="column 'at': a time must count seconds since 1970"):
        to_batch({"at": day}, infer(at=MOMENTS))


def test_letters_that_could_be_booleans_stay_apart():
    codes = ["Y", "N", "F", "T"]
    assert len(to_batch({"x": codes}, infer(x=codes * 9)).id("x").unique()) == 4


def test_a_request_may_lack_the_time(caplog):
    batch = to_batch({"user_id": 3}, infer(user_id=[3] * N, at=MOMENTS))
    assert batch.ids.tolist() == [[3, MISSING_KEY, MISSING_KEY]]
    assert "no column 'at'" in caplog.text


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"columns": {"film": {"kind": "id", "max_length": 3}}}, "`max_length` does not apply"),
        ({"columns": {"film": {"kind": "ignore", "table": "t"}}}, "`table` does not apply"),
        ({"columns": {"film": {"buckets": False, "table": "t"}}}, "`table` needs buckets"),
        ({"columns": {"tags": {"kind": "number"}}}, "its kind is 'vector' or 'list'"),
        ({"columns": {"tags": {"candidate": "flim"}}}, "did you mean 'film'"),
        ({"columns": {"tags": {"candidate": "film", "table": "t"}}}, "cannot name another"),
        ({"time_format": "%d.%m.%Y"}, "no column of the input has times in this format"),
    ],
)
def test_no_setting_is_ignored(config, cause):
    with pytest.raises(InputError, match=cause):
        infer_schema(log(**visits()), DataConfig(**config))


def test_every_kind_is_saved_and_given_again_by_its_settings():
    weighted = np.resize(WEIGHTED_SPELLINGS["pairs"], N).tolist()
    columns = {**visits(), "w": weighted, "v": VECTORS, "at": MOMENTS, "n": VECTORS[:, 0]}
    schema = infer(**columns)
    assert Schema.from_json(schema.to_json()) == schema
    again = infer({column.name: column.settings() for column in schema.columns}, **columns)
    assert [c.model_dump(exclude={"reason"}) for c in again.columns] == [
        c.model_dump(exclude={"reason"}) for c in schema.columns
    ]


def test_checks_hold_beyond_the_first_rows(save, caplog):
    head = "label,item,note\n" + "".join(f"{i % 2},{2_400_000 + i % 99},\n" for i in range(40_000))
    schema = infer_schema(save(head))
    list(Dataset(save(head + "1,2.42E+06,late\n"), schema).batches(8192))
    assert "'item' look as if a spreadsheet rounded them, such as 2.42E+06" in caplog.text
    assert "'note' has values here" in caplog.text


def test_ids_of_digits_and_letters_raise_no_alarm_from_day_to_day(save, caplog):
    def day(every):
        codes = [f"{85_000 + i % 50}{'A' * (i % every == 1)}" for i in range(N)]
        return save(as_csv(log(stock_code=codes)))

    schema = infer_schema(day(1))
    for every in (1, 2, 30):
        read(day(every), schema)
    assert not caplog.text


def test_training_from_python_shows_the_columns(tmp_path, capsys):
    settings = ["report.page=false", "model.name=dlrm", "data.holdout=0"]
    ranking.train(log(x=VECTORS[:, 0]), None, tmp_path / "run", overrides=settings)
    assert "number (robust, with buckets): x - it holds fractions" in capsys.readouterr().err
