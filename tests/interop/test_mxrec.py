"""Files are built and read here straight from mxRec's layout."""

import json
import shutil

import numpy as np
import pytest

import embedloom as el
from tests.checkpoint.support import Job, manifest_of, stored_rows
from tests.interop.rows import expected, only, some_keys, some_rows

SLOTS = [
    {},
    {"exp_avg": "LazyAdam_momentum", "exp_avg_sq": "LazyAdam_velocity"},
    {"sum": "Adagrad_accumulator"},
    {"accumulator": "ftrl_accum", "linear": "ftrl_linear"},
]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved-model"


@pytest.fixture
def run_import(command, folder, out):
    return lambda *args, path=folder, status=0: " ".join(
        command("import", "--from", "mxrec", path, "--out", out, *args, status=status).err.split()
    )


def write(table, size_first=False, **parts):
    for name, values in parts.items():
        (table / name).mkdir(parents=True, exist_ok=True)
        values.tofile(table / name / "slice.data")
        shape = [values.itemsize, *values.shape] if size_first else [*values.shape, values.itemsize]
        np.array(shape, "<i8").tofile(table / name / "slice.attribute")


@pytest.mark.parametrize("slots", SLOTS)
def test_import_tensorflow_side(folder, out, run_import, slots):
    keys, save = some_keys(200), folder / "sparse-model-7"
    columns = {name: some_rows(200, 4) for name in ("weight", *slots)}
    parts = {slots.get(name, "embedding"): rows for name, rows in columns.items()}
    write(save / "item", key=keys, history_record=np.arange(5), **parts)
    (save / "item" / "key-emb.npy").write_bytes(b"a pickle")
    write(save / "item_cate", key=keys[:0], embedding=some_rows(0, 9))
    assert "left out 'history_record', 'key-emb.npy'" in run_import(path=save)
    assert stored_rows(out, "item") == expected(keys, **columns)
    assert el.read_table(out, "item_cate")[1].shape == (0, 9)


@pytest.mark.parametrize(
    ("slots", "width"), [(["exp_avg", "exp_avg_sq"], 4), (["sum"], 4), (["sum"], 1)]
)
def test_import_pytorch_side(folder, out, run_import, slots, width):
    keys, weight = some_keys(200), some_rows(200, 4)
    columns = {slot: some_rows(200, width) for slot in slots}
    write(folder / "20250101000000/item/rank0", True, key=keys[:1], embedding=weight[:1])
    for rank in range(11):
        own = np.arange(200) % 10 + 1 == rank
        moments = {f"momentum{n}": rows[own] for n, rows in enumerate(columns.values(), 1)}
        table = folder / "20250102000000" / "item" / f"rank{rank}"
        write(table, True, key=keys[own], embedding=weight[own], **moments)
    run_import()
    assert stored_rows(out, "item") == expected(keys, weight=weight, **columns)
    shape = manifest_of(out)["tables"]["item"]["columns"][f"slot.{slots[0]}"]["shape"]
    assert shape == ([] if width == 1 else [4])


@pytest.fixture
def states(folder):
    """Bases and deltas, whose steps sort otherwise as text, and the table after each."""
    keys, states, index, rows = some_keys(300), {}, [], {}
    for step, kind, own in [
        (2, "base", keys[:50]),
        (5, "delta", keys[40:60]),
        (8, "base", keys[100:200]),
        (9, "delta", keys[150:250]),
        (10, "delta", keys[180:300]),
        (11, "delta", keys[:0]),
    ]:
        weight, total = some_rows(len(own), 3), some_rows(len(own), 3)
        save = folder / f"{'delta-' * (kind == 'delta')}sparse-my-model-{step}"
        write(save / "item", key=own, embedding=weight, Adagrad_accumulator=total)
        rows = (rows if kind == "delta" else {}) | expected(own, weight=weight, sum=total)
        states[step] = rows
        index.append({"global_step": step, "type": kind, "cost_ms": 1})
    (folder / "model_index.json").write_text(json.dumps(index))
    return states


@pytest.mark.parametrize(
    ("path", "args", "step"),
    [
        ("", [], 11),
        ("", ["--step", 5], 5),
        ("delta-sparse-my-model-9", [], 9),
        ("sparse-my-model-8", [], 8),
    ],
)
def test_import_deltas(folder, out, run_import, states, path, args, step):
    notes = run_import(*args, path=folder / path)
    assert stored_rows(out, "item") == states[step]
    assert manifest_of(out)["imported_from"] == {"system": "mxrec", "step": step}
    assert ("deltas were not applied" in notes) == (step == 8)


def test_deltas_without_an_index(folder, out, run_import, states):
    (folder / "model_index.json").unlink()
    assert "no model_index.json" in run_import()
    assert stored_rows(out, "item") == states[11]


