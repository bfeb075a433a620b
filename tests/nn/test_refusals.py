import subprocess
import sys

import pytest
import torch

import embedloom as el

IDS = torch.tensor([1, 2, 3])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((IDS.float(), torch.tensor([0])), "must be integers"),
        (([1, 2], torch.tensor([0])), "must be a tensor"),
        ((IDS, torch.tensor([0.0])), "offsets must be integers"),
        ((IDS, torch.tensor([0, 2, 1])), "out of order"),
        ((IDS, torch.tensor([1])), "start at 0"),
        ((IDS, torch.tensor([0, 4])), "beyond the 3 ids"),
        ((IDS, torch.tensor([], dtype=torch.int64)), "no bag"),
        ((IDS,), "cannot be pooled"),
        ((IDS, torch.tensor([0]), torch.ones(2)), "per_sample_weights have shape"),
    ],
)
def test_a_bad_lookup_changes_nothing(arguments, cause):
    table = el.EmbeddingBag(4, name="t", mode="sum")
    with pytest.raises(el.InputError, match=cause):
        table(*arguments)
    assert table.num_keys == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dim": 0}, "dim must be"),
        ({"name": ""}, "name must be"),
        ({"dtype": torch.float64}, "rows are float32"),
        ({"max_keys": 0}, "max_keys must be"),
        ({"when_full": "fifo"}, "when_full must be"),
        ({"ttl_steps": 1, "ttl_seconds": 1}, "one clock"),
        ({"memory_budget": 100}, "together"),
        ({"padding_idx": 2**63}, "not an int64"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(el.InputError, match=cause):
        el.Embedding(**{"dim": 4, "name": "t", **options})


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: el.Embedding(1000, 64), r"write el.Embedding\(dim=64, name='item'\)"),
        (
            lambda: el.EmbeddingBag(num_embeddings=9, embedding_dim=4),
            r"el.convert\(nn.EmbeddingBag",
        ),
        (lambda: el.Embedding(4, name="t", sparse=True), "'sparse'.*leave it out"),
        (lambda: el.EmbeddingCollection(["a"], 4, max_key=5), "'max_key': it takes .*max_keys"),
        (lambda: el.optim.Adam(el.Embedding(4, name="t"), weight_decay=0.1), "el.optim.AdamW"),
        (lambda: el.optim.SGD(el.Embedding(4, name="t"), 0.1, 0.9), r"el.optim.SGD\(model, lr="),
    ],
)
def test_torchs_arguments_are_told_what_to_write(call, advice):
    with pytest.raises(TypeError, match=advice):
        call()


def test_a_table_that_was_not_converted_has_no_weight():
    table = el.Embedding(4, name="t")
    with pytest.raises(AttributeError, match=r"module\(keys\), which keeps the gradient"):
        _ = table.weight
    with pytest.raises(el.InputError, match="assign"):
        table.weight = torch.nn.Parameter(torch.ones(3, 4))


def test_a_collection_names_what_is_wrong():
    tables = el.EmbeddingCollection(["a", "b"], 4)
    with pytest.raises(el.InputError, match=r"\[batch, 2\]"):
        tables(IDS[None])
    with pytest.raises(el.InputError, match="feature 'c'"):
        tables({"c": IDS})
    with pytest.raises(el.InputError, match="feature 'b': ids must be integers"):
        tables({"a": IDS, "b": IDS.float()})
    assert tables.num_keys == 0


def test_mistakes_with_optimizers_speak_up():
    with pytest.raises(el.InputError, match="no table"):
        el.optim.SGD(torch.nn.Linear(1, 1))
    with pytest.raises(el.InputError, match="two tables are named 't'"):
        el.optim.SGD(torch.nn.Sequential(el.Embedding(1, name="t"), el.Embedding(1, name="t")))
    table = el.Embedding(4, name="t")
    with pytest.warns(UserWarning, match="no optimizer updates it"):
        table(IDS).sum().backward()
    with pytest.warns(UserWarning, match="no gradient for any table"):
        el.optim.SGD(el.Embedding(4, name="u")).step()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_that_is_not_there():
    table = el.Embedding(4, name="t")
    rows = table(IDS)
    for ask in (
        table.cuda,
        lambda: torch.nn.Sequential(table).to("cuda"),
        lambda: el.Embedding(4, name="u", device="cuda:0"),
    ):
        with pytest.raises(el.InputError, match=r"cannot use cuda.*(no NVIDIA GPU|without CUDA)"):
            ask()
    with pytest.raises(el.InputError, match="not on 'meta'"):
        torch.nn.Sequential(table).to("meta")
    assert torch.equal(table(IDS), rows)


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None  # so that importing it fails
import torch, embedloom as el

table = el.Embedding(4, name="t")
table(torch.tensor([1])).sum().backward()
el.optim.SGD(table, lr=1.0).step()
table.cuda()
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_machine_without_a_gpu_needs_no_triton():
    ended = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], capture_output=True, text=True)
    assert "InputError: cannot use cuda" in ended.stderr.splitlines()[-1]


@pytest.mark.parametrize("offsets", [[], [0, 2], [0, 4, 3], [1, 3]])
def test_offsets_that_should_include_the_last(offsets):
    table = el.EmbeddingBag(4, name="t", include_last_offset=True)
    with pytest.raises(el.InputError, match="offsets"):
        table(IDS, torch.tensor(offsets, dtype=torch.int64))
    assert table(IDS, torch.tensor([0, 3, 3])).shape == (2, 4)
