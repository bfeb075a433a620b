import numpy as np
import pandas as pd
import pytest

from embedloom.data import DataConfig, Schema, infer_schema
from embedloom.errors import InputError
from tests.data.support import read

ROWS = 400
RANDOM = np.random.default_rng(0)
CLICK = RANDOM.random(ROWS) < 0.5
BUY = CLICK & (RANDOM.random(ROWS) < 0.5)
SPEND = np.round(BUY * RANDOM.lognormal(3, 1, ROWS), 2)
RATING = RANDOM.integers(1, 6, ROWS)


@pytest.fixture
def log(save):
    def write(**columns):
        return save(pd.DataFrame({"uid": np.arange(ROWS) % 7, **columns}).to_csv(index=False))

    return write


@pytest.mark.parametrize(
    ("no", "yes", "settings"),
    [
        (-1, 1, {}),
        ("-1", "+1", {}),
        ("neg", "pos", {}),
        ("Not clicked", "Clicked", {}),
        ("<=50K", ">50K", {"positive": ">50K"}),
        (1, 2, {"positive": "2"}),
        ("", "1", {"empty": "zero"}),
    ],
)
def test_spellings_of_a_binary_label(log, no, yes, settings):
    path = log(label=np.where(CLICK, yes, no))
    schema = infer_schema(path, DataConfig(labels={"label": settings}))
    np.testing.assert_array_equal(read(path, schema).labels, CLICK)


@pytest.mark.parametrize("setting", ["spend,click,rating,buy", ["spend", "click", "rating", "buy"]])
def test_several_labels_keep_the_order_given(log, setting):
    rating = np.where(CLICK, RATING, np.nan)
    path = log(click=CLICK, buy=BUY, rating=rating, spend=SPEND)
    schema = infer_schema(path, DataConfig(label=setting))
    assert [(c.name, c.label.kind, c.label.implies) for c in schema.label_columns] == [
        ("spend", "tweedie", "buy"),
        ("click", "binary", None),
        ("rating", "regression", None),
        ("buy", "binary", "click"),
    ]
    assert Schema.from_json(schema.to_json()) == schema
    expected = np.stack([SPEND, CLICK, rating, BUY], axis=1).astype(np.float32)
    np.testing.assert_array_equal(read(path, schema).labels, expected)


def test_a_purchase_that_is_known_only_after_a_click_is_not_multiplied_by_it(log):
    path = log(click=CLICK, buy=np.where(CLICK, BUY, np.nan))

    def implied(**settings):
        config = DataConfig(label="buy,click", labels={"buy": settings})
        return infer_schema(path, config).label_columns[0].label.implies

    assert (implied(), implied(empty="zero")) == (None, "click")
    with pytest.raises(
        InputError, match=r"mostly unknown there; set data\.labels\.buy\.empty=zero"
    ):
        implied(implies="click")


def test_a_label_without_any_value_needs_a_stated_kind(log):
    path = log(click=CLICK, rating=np.nan)
    with pytest.raises(InputError, match="'rating' has no value"):
        infer_schema(path, DataConfig(label="click,rating"))
    config = DataConfig(label="click,rating", labels={"rating": {"kind": "regression"}})
    assert read(path, infer_schema(path, config)).label("rating").isnan().all()


def test_a_number_can_stand_for_an_unknown_label(log):
    path = log(label=np.where(CLICK, BUY, -1))
    schema = infer_schema(path, DataConfig(labels={"label": {"unknown": -1}}))
    np.testing.assert_array_equal(read(path, schema).labels, np.where(CLICK, BUY, np.nan))


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        (np.where(CLICK, BUY, -1), "data.labels.label.unknown=-1"),
        (np.where(CLICK, "1", ""), "data.labels.label.empty"),
        (np.where(CLICK, "cat", "dog"), "data.labels.label.positive"),
        ([*CLICK[1:].astype(int), 2], "data.labels.label.kind=regression"),
    ],
)
def test_an_unclear_label_gets_a_setting_that_loses_no_rows(log, values, advice):
    with pytest.raises(InputError, match=advice) as error:
        read(log(label=values))
    assert "skip_bad_rows" not in str(error.value)
