"""The file of tables, with no model around it."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import embedloom as el
from embedloom.checkpoint.export import Checkpoint, Export, TableSource, write_export
from embedloom.tables import buckets_of
from tests.serving.support import flip_a_bit

EXTREMES = [0, -1, -(2**63), 2**63 - 1]
DTYPES = "fp32", "fp16", "int8"


def random_rows(count, dim, seed=0):
    random = np.random.default_rng(seed)
    keys = np.concatenate([EXTREMES, random.integers(-(2**63), 2**63, count)])[:count]
    rows = random.standard_normal((count, dim), np.float32)
    rows *= random.lognormal(size=(count, 1))
    rows[1:2] = 0
    return torch.from_numpy(keys), torch.from_numpy(rows)


def source(keys, rows, batch=1000):
    order = buckets_of(keys).argsort()
    batches = list(zip(keys[order].split(batch), rows[order].split(batch), strict=True))
    return TableSource(len(keys), rows.shape[1], lambda: iter(batches))


def freeze(out, dtype="fp32", id="one", **sources):
    weights = SimpleNamespace(id=id, sources=sources, dense=dict)
    write_export(out, weights, kind="test", dtype=dtype, texts={})
    return Export(out).tables


def assert_as_stored(found, rows, dtype):
    if dtype == "int8":
        half_a_step = rows.abs().amax(dim=1, keepdim=True) / 254
        assert ((found - rows).abs() <= half_a_step * 1.0001).all()
    else:
        assert torch.equal(found, rows.half().float() if dtype == "fp16" else rows)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_key_finds_its_row_and_no_other_key_finds_one(tmp_path, dtype):
    shapes = [(0, 4), (1, 1), (5, 3), (4097, 9), (30_000, 16), (40, 5001)]
    given = {f"t{seed}": random_rows(*shape, seed) for seed, shape in enumerate(shapes)}
    tables = freeze(tmp_path / "e", dtype, **{name: source(*t) for name, t in given.items()})
    strangers = torch.arange(1, 601).view(3, 200)
    for name, (keys, rows) in given.items():
        assert_as_stored(tables.lookup(name, keys), rows, dtype)
        assert tables.contains(name, keys).all()
        assert not tables.contains(name, strangers).any()
        assert torch.equal(tables.lookup(name, strangers), torch.zeros(3, 200, rows.shape[1]))


def test_a_table_with_more_blocks_than_buckets(tmp_path):
    keys, rows = random_rows(70_000, 256)
    tables = freeze(tmp_path / "e", item=source(keys, rows, batch=50))
    assert tables.layout.shapes["item"].block_bits > 10
    assert torch.equal(tables.lookup("item", keys), rows)
    again, vectors = map(torch.cat, zip(*tables.batches("item"), strict=True))
    assert torch.equal(vectors[again.argsort()], rows[keys.argsort()])


def test_the_file_does_not_depend_on_how_rows_arrive(tmp_path):
    keys, rows = random_rows(20_000, 8)
    first = freeze(tmp_path / "a", item=source(keys, rows, batch=97))
    second = freeze(tmp_path / "b", item=source(keys.flip(0), rows.flip(0), batch=20_000))
    assert first.path.read_bytes() == second.path.read_bytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_can_be_read_as_documented_without_embedloom(tmp_path, dtype):
    keys, rows = random_rows(3000, 7)
    stored = load_file(freeze(tmp_path / "e", dtype, item=source(keys, rows)).path)
    bits = json.loads((tmp_path / "e/export.json").read_text())["tables"]["item"]["slot_bits"]

    def look_up(key):
        z = (key + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        slot = (z ^ z >> 31) >> (64 - bits)
        start, stop = stored["item/directory"][slot : slot + 2]
        row = stored["item/rows"][start + stored["item/keys"][start:stop].tolist().index(key)]
        return row[:-4] * row[-4:].view("<f4") if dtype == "int8" else row.astype(np.float32)

    assert_as_stored(torch.from_numpy(np.stack([*map(look_up, keys.tolist())])), rows, dtype)


def test_any_altered_byte_is_refused_before_it_is_used(tmp_path):
    keys, rows = random_rows(21, 3)
    path = freeze(tmp_path / "e", "int8", item=source(keys, rows)).path
    for position in range(path.stat().st_size):
        flip_a_bit(path, position)
        with pytest.raises(el.InputError, match=r"tables\.safetensors was altered"):
            Export(path.parent).tables.lookup("item", keys)
        flip_a_bit(path, position)


def test_damage_spoils_only_its_block_and_stays_refused(tmp_path):
    keys, rows = random_rows(20_000, 16)
    written = freeze(tmp_path / "e", item=source(keys, rows))
    flip_a_bit(written.path, written.layout.offsets["item"].rows)
    tables = Export(tmp_path / "e").tables
    last = buckets_of(keys) >= 512
    assert torch.equal(tables.lookup("item", keys[last]), rows[last])
    for use in (
        lambda: tables.lookup("item", keys),
        tables.verify,
        lambda: [*tables.batches("item")],
    ):
        with pytest.raises(el.InputError, match="table 'item' does not match its checksum"):
            use()


def test_the_tables_of_another_export_are_refused(tmp_path):
    item = source(*random_rows(10, 2))
    ours, theirs = (freeze(tmp_path / id, id=id, item=item) for id in ("one", "two"))
    theirs.path.replace(ours.path)
    with pytest.raises(el.InputError, match="from another export"):
        Export(tmp_path / "one")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_opening_maps_the_file_and_touches_none_of_it(tmp_path):
    path = freeze(tmp_path / "e", item=source(*random_rows(50_000, 32))).path

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def resident_kilobytes():
        mappings = Path("/proc/self/smaps").read_text().split(str(path))[1:]
        assert mappings
        return sum(int(text.partition("Rss:")[2].split()[0]) for text in mappings)

    before = bytes_read()
    tables = Export(path.parent).tables
    assert bytes_read() - before < path.stat().st_size / 100
    assert resident_kilobytes() == 0
    tables.lookup("item", EXTREMES)
    assert resident_kilobytes() > 0


def test_threads_share_tables_that_are_no_longer_on_disk(tmp_path):
    keys, rows = random_rows(40_000, 16)
    tables = freeze(tmp_path / "e", "int8", item=source(keys, rows))
    tables.path.unlink()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda part: tables.lookup("item", part), keys.split(700)))
    assert_as_stored(torch.cat(found), rows, "int8")


def test_a_closed_export_leaves_no_file_open(tmp_path):
    freeze(tmp_path / "e", item=source(*random_rows(10, 2)))
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert Export(tmp_path / "e").tables.contains("item", [0]).all()
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


@pytest.mark.parametrize(
    ("dtype", "value", "advice"),
    [("fp16", 7e4, "as fp32 or int8"), ("int8", np.inf, "diverged"), ("fp32", np.nan, "diverged")],
)
def test_a_value_that_cannot_be_served_is_refused(tmp_path, dtype, value, advice):
    keys, rows = random_rows(3000, 4)
    rows[2500, 1] = value
    with pytest.raises(el.InputError, match=f"'item': the row of key {keys[2500]} .*{advice}"):
        freeze(tmp_path / "e", dtype, item=source(keys, rows))
    assert not any(tmp_path.iterdir())


def test_rows_out_of_order_are_refused(tmp_path):
    keys, rows = random_rows(100, 4)
    with pytest.raises(el.InputError, match="order of bucket"):
        freeze(tmp_path / "e", item=TableSource(100, 4, lambda: iter([(keys, rows)])))


def test_a_delta_is_exported_with_its_base(tmp_path):
    keys, rows = random_rows(3000, 4)
    table = el.Embedding(4, name="item")
    table.assign(keys[:2000], -rows[:2000])
    el.save(tmp_path / "base", table)
    table.assign(keys[1000:], rows[1000:])
    table.remove(keys[:500])
    el.save(tmp_path / "delta", table, since=tmp_path / "base")
    write_export(tmp_path / "e", Checkpoint(tmp_path / "delta"), kind="t", dtype="fp32", texts={})
    expected = torch.cat([torch.zeros(500, 4), -rows[500:1000], rows[1000:]])
    assert torch.equal(Export(tmp_path / "e").tables.lookup("item", keys), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_model_reads_an_export_as_it_read_its_own_rows(tmp_path, dtype):
    def build():
        dims = {"user": 3, "item": 20, "seen": 20}
        return el.EmbeddingCollection([*dims], dims, tables={"seen": "item"}, padding_idx=4)

    live, served = build(), build().eval()
    live({"user": torch.arange(50), "item": torch.arange(90)})
    el.save(tmp_path / "checkpoint", live)
    write_export(
        tmp_path / "e", Checkpoint(tmp_path / "checkpoint"), kind="test", dtype=dtype, texts={}
    )
    export = Export(tmp_path / "e")
    export.load_into(served)
    for name, table in live.tables.items():
        table.assign(table.keys(), export.tables.lookup(name, table.keys()))

    ids = torch.arange(120) % 100
    features = {"user": ids, "item": ids, "seen": (ids, torch.tensor([0, 0, 9, 95]), ids / 7)}
    torch.testing.assert_close(served(features), live.eval()(features), rtol=0, atol=0)
    with pytest.raises(el.InputError, match="inference only"):
        served.train()(features)
    with pytest.raises(el.InputError, match="'user' is of dim 4 in the model, but of dim 3"):
        export.load_into(el.Embedding(4, name="user"))
