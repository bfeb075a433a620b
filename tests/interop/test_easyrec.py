"""Files are built and read here straight from EasyRec's layout."""

import numpy as np
import pytest
import torch

import embedloom as el
from embedloom import storage
from embedloom.checkpoint import warm_start
from tests.checkpoint.support import Job, contents, manifest_of, rows_of, stored_rows
from tests.interop.rows import expected, only, some_keys, some_rows

NAME = "input_layer__all_fea__embedding_weights"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model" / "model.ckpt-100-embedding"
    folder.mkdir(parents=True)
    return folder


@pytest.fixture
def run_import(command, folder, out):
    return lambda *args, path=folder, status=0: command(
        "import", "--from", "easyrec", path, "--out", out, *args, status=status
    )


def write_fixed(folder, name, rows, parts):
    files = np.full((parts, -(-len(rows) // parts), rows.shape[1]), 99, "<f4")
    for number, row in enumerate(rows):
        files[number % parts, number // parts] = row
    for part in range(parts):
        files[part].tofile(folder / f"embed-{name}:0-part-{part}.bin")


def write_key_value(folder, name, keys, rows, owners, parts):
    for part in range(parts):
        keys[owners == part].tofile(folder / f"embed-{name}:0-part-{part}.key")
        rows[owners == part].tofile(folder / f"embed-{name}:0-part-{part}.val")


@pytest.mark.parametrize(("length", "parts"), [(101, 1), (101, 12), (96, 4), (2, 5)])
def test_import_fixed_size(folder, out, run_import, length, parts):
    weight, m, v = (some_rows(length, 3) for _ in range(3))
    for suffix, rows in ("", weight), ("__Adam", m), ("__Adam_1", v):
        write_fixed(folder, NAME + suffix, rows, parts)
    run_import("--dim", 3, "--rows", f"{NAME}={length}")
    assert list(manifest_of(out)["tables"]) == [NAME]
    assert stored_rows(out, NAME) == expected(range(length), weight=weight, exp_avg=m, exp_avg_sq=v)


def test_padding_is_kept_and_mentioned_when_the_size_is_not_given(folder, out, run_import):
    write_fixed(folder, "a", some_rows(10, 2), 4)
    write_fixed(folder, "b", some_rows(8, 6), 4)
    assert "may be padding" in run_import("--dim", 2, "--dim", "b=6").err
    assert sorted(stored_rows(out, "a")) == list(range(12))
    assert el.read_table(out, "b")[1].shape == (8, 6)


def test_import_key_value_and_warm_start(folder, out, run_import):
    keys, weight, m, v = some_keys(300), *(some_rows(300, 4) for _ in range(3))
    write_key_value(folder, NAME, keys, weight, np.arange(300) % 5 * 2 + 1, 12)
    write_key_value(folder, "first", keys[::-1], m[::-1], keys[::-1] % 3, 3)
    v[:7] = 0
    v_keys = np.r_[keys[7:], 12345]
    write_key_value(folder, "second", v_keys, np.r_[v[7:], v[-1:]], v_keys % 2, 2)
    notes = run_import("--slot", f"first:0={NAME}:0:exp_avg", "--slot", f"second={NAME}:exp_avg_sq")
    assert "7 keys are missing" in notes.err
    assert "1 keys have no weights" in notes.err

    want = expected(keys, weight=weight, exp_avg=m, exp_avg_sq=v)
    for name, start in [
        ("item", lambda *args: warm_start(*args, tables={"item": NAME})),
        (NAME, el.load),
    ]:
        table = el.Embedding(dim=4, name=name)
        optimizer = el.optim.Adam(table, lr=0.1)
        start(out, table, [optimizer])
        loaded = rows_of(optimizer.tables[name].store, optimizer.slots[name])
        assert only(loaded, "weight", "exp_avg", "exp_avg_sq") == want


def test_a_table_without_keys(folder, out, run_import):
    write_key_value(folder, NAME, np.empty(0, "<i8"), some_rows(0, 4), np.empty(0), 2)
    assert "dim is unknown" in run_import(status=2).err
    run_import("--dim", 4)
    assert el.read_table(out, NAME)[1].shape == (0, 4)


@pytest.mark.parametrize(
    ("path", "args", "step"), [("", [], 100), ("", ["--step", 99], 99), ("model.ckpt-99", [], 99)]
)
def test_finds_the_step(folder, out, run_import, path, args, step):
    for number in 99, 100:
        save = folder.with_name(f"model.ckpt-{number}-embedding")
        save.mkdir(exist_ok=True)
        write_fixed(save, NAME, np.float32([[number]]), 1)
    run_import("--dim", 1, *args, path=folder.parent / path)
    assert el.read_table(out, NAME)[1].item() == step


def remove(pattern):
    return lambda folder: [path.unlink() for path in list(folder.glob(pattern))]


def cut(pattern, size):
    return lambda folder: [p.write_bytes(p.read_bytes()[:-size]) for p in folder.glob(pattern)]


def repeat_a_key(folder):
    np.int64([0, 4, 7]).tofile(folder / "embed-kv:0-part-1.key")


@pytest.mark.parametrize(
    ("damage", "args", "message"),
    [
        (remove("*fixed:0-part-1.bin"), [], "fixed:0: part-1.bin is missing"),
        (remove("*fixed:0-part-2.bin"), [], "a part is missing"),
        (remove("*part-2.bin"), ["--rows", 9], "the last part is missing"),
        (remove("*part-1.[kv]*"), [], "kv:0: part-1.key is missing"),
        (remove("*part-2.val"), [], "kv:0: part-2.val is missing"),
        (remove("*"), [], "holds no EasyRec files"),
        (cut("*fixed:0-part-0.bin", 8), [], "part-0.bin is cut off"),
        (cut("*part-0.key", 3), [], "part-0.key is cut off"),
        (cut("*part-0.val", 12), [], "part-0.val has 12 bytes"),
        (repeat_a_key, [], "holds key 0 more than once"),
        (None, ["--dim", "fixed=5"], "not whole rows of dim 5"),
        (None, ["--dim", "kv=3"], "not a row of dim 3"),
        (None, ["--dim", "0"], "positive number"),
        (None, ["--rows", "nope=3"], "no such table"),
        (None, ["--table", "nope"], "no table 'nope'"),
        (None, ["--slot", "kv"], "VARIABLE=TABLE:SLOT"),
        (None, ["--slot", "kv=kv:sum"], "itself a slot"),
        (None, ["--step", 5], "not the checkpoint of step 5"),
        (None, ["--without-ssd"], "does not apply"),
    ],
)
def test_refusals(folder, out, run_import, damage, args, message):
    for name in "fixed", "fixed__Adam":
        write_fixed(folder, name, some_rows(9, 2), 3)
    write_key_value(folder, "kv", np.arange(9), some_rows(9, 2), np.arange(9) % 3, 3)
    if damage:
        damage(folder)
    assert message in " ".join(run_import("--dim", 2, *args, status=2).err.split())
    assert not out.exists()


def test_import_needs_the_dim_and_a_new_folder(folder, out, run_import):
    write_fixed(folder, NAME, some_rows(4, 2), 1)
    assert "--dim" in run_import(status=2).err
    run_import("--dim", 2)
    before = contents(out)
    assert "already holds" in run_import("--dim", 1, status=2).err
    assert contents(out) == before


def test_export_key_value(tmp_path, out, command):
    stores = Job().train(2).save(tmp_path / "saved").snapshot()["stores"]
    for parts in 11, 3:
        command("export", "--to", "easyrec", tmp_path / "saved", "--out", out, "--parts", parts)
    assert len(list(out.iterdir())) == 3 * 3 * 3 * 2  # Tables, columns, parts, extensions.
    for table, variable, dim in ("item", "item", 5), ("user/id", "user__id", 2):
        for column, suffix in ("weight", ""), ("exp_avg", "__Adam"), ("exp_avg_sq", "__Adam_1"):
            found = {}
            for part in range(3):
                stem = out / f"embed-{variable}{suffix}:0-part-{part}"
                keys = np.fromfile(f"{stem}.key", "<i8").tolist()
                rows = np.fromfile(f"{stem}.val", "<f4").reshape(len(keys), dim)
                assert all(key % 3 == part for key in keys)
                found |= expected(keys, **{column: rows})
            assert found == only(stores[table], column)


def test_export_fixed_size(tmp_path, out, command):
    def export(*args, status=0):
        options = "--to", "easyrec", "--out", out, "--parts", 4, "--fixed-size"
        return command("export", tmp_path / "saved", *options, *args, status=status).err

    def rows_written():
        parts = [np.fromfile(out / f"embed-t:0-part-{r}.bin", "<f4") for r in range(4)]
        assert len({len(part) for part in parts}) == 1
        return [parts[g % 4].reshape(-1, 3)[g // 4].tolist() for g in range(len(parts[0]) // 3 * 4)]

    table, rows = (
        el.Embedding(dim=3, name="t", dtype=torch.bfloat16),
        torch.randn(301, 3).bfloat16(),
    )
    table.assign(torch.arange(301), rows)
    el.save(tmp_path / "saved", table)
    export()
    assert rows_written() == rows.tolist() + [[0, 0, 0]] * 3

    table.assign(torch.tensor([499]), torch.ones(1, 3))
    el.save(tmp_path / "saved", table)
    before = contents(out)
    assert "key 499" in export(status=2)
    assert contents(out) == before
    assert "198 rows have no key" in export("--rows", 500)
    assert rows_written() == rows.tolist() + [[0, 0, 0]] * 198 + [[1, 1, 1]]


HANDLE = "__DummyVarHandle"


def variables_in(folder):
    return {path.name.removeprefix("embed-").partition(":0")[0] for path in folder.iterdir()}


@pytest.mark.parametrize("optimizer", ["Adam", "AdamW"])
def test_key_value_slots_keep_their_names_both_ways(
    tmp_path, folder, out, run_import, command, optimizer
):
    table = NAME + HANDLE
    keys, weight, m, v = some_keys(50), *(some_rows(50, 4) for _ in range(3))
    write_key_value(folder, table, keys, weight, keys % 2, 2)
    write_key_value(folder, f"{table}__{optimizer}{HANDLE}", keys[::-1], m[::-1], keys[::-1] % 2, 2)
    write_key_value(folder, f"{table}__{optimizer}_1{HANDLE}", keys, v, keys % 2, 2)
    run_import()
    assert list(manifest_of(out)["tables"]) == [table]
    assert stored_rows(out, table) == expected(keys, weight=weight, exp_avg=m, exp_avg_sq=v)

    command("export", "--to", "easyrec", out, "--out", tmp_path / "back")
    assert variables_in(tmp_path / "back") == variables_in(folder)


def test_a_trained_table_takes_the_names_that_easyrec_looks_for(tmp_path, out, command):
    table = f"input_layer__item{HANDLE}"
    for optimizer in "Adam", "AdamW":
        Job(getattr(el.optim, optimizer)).train(1).save(tmp_path / "saved")
        options = "--to", "easyrec", tmp_path / "saved", "--out", out, "--table", "item"
        notes = command("export", *options, "--rename", "item=input_layer/item/DummyVarHandle:0")
        assert "--rename" not in notes.err
        slots = {f"{table}__{optimizer}{number}{HANDLE}" for number in ("", "_1")}
        assert variables_in(out) == {table, *slots}
    assert "--rename" in command("export", *options).err
    assert "TABLE=NAME" in command("export", *options, "--rename", "nope=x", status=2).err


def test_an_export_keeps_other_files_and_refuses_a_folder_in_use(
    tmp_path, out, command, monkeypatch
):
    Job().train(1).save(tmp_path / "saved")
    options = "export", "--to", "easyrec", tmp_path / "saved", "--out"
    command(*options, out, "--parts", 2)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    with storage.atomic_folder(out, replace=True):
        assert "another process" in command(*options, out, status=2).err
    monkeypatch.chdir(out)
    assert "working folder" in command(*options, ".", status=2).err
    assert contents(out) == before
    monkeypatch.chdir(tmp_path)
    command(*options, out, "--table", "item")
    assert (out / "notes.txt").read_text() == "mine"
    assert (out / "embed-user__id:0-part-1.key").exists()
    assert not (out / "embed-item:0-part-1.key").exists()


def test_the_keys_show_that_a_last_part_is_missing(folder, out, run_import):
    keys = some_keys(200)
    write_key_value(folder, NAME, keys, some_rows(200, 2), keys % 4, 3)
    assert "part-3 is missing" in " ".join(run_import(status=2).err.split())
    assert not out.exists()
