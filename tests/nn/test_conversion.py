import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embedloom as el


def test_it_keeps_rows_and_settings_and_reports(caplog):
    plain = nn.ModuleDict(
        {
            "word": nn.Embedding(9, 4, padding_idx=-1),
            "deep": nn.Sequential(nn.EmbeddingBag(9, 4, mode="sum", include_last_offset=True)),
            "fixed": nn.Embedding.from_pretrained(torch.randn(9, 2).bfloat16()),
        }
    )
    plain.word.weight.data[8] = 3
    ours, ids = el.convert(copy.deepcopy(plain)), torch.arange(9)
    assert "word (9 x 4), deep.0 (9 x 4), fixed (9 x 2)" in caplog.text
    assert "lazy" in caplog.text

    for model, optimizer in (
        (plain, torch.optim.SGD(plain.parameters(), 1)),
        (ours, el.optim.SGD(ours, 1)),
    ):
        bags = model.deep[0](ids, torch.tensor([0, 2, 9]))
        (model.word(ids).sum() + bags.square().sum() + model.fixed(ids).sum()).backward()
        optimizer.step()
    for name in "word", "fixed":
        assert_close(ours[name](ids), plain[name](ids))
    assert_close(ours.deep[0](ids[:, None]), plain.deep[0].weight)
    assert ours.word(torch.tensor(-(2**60))).any()
    assert [name for name, _ in ours.named_parameters()] == list(plain.state_dict())


def test_it_keeps_sharing():
    one, bag = nn.Embedding(5, 2), nn.EmbeddingBag(5, 2)
    bag.weight = one.weight
    before = one.weight[3].detach().clone()
    model = el.convert(nn.ModuleDict({"a": one, "b": one, "c": bag}))
    assert model.a is model.b
    optimizer, ids = el.optim.SGD(model, 1), torch.tensor([[3]])
    (model.a(ids).sum() + model.c(ids).sum()).backward()
    optimizer.step()
    assert_close(model.c(ids)[0], before - 2)


def test_only_those_named():
    model = el.convert(nn.Sequential(nn.Embedding(2, 2), nn.Embedding(2, 2)), ["1"])
    assert [isinstance(module, el.Embedding) for module in model] == [False, True]
    with pytest.raises(el.InputError, match="'2' is no embedding"):
        el.convert(model, ["2"])


def test_a_lone_module():
    assert el.convert(nn.Embedding(3, 2).eval()).training is False


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def aliased():
    both = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    both[1].weight = nn.Parameter(both[0].weight.data)
    return both


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (nn.Embedding(4, 2, max_norm=1), "'1': max_norm"),
        (nn.Embedding(4, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (nn.EmbeddingBag(4, 2, mode="max"), "mode='max'"),
        (nn.Embedding(4, 2).double(), "float64"),
        (nn.utils.parametrizations.weight_norm(nn.Embedding(4, 2)), "computed"),
        (Scaled(4, 2), "forward of its own"),
        (aliased(), r"'1\.0': '1\.1\.weight' shares its memory"),
    ],
)
def test_what_cannot_be_kept_is_refused_before_any_swap(module, cause):
    model = nn.Sequential(nn.Embedding(4, 2), module)
    with pytest.raises(el.InputError, match=cause):
        el.convert(model)
    assert type(model[0]) is nn.Embedding
