"""What is damaged or does not fit is refused by name, and changes nothing."""

import os
import re

import pytest
import torch
import xxhash
from safetensors.torch import load_file
from torch import nn

import embedloom as el
from embedloom.checkpoint import verify
from embedloom.errors import InputError
from tests.checkpoint.support import Job, assert_refused, contents


@pytest.fixture
def saved(tmp_path):
    Job().train(3).save(tmp_path / "saved", state={"seen": torch.ones(2)})
    return tmp_path / "saved"


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


DAMAGE = {
    "missing": lambda path, data: path.unlink(),
    "cut off": lambda path, data: path.write_bytes(data[:-5]),
    "longer": lambda path, data: path.write_bytes(data + b" "),
    "header": lambda path, data: path.write_bytes(flip(data, 12)),
    "data": lambda path, data: path.write_bytes(flip(data, len(data) - 4)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file(saved, damage):
    job = Job(seed=1).train(1)
    files = {path: data for path, data in contents(saved).items() if data}
    assert len(files) >= 10
    for path, data in files.items():
        DAMAGE[damage](path, data)
        assert_refused(job, saved, re.escape(path.name))
        if (saved / "manifest.json").exists():
            (problem,) = verify(saved)
            assert str(path) in problem
        path.write_bytes(data)
    assert verify(saved) == []


def test_read_table_verifies(saved):
    with pytest.raises(InputError, match=r"no table 'items'.*'item', 'user/id'"):
        el.read_table(saved, "items")
    (path,) = saved.rglob("table0-*-rows.*")
    DAMAGE["data"](path, path.read_bytes())
    with pytest.raises(InputError, match=f"{path.name} was altered"):
        el.read_table(saved, "item")


def test_a_newer_version_is_neither_loaded_nor_overwritten(saved):
    manifest = saved / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))
    before = contents(saved)
    assert_refused(Job().train(1), saved, "format version 3")
    with pytest.raises(InputError, match="format version 3"):
        Job().save(saved)
    assert contents(saved) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 6}, "table 'item' has dim 6 in the model, but dim 5"),
        ({"hidden": 4}, r"top.0.weight has shape \[3, 7\].*\[4, 7\] in the model"),
        ({"sparse": el.optim.Adagrad}, "slot.sum of table 'item' is absent"),
        ({"sparse": el.optim.AdamW}, "sparse optimizers in .* are 'Adam', not 'AdamW'"),
    ],
)
def test_another_model_or_optimizer(saved, options, message):
    assert_refused(Job(**options).train(1), saved, message)


def test_other_tables_and_weights(saved):
    job = Job().train(1)
    job.model.more = nn.Linear(1, 1)
    assert_refused(job, saved, "it lacks 'more.bias', 'more.weight'")
    with pytest.raises(InputError, match="the model lacks 'unused', 'user/id'"):
        el.load(saved, job.model.item)


def test_optimizers_that_were_loaded_are_put_back_when_a_later_one_does_not_fit(tmp_path):
    def two_optimizers(job, last):
        job.optimizers.append(torch.optim.Adam(last))
        return job

    source, job = Job(), Job(seed=1)
    two_optimizers(source, [source.model.top[0].weight]).train(2).save(tmp_path)
    two_optimizers(job, [job.model.top[2].weight]).train(1)
    assert_refused(job, tmp_path, r"exp_avg has shape \[3, 7\] for a parameter of shape \[1, 3\]")


def test_a_checkpoint_that_is_removed_during_the_load(saved):
    def prune(optimizer):
        for path in saved.rglob("table1-*"):
            path.unlink()

    job = Job(seed=1).train(1)
    job.dense.register_load_state_dict_post_hook(prune)
    assert_refused(job, saved, r"table1.* is missing")


