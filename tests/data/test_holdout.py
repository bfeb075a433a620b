"""Which rows are held out, on one rank and on several."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch

from embedloom import InputError
from embedloom.data import Column, DataConfig, Dataset, Schema
from embedloom.distributed.collectives import world
from tests.data.support import bytes_read
from tests.processes import in_a_group, on_ranks

ROWS = 5000
SECONDS = 1000 * np.arange(ROWS)
COLUMNS = [
    Column(name="label", kind="label"),
    Column(name="row", kind="id"),
    Column(name="at", kind="ignore"),
]
TIMED, UNTIMED = Schema(columns=COLUMNS, time="at"), Schema(columns=COLUMNS)


def log(seconds=SECONDS):
    labels = np.random.default_rng(0).integers(0, 2, ROWS)
    return pd.DataFrame({"label": labels, "row": range(ROWS), "at": 1_700_000_000 + seconds})


def rows_of(dataset, **options):
    return torch.cat([batch.id("row") for batch in dataset.batches(128, **options)]).tolist()


def sides(frame, schema, path, **settings):
    frame.to_csv(path, index=False)
    train, held = Dataset(path, schema, DataConfig(**settings)).hold_out()
    rows = sorted(rows_of(train, training=True)), sorted(rows_of(held))
    assert (train.estimate_rows(), held.estimate_rows()) == tuple(map(len, rows))
    assert sorted(rows_of(held, training=True)) == rows[1]
    assert sorted(rows[0] + rows[1]) == list(range(ROWS))
    return rows


ORDERS = {
    "oldest first": lambda frame: frame,
    "newest first": lambda frame: frame[::-1],
    "shuffled": lambda frame: frame.sample(frac=1, random_state=0),
    "by label": lambda frame: frame.sort_values("label"),
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_latest_rows_are_held_out_in_any_order(order, tmp_path):
    assert sides(ORDERS[order](log()), TIMED, tmp_path / "log")[1] == list(range(4000, ROWS))


@pytest.mark.parametrize(("at_once", "first"), [(300, 3900), (410, 4100)])
def test_rows_of_the_same_time_stay_together(at_once, first, tmp_path):
    frame = ORDERS["shuffled"](log(86_400 * (np.arange(ROWS) // at_once)))
    assert sides(frame, TIMED, tmp_path / "log")[1] == list(range(first, ROWS))


def test_a_last_day_of_half_the_rows_is_divided_evenly(tmp_path):
    frame = ORDERS["by label"](log(86_400 * (np.arange(ROWS) // 2500)))
    held = sides(frame, TIMED, tmp_path / "log")[1]
    assert min(held) >= 2500
    assert len(held) == pytest.approx(1000, abs=60)
    assert log().label[held].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("schema", [UNTIMED, TIMED], ids=["no clock", "one that stands still"])
def test_without_a_clock_the_last_rows_are_held_out_unless_labels_are_sorted(schema, tmp_path):
    frame = log(np.zeros(ROWS, int))
    assert sides(frame, schema, tmp_path / "log")[1] == list(range(4000, ROWS))
    for positives in (2500, 50):
        frame["label"] = (frame.row < positives).astype(int)
        held = sides(frame, schema, tmp_path / "log")[1]
        assert len(held) == pytest.approx(1000, abs=3)
        assert frame.label[held].sum() == pytest.approx(positives / 5, abs=3)


def test_the_fingerprints_that_release_0_1_stored_for_its_two_sides_match(tmp_path):
    for part, rows in enumerate(np.array_split(np.arange(ROWS), 3)):
        lines = "".join(f"{i % 2},{i},{1_700_000_000 - i}\n" for i in rows)
        (tmp_path / f"part-{part}").write_text("label,row,at\n" + lines)
    stored = "080a7bdc46ec7f8db5cad12a956dd8e3:0-666", "7ba09ad91a6d574b28335363a2fb5677:666-1666"
    train, held = Dataset(tmp_path, UNTIMED).hold_out()
    assert [side.matches(one) for side in (train, held) for one in stored] == [1, 0, 0, 1]
    train, held = Dataset(tmp_path, TIMED).hold_out()
    assert [side.matches(one) for side in (train, held) for one in stored] == [1, 0, 0, 0]


def read_on_a_rank(folder):
    job, found = world(), {}
    for name, schema in ("timed", TIMED), ("untimed", UNTIMED):
        config = DataConfig(shuffle_rows=1000, keep_negatives=0.5, skip_bad_rows=True)
        for side, data in enumerate(Dataset(folder / "log", schema, config, group=job).hold_out()):
            batches = data.batches(
                90,
                training=True,
                share=lambda n: (n * job.rank // job.size, n * (job.rank + 1) // job.size),
            )
            shares = job.all_gather_object([batch.id("row").tolist() for batch in batches])
            whole = [[row for own in step for row in own] for step in zip(*shares, strict=True)]
            found[f"{name} {side}"] = [whole, data.skipped_rows]
    found["large"] = scan_on_a_rank(folder)
    (folder / f"{job.size}-{job.rank}.json").write_text(json.dumps(found))


def scan_on_a_rank(folder):
    job, config = world(), DataConfig(shuffle_rows=1000)
    Dataset(folder / "log/0", UNTIMED, config).count_rows()  # loads the kernels
    data, before = Dataset(folder / "large", UNTIMED, config, group=job), bytes_read()
    found = [data.count_rows(), data.fingerprint()]
    share = (bytes_read() - before) / 2 / (folder / "large").stat().st_size
    assert 0.9 < share * job.size < 1.2
    found.append(rows_of(data, training=True, stop=1))
    if job.size > 1:
        with pytest.raises(InputError, match="the ranks' data files differ"):
            Dataset(folder / f"log/{job.rank % 2 * 2}", UNTIMED, group=job).count_rows()
    return found


def test_three_ranks_that_divide_the_scan_get_the_batches_of_one(tmp_path):
    frame = ORDERS["by label"](log()).astype({"label": str})
    frame.loc[[7, 4500], "label"] = "what"
    (tmp_path / "log").mkdir()
    for part in range(4):
        text = frame[1250 * part :][:1250].to_csv(index=False).encode()
        (tmp_path / f"log/{part}").write_bytes(gzip.compress(text) if part % 2 else text)
    lines = (f"{i % 2},{i},{'7' * 4000}\n" for i in range(10_000))
    (tmp_path / "large").write_text("label,row,at\n" + "".join(lines))
    read_on_a_rank(tmp_path)
    on_ranks(3, in_a_group, read_on_a_rank, tmp_path)
    one = json.loads((tmp_path / "1-0.json").read_text())
    assert [one[f"timed {side}"][1] for side in (0, 1)] == [1, 1]
    for rank in range(3):
        assert json.loads((tmp_path / f"3-{rank}.json").read_text()) == one
