"""`Predictor`'s quick modules. The oracle is `embedloom predict`, which runs the plain ones."""

import itertools

import numpy as np
import pytest
import torch

import embedloom as el
from embedloom import ranking
from embedloom.kernels.dense.packed import PackedLayers
from embedloom.serving import export as exporting
from tests.serving.support import click_log, flip_a_bit

COLUMNS = [
    "data.columns.seen.candidate=item_id",
    "data.columns.words.weight_separator=:",
    "data.columns.picture.kind=vector",
    "data.columns.price.kind=number",
    "data.holdout=0",
    "tables.dim=11",
    "train.batch_size=50",
    "report.page=false",
]


def wide_log(rows, seed):
    log, random = click_log(rows, seed, users=30 + 10 * seed), np.random.default_rng(seed)
    return log.assign(
        like=random.integers(2, size=rows),
        seen=[(2**60 + random.integers(14, size=n % 5)).tolist() for n in range(rows)],
        words=[" ".join(f"w{k}:{random.random():.2f}" for k in range(n % 4)) for n in range(rows)],
        picture=random.normal(size=(rows, 3)).tolist(),
    )


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        ("fp32", ["model.crosses=[['user_id','item_id']]", "model.top=[70,9]"]),
        ("int8", ["model.name=dlrm", "tables.fallback=true", "tables.admit_after=8"]),
        ("fp16", ["model.name=dcn", "tables.by_name.user_id.dim=3"]),
        ("int8", ["model.name=ple", "data.label=label,like"]),
    ],
    ids=["loom", "dlrm", "dcn", "ple"],
)
def test_any_number_of_rows_scores_as_in_a_file(tmp_path, command, dtype, settings):
    ranking.train(
        wide_log(200, 0),
        None,
        tmp_path / "run",
        overrides=["data.label=label", *COLUMNS, *settings],
    )
    exporting.export(tmp_path / "run", export := tmp_path / "export", dtype=dtype)
    rows = wide_log(2100, 1)
    user = rows.drop(columns=["item_id", "price"]).iloc[3].to_dict()
    for name in user:
        rows.loc[:599, name] = rows[name][[3] * 600].to_numpy()
    rows.to_parquet(tmp_path / "rows.parquet")
    command("predict", export, "--data", tmp_path / "rows.parquet", "--out", tmp_path / "out.csv")
    expected = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1, ndmin=2)
    assert expected.std() > 1e-3

    def check(request, own):
        found = predictor.predict(request)
        found = np.stack(list(found.values()) if isinstance(found, dict) else [found], axis=1)
        np.testing.assert_allclose(found, expected[own], atol=2e-6)

    predictor = el.Predictor(export)
    for row, values in enumerate(rows[600:620].to_dict("records"), 600):
        check(values, [row])
    for own in slice(700, 703), slice(700, 900), slice(None):
        check(rows[own], own)
    for count in 2, 600:
        check(user | rows[["item_id", "price"]][:count].to_dict("list"), slice(count))


@pytest.mark.parametrize("widths", [(1, 64, 16), (22, 256, 128), (7, 70, 81, 1), (130, 3)])
@pytest.mark.parametrize("rows", [0, 3, 5, 48, 151])
def test_packed_layers_multiply_as_numpy_does(widths, rows):
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.normal(size=shape).astype(np.float32)

    sizes = enumerate(itertools.pairwise(widths))
    layers = [(normal(out, n) / n, normal(out), place != 2) for place, (n, out) in sizes]
    inputs, threads = normal(rows, widths[0]), torch.get_num_threads()
    for first_bias in None, normal(widths[1]):
        expected = inputs.astype(float)
        for place, (weight, bias, relu) in enumerate(layers):
            expected = expected @ weight.T + (bias if place or first_bias is None else first_bias)
            expected = expected.clip(0) if relu else expected
        torch.set_num_threads(2)
        try:
            found = PackedLayers(layers)(inputs, first_bias)
        finally:
            torch.set_num_threads(threads)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_damaged_row_is_never_read(copy, rows):
    flip_a_bit(path := copy / "tables.safetensors", path.stat().st_size - 9)
    with pytest.raises(el.InputError, match="was altered"):
        el.Predictor(copy).predict(rows[:100])
