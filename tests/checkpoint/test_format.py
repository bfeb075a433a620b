"""The stored form is what docs/reference/formats.md says, and what was once stored still opens."""

import re
from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file

import embedloom as el
from tests.checkpoint.support import LIMITED, Job, manifest_of, plain, stored_rows

STORED = Path(__file__).parents[1] / "release/formats/checkpoint-2"


def documented(name):
    page = (Path(__file__).parents[2] / "docs/reference/formats.md").read_text()
    (code,) = (c for c in re.findall(r"```python\n(.*?)```", page, re.S) if f"def {name}(" in c)
    scope = {}
    exec(code, scope)
    return scope[name]


def test_another_program_can_read_it(tmp_path, small_pieces):
    job = Job().train(3).save(tmp_path)
    for name in "item", "user/id", "unused":
        assert stored_rows(tmp_path, name) == job.snapshot()["stores"][name]

    manifest, bucket = manifest_of(tmp_path), documented("bucket")
    body = (tmp_path / "manifest.json").read_bytes().split(b"\n", 1)[1]
    assert manifest["xxh3"] == xxhash.xxh3_64_hexdigest(body)
    dense = load_file(tmp_path / manifest["dense"]["file"]["path"])
    assert plain(dense) == job.snapshot()["rest"]["dense"]
    parts = manifest["tables"]["item"]["parts"]
    assert len(parts) > 5
    for part in parts:
        path = tmp_path / part["rows"]["path"]
        assert part["rows"]["xxh3"] == xxhash.xxh3_64_hexdigest(path.read_bytes())
        tensors = load_file(path)
        sizes = tensors["bucket_offsets"].diff()
        expected = torch.arange(*part["buckets"]).repeat_interleave(sizes)
        assert [bucket(key) for key in tensors["key"].tolist()] == expected.tolist()


def test_the_documented_reader_follows_deltas(tmp_path):
    job = Job(**LIMITED)
    for step in range(3):
        job.train(1).save(tmp_path / str(step), since=tmp_path / str(step - 1) if step else None)
        rows = documented("rows_of")(tmp_path / str(step), "item")
        assert sorted(rows) == sorted(job.model.item.keys().tolist())
        found = job.model.item(torch.tensor(list(rows)), read_only=True)
        assert torch.equal(found.float(), torch.stack(list(rows.values())).float())
    job.train(1).save(tmp_path / "0")
    assert plain(documented("rows_of")(tmp_path / "2", "item")) == plain(rows)


def fixture_model():
    model = torch.nn.Sequential(
        el.Embedding(dim=2, name="item", admit_after=2), torch.nn.Linear(2, 1)
    )
    return model, torch.optim.Adam(model.parameters()), el.optim.Adagrad(model, lr=1.0)


def test_version_2_opens():
    """Written once, after one step on the keys below, and never to be written again."""
    model, dense, sparse = fixture_model()
    assert el.load(STORED / "base", model, [dense, sparse]) == {"step": 1}
    keys = torch.tensor([0, -1, 2**63 - 1, -(2**63)])
    assert model[0].eval()(keys).tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert sparse.slots["item"]["sum"].read(0, 4).tolist() == [[1, 4]] * 4
    assert sparse.param_groups[0]["lr"] == 0.5
    assert model[1].weight.tolist() == [[1, 2]]
    assert dense.state[model[1].weight]["step"] == 1
    model[0].train()(torch.tensor([7, 8]))  # 7 had been seen once.
    assert model[0].contains(torch.tensor([7, 8])).tolist() == [True, False]


def test_a_delta_of_version_2_opens():
    """A delta on the other: -1 left, 0 changed, 7 was admitted and 8 began to wait."""
    model, dense, sparse = fixture_model()
    assert el.load(STORED / "delta", model, [dense, sparse]) == {"step": 2}
    keys = torch.tensor([0, 7, 2**63 - 1, -(2**63)])
    assert model[0].num_keys == 4
    assert model[0].eval()(keys).tolist() == [[8, 9], [10, 11], [4, 5], [6, 7]]
    table = model[0].tables["item"]
    slots = sparse.slots["item"]["sum"].gather(table.store.find(keys))
    assert slots.tolist() == [[1, 4], [0, 0], [1, 4], [1, 4]]
    assert table.waiting.read()["key"].tolist() == [8]
    assert (table.stats.train_ids, table.stats.admitted) == (2, 1)