@pytest.mark.parametrize(
    ("path", "data", "message"),
    [
        ("delta-sparse-my-model-9", None, "lists a delta of step 9, which is missing"),
        ("sparse-my-model-8", None, "lists a base of step 8, which is missing"),
        ("delta-sparse-my-model-9/item/Adagrad_accumulator", None, "has columns"),
        ("delta-sparse-my-model-9/item/key", None, "key/slice.attribute is missing"),
        ("sparse-my-model-8/item/embedding/slice.data", b"1234", "slice.data has 4 bytes"),
        ("sparse-my-model-8/item/embedding/slice.attribute", b"", "not 3 int64s"),
        ("sparse-my-model-8/item/key/slice.attribute", np.int64([200, 4]), "elements of 4 bytes"),
        ("sparse-my-model-8/item/embedding/slice.attribute", np.int64([50, 6, 4]), "50 rows for"),
        ("sparse-my-model-8/item/key/slice.data", np.zeros(100, "<i8"), "key 0 more than once"),
        ("model_index.json", b"[{", "model_index.json is not a JSON list"),
    ],
)
def test_refusals(folder, out, run_import, states, path, data, message):
    if data is None:
        shutil.rmtree(folder / path)
    else:
        (folder / path).write_bytes(bytes(data))
    assert message in run_import(status=2)
    assert not out.exists()


def test_a_missing_rank_is_refused(folder, run_import):
    for rank in 0, 2:
        write(folder / f"item/rank{rank}", True, key=np.int64([rank]), embedding=some_rows(1, 2))
    assert "rank1 is missing" in run_import(status=2)


@pytest.mark.parametrize("place", ["", "sparse-my-model-8", "delta-sparse-my-model-9/item"])
def test_rows_on_ssd_are_never_left_out_in_silence(folder, out, run_import, states, place):
    (folder / place / "ssd_sparse_model_rank_1").mkdir()
    assert "ssd_sparse_model_rank_1 holds rows" in run_import(status=2)
    assert "ssd_sparse_model_rank_1 were left out" in run_import("--without-ssd")
    assert stored_rows(out, "item") == states[11]


def test_export(tmp_path, out, command):
    optimizers = el.optim.RowWiseAdagrad, el.optim.Adam, el.optim.Adagrad, el.optim.FTRL
    for optimizer, slots in zip(optimizers, SLOTS, strict=True):
        rows = Job(optimizer).train(2).save(tmp_path / "saved").snapshot()["stores"]["item"]
        args = "--to", "mxrec", tmp_path / "saved", "--out", out, "--table", "item"
        assert ("'slot.sum'" in command("export", *args).err) == (not slots)
        parts = {"weight": "embedding"} | slots
        assert {path.name for path in out.glob("*/*")} == {"key", *parts.values()}
        assert np.fromfile(out / "item/key/slice.attribute", "<i8").tolist() == [len(rows), 8]
        columns = {}
        for name, part in parts.items():
            *shape, itemsize = np.fromfile(out / "item" / part / "slice.attribute", "<i8")
            assert itemsize == 4
            columns[name] = np.fromfile(out / "item" / part / "slice.data", "<f4").reshape(shape)
        keys = np.fromfile(out / "item/key/slice.data", "<i8")
        assert expected(keys, **columns) == only(rows, *parts)


def test_export_removes_nothing_else(tmp_path, out, command):
    Job().train(1).save(tmp_path / "saved")
    (out / "item").mkdir(parents=True)
    (out / "item" / "photo.png").touch()
    result = command("export", "--to", "mxrec", tmp_path / "saved", "--out", out, status=2)
    assert "in the way" in result.err
    assert [path.name for path in out.rglob("*")] == ["item", "photo.png"]


@pytest.mark.parametrize("count", [8, 50])  # With 8 keys, both layouts have one key attribute.
def test_import_merged_ranks(folder, out, run_import, count):
    keys, weight, m, v = some_keys(count), *(some_rows(count, 4) for _ in range(3))
    write(folder / "item", True, key=keys, embedding=weight, momentum1=m, momentum2=v)
    (folder / "meta.ini").write_text("incremental=False\n")
    run_import()
    assert stored_rows(out, "item") == expected(keys, weight=weight, exp_avg=m, exp_avg_sq=v)


@pytest.mark.parametrize(
    ("meta", "places", "message"),
    [
        ("incremental=True\n", [""], "only the rows that had changed"),
        ("incremental=True\n", ["rank0"], "only the rows that had changed"),
        ("", [""], "meta.ini is damaged"),
        (None, [""], "no meta.ini"),
        ("incremental=False\n", ["", "rank0"], "did not finish"),
    ],
)
def test_what_may_not_be_a_whole_table_is_refused(folder, out, run_import, meta, places, message):
    for place in places:
        write(folder / "item" / place, True, key=some_keys(9), embedding=some_rows(9, 2))
    if meta is not None:
        (folder / "meta.ini").write_text(meta)
    assert message in run_import(status=2)
    assert not out.exists()


def test_a_save_of_tf_rec_v2_is_named(folder, run_import):
    (folder / "0/sparse-model").mkdir(parents=True)
    assert "tf_rec_v2" in run_import(status=2)
