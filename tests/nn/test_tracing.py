"""`torch.compile`, tracers, and `revert` for those that leave the process."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import embedloom as el
from tests.nn.twins import (
    NEW_KEY,
    NextItem,
    adagrad,
    assert_alike,
    assert_same_outcome,
    batches,
    train,
    twins,
)
from tests.oracle import EXTREME_KEYS, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


def compiled(model, **options):
    torch.compiler.reset()
    return torch.compile(model, **{"backend": "aot_eager", "fullgraph": True} | options)


@pytest.mark.parametrize("tie", [None, "weight"])
def test_one_graph_trains_as_torch_does(tie):
    def use(model):
        optimizer, graph = adagrad(model), compiled(model)
        train(model, optimizer, graph)
        loss = graph(batches()[0])
        torch.autograd.grad(loss, model.top.weight)
        optimizer.zero_grad()
        graph(batches()[0]).backward(inputs=list(model.parameters()))
        optimizer.step()
        with torch.no_grad():
            return graph(batches()[1])

    assert_same_outcome(use, tie)


def test_a_shared_parameter_trains_with_a_graph_break():
    assert_same_outcome(lambda m: train(m, adagrad(m), compiled(m, fullgraph=False)), "shared")


def test_compiled_code_cannot_change_the_weight_unnoticed():
    model = twins()[1]

    def clear(ids):
        model.item.weight.data[1] = 0
        return model(ids)

    with pytest.raises(RuntimeError, match="outside of the compiled code"):
        compiled(clear, fullgraph=False)(batches()[0])


class EveryKind(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.one = el.Embedding(3, name="one", padding_idx=-1, **options)
        self.bag = el.EmbeddingBag(
            3, name="bag", include_last_offset=True, padding_idx=0, **options
        )
        self.many = el.EmbeddingCollection(["a", "b", "c"], 3, tables={"c": "a"}, **options)
        self.scale = nn.Parameter(torch.rand(2))

    def forward(self, ids, offsets):
        flat, starts = ids.flatten(), offsets[:-1]
        weights = (flat % 5 + 1)[:, None] * self.scale
        named = self.many({"c": (flat, starts, weights[:, 0]), "b": (flat, starts, weights[:, 1])})
        rows = self.one(ids) * self.many(ids) + self.bag(ids)[:, None]
        bags = named["b"] + 2 * named["c"] + self.bag(flat, offsets)
        return rows.sum((1, 2)) + bags.square().sum()


def inputs(rows, seed):
    pool = torch.tensor([*EXTREME_KEYS, *range(2**60, 2**60 + 20)])
    ids = pool[torch.randint(len(pool), (rows, 3), generator=torch.Generator().manual_seed(seed))]
    return ids, torch.tensor([0, 0, *range(2, rows), 3 * rows, 3 * rows])


def trained(model, call=None):
    optimizer = el.optim.combine(
        torch.optim.SGD(model.parameters(), 0.1), el.optim.Adam(model, 0.1)
    )
    for rows in 4, 5, 6:
        optimizer.zero_grad()
        (model if call is None else call)(*inputs(rows, rows)).sum().backward()
        optimizer.step()
    return model


def test_every_kind_of_lookup_compiles_for_any_batch_size():
    eager = EveryKind(admit_after=2, fallback=True, max_keys=9)
    ours = copy.deepcopy(eager)
    trained(eager), trained(ours, compiled(ours, dynamic=True))
    assert_close(ours.state_dict(), eager.state_dict())


def test_a_compiled_lookup_without_a_backward_pass_holds_no_keys():
    table = el.Embedding(2, name="t", max_keys=1)
    optimizer, graph = el.optim.SGD(table), compiled(table)
    graph(torch.tensor([1]))
    gc.collect()
    graph(torch.tensor([2])).sum().backward()
    assert not table.table.readers
    optimizer.step()
    assert table.num_keys == 1


def test_make_fx_sees_the_lookup():
    table = el.Embedding(2, name="t")
    with torch.no_grad():
        graph = make_fx(lambda ids: table(ids))(NEW_KEY)
    assert torch.equal(graph(NEW_KEY + 1), table(NEW_KEY + 1))


@pytest.mark.parametrize("make", [lambda: twins()[1].item, lambda: el.Embedding(2, name="t")])
@pytest.mark.parametrize("tracer", [torch.jit.trace, torch.export.export])
def test_a_tracer_that_leaves_the_process_is_told_to_revert(make, tracer):
    with pytest.raises(el.InputError, match=r"el\.revert"):
        tracer(nn.Sequential(make()).eval(), (NEW_KEY,))


@pytest.mark.parametrize("options", [{}, {"admit_after": 2, "fallback": True}], ids=str)
def test_a_reverted_model_gives_the_same_scores(options):
    model = trained(EveryKind(**options)).eval()
    plain, unseen = el.revert(model), inputs(9, seed=0)
    assert not el.nn.tables_of(plain)
    assert not plain.training
    assert not model.one.contains(unseen[0]).all()
    assert_close(plain(*unseen), model(*unseen))
    if not options:
        return  # Exporting is slow, and the other case has every operator.
    auto = torch.export.Dim.DYNAMIC
    program = torch.export.export(plain, inputs(4, 1), dynamic_shapes=({0: auto}, {0: auto}))
    assert "embedloom" not in program.graph_module.code
    assert_close(program.module()(*unseen), model(*unseen))


@pytest.mark.parametrize("tie", [None, "weight", "shared"])
def test_revert_undoes_convert(tie):
    plain, ours = twins(tie)
    for model in plain, ours:
        train(model, adagrad(model))
    before, back, fresh = copy.deepcopy(ours), el.revert(ours), NextItem(tie)
    fresh.load_state_dict(back.state_dict())
    assert_alike(fresh, plain)
    for model in plain, back:
        train(model, adagrad(model))
    assert_alike(back, plain)
    assert isinstance(back.item, nn.Embedding)
    assert_same_bits(ours.item, before.item)

    train(ours, adagrad(ours), data=[NEW_KEY])
    ids = torch.cat([NEW_KEY, NEW_KEY + 1, -NEW_KEY])
    assert_close(torch.jit.trace(el.revert(ours), ids * 0)(ids), ours.eval()(ids))