def test_a_module_that_refuses_its_state_after_others_took_theirs(tmp_path):
    class Versioned(nn.Module):
        def __init__(self, version):
            super().__init__()
            self.version = version

        def get_extra_state(self):
            return self.version

        def set_extra_state(self, version):
            if version != self.version:
                raise InputError("another version")

    source, job = Job().train(2), Job(seed=1).train(1)
    source.model.last, job.model.last = Versioned(1), Versioned(2)
    source.save(tmp_path)
    assert_refused(job, tmp_path, "another version")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"clock": 3', '"clock": "3"', r"Expected `int`, got `str`.*clock"),
        ('"F32"', '"F33"', "unknown dtype 'F33'"),
        ('"path": "', '"path": "../', "lies outside the checkpoint"),
        ('"version": 2', '"version": 1', "version"),
    ],
)
def test_a_sealed_manifest_that_breaks_the_format(saved, old, new, message):
    manifest = saved / "manifest.json"
    body = manifest.read_text().partition("\n")[2].replace(old, new)
    manifest.write_text(f'{{"xxh3": "{xxhash.xxh3_64_hexdigest(body.encode())}",\n{body}')
    assert_refused(Job(), saved, f"manifest.json does not follow the format.*{message}")


def test_paths_that_are_no_checkpoint(tmp_path):
    job = Job()
    assert_refused(job, tmp_path / "absent", "absent does not exist")
    assert_refused(job, tmp_path, "holds no checkpoint")
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    (tmp_path / "model.pt").write_text("mine")
    before = contents(tmp_path)
    assert_refused(job, tmp_path / "model.pt", "is a file")
    for path, message in [
        (tmp_path, "not the manifest of an Embedloom checkpoint"),
        (tmp_path / "model.pt", "is a file"),
        (tmp_path / "model.pt" / "below", "Not a directory"),
    ]:
        with pytest.raises(InputError, match=message):
            job.save(path)
    assert contents(tmp_path) == before


def test_a_large_file_that_is_not_in_the_page_cache_is_read_and_verified(tmp_path):
    def evicted():
        with path.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return tmp_path

    keys, rows = torch.arange(20_001), torch.randn(20_001, 255)
    table, loaded = (el.Embedding(255, name="item") for _ in range(2))
    table.assign(keys, rows)
    el.save(tmp_path, table)
    (path,) = tmp_path.rglob("table0-*")
    stored = load_file(path)
    assert torch.equal(stored["weight"], rows[stored["key"]])
    el.load(evicted(), loaded)
    assert torch.equal(loaded(keys), rows)
    del stored
    path.write_bytes(flip(path.read_bytes(), 9_000_000))
    with pytest.raises(InputError, match=f"{path.name} was altered"):
        el.load(evicted(), loaded)
    assert torch.equal(loaded(keys), rows)


def test_damage_to_any_byte_of_a_header(tmp_path):
    table = el.Embedding(2, name="item")
    table.assign(torch.arange(8), torch.ones(8, 2))
    el.save(tmp_path, table)
    (path,) = tmp_path.rglob("table0-*")
    data = path.read_bytes()
    for position in range(8 + int.from_bytes(data[:8], "little")):
        path.write_bytes(flip(data, position))
        with pytest.raises(InputError, match=f"{path.name} was altered"):
            el.load(tmp_path, table)
    assert table.num_keys == 8


def test_a_zeroed_shard_is_refused_before_its_keys_are_indexed(tmp_path):
    """Equal keys all go on one probe chain, which takes quadratic time."""
    table = el.Embedding(2, name="item")
    table.assign(torch.arange(1000), torch.ones(1000, 2))
    el.save(tmp_path, table)
    (path,) = tmp_path.rglob("table0-*")
    data = path.read_bytes()
    path.write_bytes(data[: 8 + int.from_bytes(data[:8], "little")].ljust(len(data), b"\0"))
    with pytest.raises(InputError, match=f"{path.name} was altered") as refusal:
        el.load(tmp_path, table)
    assert "repeats a key" in str(refusal.value.__context__)
