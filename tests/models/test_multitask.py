"""The models for several labels, held against their papers' formulas."""

import dataclasses

import pytest
import torch

from embedloom import optim
from embedloom.data import Batch, Column, Label, Schema
from embedloom.errors import InputError
from embedloom.models.heads import priors
from embedloom.models.histories import attended_input
from embedloom.models.multitask import EntireSpace
from tests.models.test_models import model_of, schema_of

LABELS = {
    "spend": Label(kind="tweedie", mean=4.0, implies="buy"),
    "buy": Label(mean=0.05, implies="click", position=1),
    "click": Label(mean=0.25, position=2),
}
COLUMNS = [Column(name=name, kind="label", label=label) for name, label in LABELS.items()]
SCHEMA = Schema(columns=(*COLUMNS, Column(name="item", kind="id"), Column(name="x", kind="number")))
BATCH = Batch(torch.randn(5, 1), torch.arange(5)[:, None])


def mix(gate, x, experts):
    shares = (x @ gate.logits[0].weight.T).softmax(1)
    return sum(share[:, None] * expert for share, expert in zip(shares.T, experts, strict=True))


def test_mmoe_follows_the_papers_formula():
    model = model_of(SCHEMA, "model.name=mmoe")
    x = model.features.flat(BATCH)
    experts = [expert(x) for expert in model.mixture.experts]
    pairs = zip(model.towers, model.mixture.gates, strict=True)
    expected = [tower(mix(gate, x, experts)) for tower, gate in pairs]
    torch.testing.assert_close(model(BATCH), torch.stack(expected, 1))


def test_ple_follows_the_papers_formula():
    model = model_of(SCHEMA, "model.name=ple", "model.own_experts=2")
    (first, second), x = model.levels, model.features.flat(BATCH)
    *own, shared = ([expert(x) for expert in group] for group in first.experts)
    common = mix(first.gates[3], x, own[0] + own[1] + own[2] + shared)
    for k, found in enumerate(model(BATCH).T):
        hidden = mix(first.gates[k], x, own[k] + shared)
        experts = [e(hidden) for e in second.experts[k]] + [e(common) for e in second.experts[3]]
        torch.testing.assert_close(found, model.towers[k](mix(second.gates[k], hidden, experts)))


def test_entire_space_multiplies_along_a_chain():
    layer, start = EntireSpace(COLUMNS), priors(COLUMNS)
    torch.testing.assert_close(layer(start[None]), start[None])
    changes = torch.cat([torch.randn(20, 3), torch.tensor([[0.0, 90, -90], [0, -90, 90]])])
    spend, buy, click = layer(start + changes).T
    given_click = (torch.tensor(0.05 / 0.25).logit() + changes[:, 1]).sigmoid()
    torch.testing.assert_close(buy.sigmoid(), click.sigmoid() * given_click)
    torch.testing.assert_close(spend.exp(), buy.sigmoid() / 0.05 * changes[:, 0].exp())
    assert buy.isfinite().all()


@pytest.mark.parametrize("name", ["shared_bottom", "mmoe", "ple", "esmm"])
@pytest.mark.parametrize("rows", [0, 5])
def test_every_weight_gets_a_gradient_as_ddp_needs(name, rows):
    model = model_of(SCHEMA, f"model.name={name}")
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(BATCH[:rows])
    assert (outputs.shape, outputs.dtype) == ((rows, 3), torch.float32)
    optimizer = optim.SGD(model)
    outputs.sum().backward()
    optimizer.step()
    assert all(weight.grad is not None for weight in model.parameters() if weight.numel())


@pytest.mark.parametrize("settings", [["shared_bottom"], ["mmoe"], ["ple"], ["esmm", "tower=[]"]])
def test_one_users_features_are_multiplied_once_and_score_the_same(settings):
    seen = Column(name="seen", kind="list", table="item", candidate="item")
    schema = Schema(columns=(*SCHEMA.columns, Column(name="a_user", kind="id"), seen))
    keys = ["tables.dim=64", f"model.name={settings[0]}", *(f"model.{k}" for k in settings[1:])]
    model, items = model_of(schema, *keys), torch.arange(300)
    for table in "a_user", "item":
        model.features.tables[table].assign(items, torch.randn(300, 64))
    ids, lists = torch.stack([items * 0, items], 1), {"seen": (items.repeat(2) % 2, items * 2)}
    batch = Batch(torch.randn(300, 1), ids, lists, names=schema.batch_names)
    shared = dataclasses.replace(batch, shared=frozenset({"a_user", "seen"}))
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(shared), model(batch))
        assert attended_input(model.features, shared, 0).own.shape == (300, 1 + 2 * 64 + 7)


def test_esmm_needs_a_label_that_implies_another():
    with pytest.raises(InputError, match=r"\.implies="):
        model_of(schema_of(a="label", b="label", item="id"), "model.name=esmm")
