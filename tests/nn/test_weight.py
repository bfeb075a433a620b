"""What people do to an embedding's `weight`, `grad` and `state_dict`, against plain torch."""

import copy
import gc
import io
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import embedloom as el
from tests.nn.twins import (
    DIM,
    NEW_KEY,
    SIZE,
    NextItem,
    adagrad,
    assert_alike,
    assert_same_outcome,
    batches,
    is_converted,
    train,
    twins,
    with_native_table,
)

ROWS = torch.arange(SIZE * DIM).view(SIZE, DIM) / 50


@pytest.mark.parametrize("tie", ["weight", "shared"])
def test_a_tied_output_layer_trains_unchanged(tie):
    ours = assert_same_outcome(lambda model: train(model, adagrad(model)), tie)
    assert ours.item.weight[-1].ne(twins(tie)[0].item.weight[-1]).all()


def test_a_penalty_on_parameters_that_were_listed_before_the_conversion():
    plain = NextItem()
    ours = copy.deepcopy(plain)
    for model in plain, ours:
        listed, _old_output = (
            list(model.parameters()),
            model.item.weight[2:].T * model(batches()[0]),
        )
        if model is ours:
            el.convert(model)

        def loss(ids, model=model, listed=listed):
            return model(ids) + 0.1 * sum(p.square().sum() for p in listed)

        train(model, adagrad(model), loss)
    assert_alike(ours, plain)


def set_data(model):
    model.item.weight.data = ROWS.clone()


def set_row(model):
    model.item.weight.data[3, 1:] = 7


def set_rows(model):
    weight = model.item.weight.data
    weight[torch.tensor([5, 2])] = weight[torch.tensor([1, 7])]
    weight[torch.tensor([-1])] = 4
    weight[8] = weight[1]
    weight[4:4] = 1


def assign(model):
    old, model.item.weight = model.item.weight, (new := nn.Parameter(ROWS.clone()))
    assert model.item.weight is new
    return old.detach()


def grow(model):
    model.item.weight = nn.Parameter(torch.cat([model.item.weight, ROWS]))
    model.item.num_embeddings = 2 * SIZE


def tie_later(model):
    model.item.weight = model.out.weight


def by_type(module):
    if isinstance(module, nn.Embedding):
        module.weight.data.normal_(std=0.02)


def by_shape(model):
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.xavier_uniform_(parameter)


def freeze(model):
    model.item.weight.requires_grad = False


def mask_by_hook(model):
    model.item.weight.register_hook(lambda gradient: gradient * (torch.arange(SIZE) % 2)[:, None])


def through_state_dict(model):
    for values in model.state_dict().values():
        if values.is_floating_point():
            values.data.copy_(0.5 * values)
    with torch.inference_mode():
        for name in "item.weight", "top.weight":
            model.state_dict()[name].data[1].add_(1)
            model.state_dict()[name][2].mul_(2)


def swap_in_and_restore(model):
    """As moving averages are evaluated."""
    weight = model.item.weight
    backup, row = weight.data, weight.data[2]
    weight.data = ROWS.clone()
    other, loss = weight.data, model(batches()[0]).detach()
    row.mul_(2)
    weight.data = backup
    weight.data = weight.data
    return loss, other - backup


CHANGES = {
    **{f.__name__: f for f in (set_data, set_row, assign, grow, tie_later, by_shape, freeze)},
    **{f.__name__: f for f in (set_rows, mask_by_hook, through_state_dict, swap_in_and_restore)},
    "by_type": lambda m: m.apply(by_type) and None,
    "copy_": lambda m: m.item.weight.data.copy_(ROWS).sum(),
    "trunc_normal_": lambda m: nn.init.trunc_normal_(m.item.weight, std=0.5).sum(),
    "orthogonal_": lambda m: nn.init.orthogonal_(m.item.weight).sum(),
    "a view": lambda m: m.item.weight.detach().T[1, ::2].zero_().sum(),
    "indices": lambda m: m.item.weight.data.index_fill_(0, torch.tensor([1, 4]), 2).sum(),
    "out": lambda m: torch.mul(ROWS, 2, out=m.item.weight.data).sum(),
    "reset_parameters": lambda m: m.item.reset_parameters(),
    "vector_to_parameters": lambda m: nn.utils.vector_to_parameters(
        2 * nn.utils.parameters_to_vector(m.parameters()).detach(), m.parameters()
    ),
    "dtype and back": lambda m: m.bfloat16().float() and None,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_weight_reaches_the_rows(change):
    def use(model):
        result = change(model)
        train(model, adagrad(model))
        return result

    assert_same_outcome(use)


def test_reading_the_weight():
    def use(model):
        weight, view = model.item.weight, model.item.weight.data[2]
        train(model, adagrad(model))
        with torch.inference_mode():
            scores = model.scores(batches()[0]), weight[1:].reshape(-1).double(), weight.t().sum(1)
        other = nn.Embedding.from_pretrained(weight)(torch.tensor([1]))
        assert f"{view[0]:.2f}" == f"{view.tolist()[0]:.2f}"
        return view.clone(), weight.tolist(), weight.detach().numpy().copy(), scores, other

    ours = assert_same_outcome(use, "weight")
    assert isinstance(ours.item.weight, nn.Parameter)
    assert repr(ours.item.weight).startswith("tensor([[")
    with pytest.raises(ValueError, match="read-only"):
        ours.item.weight.detach().numpy()[0] = 1


def test_two_tables_can_be_tied_after_the_conversion():
    model = el.convert(nn.ModuleList([nn.Embedding(3, 2), nn.Embedding(3, 2)]))
    model[1].weight = model[0].weight
    assert torch.equal(model[0](NEW_KEY), model[1](NEW_KEY))
    with pytest.raises(el.InputError, match=r"weight\.data = rows"):
        model[0].weight = nn.Parameter(torch.ones(3, 2))


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda m: setattr(m, "weight", nn.Parameter(torch.ones(2, 9))), "another dim"),
        (lambda m: setattr(m, "max_norm", 1), "el.revert"),
        (lambda m: setattr(m, "padding_idx", 1), "before el.convert"),
        (nn.utils.parametrizations.weight_norm, "el.revert"),
        (lambda m: m.eval()(NEW_KEY).sum().backward(), r"train\(\).*requires_grad_\(False\)"),
        (lambda m: m.weight.data.t_(), "clone"),
        (lambda m: nn.Sequential(m).share_memory(), "el.parallelize"),
        (lambda m: torch.optim.SparseAdam(m.parameters()).step(), "el.optim.Adam"),
    ],
)
def test_what_a_table_cannot_do_says_what_to_write(use, advice):
    with pytest.raises(el.InputError, match=advice):
        use(twins()[1].item)


@pytest.mark.parametrize("setting", [("max_norm", 0.5), ("scale_grad_by_freq", True)])
def test_a_setting_that_tables_lack_applies_after_revert(setting):
    plain, ours = twins()
    reverted = el.revert(ours)
    for model in plain, reverted:
        setattr(model.item, *setting)
        train(model, adagrad(model))
    assert_alike(reverted, plain)


@pytest.mark.parametrize("by_model", [False, True])
def test_a_gradient_that_was_kept_is_not_passed_off_as_the_next_one(by_model):
    model = twins()[1]
    optimizer, weight = adagrad(model), model.item.weight
    model(batches()[0]).backward()
    kept = weight.grad.detach()
    (model if by_model else optimizer).zero_grad()
    model(batches()[1]).backward()
    for use in kept.norm, lambda: weight.grad.add_(kept), lambda: setattr(weight, "grad", kept):
        with pytest.raises(el.InputError, match=r"grad\.clone\(\)"):
            use()
    assert weight.grad.zero_().add_(1)[1:].eq(1).all()


def test_a_graph_that_kept_the_weight_notices_a_step():
    model = twins("weight")[1]
    stale = model(batches()[0])
    train(model, el.optim.SGD(model, 1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_functional_call_uses_the_given_weight():
    def use(model):
        rows = ROWS.clone().requires_grad_()
        torch.func.functional_call(model, {"item.weight": rows}, batches()[0]).backward()
        return rows.grad

    assert_same_outcome(use, "weight")


@pytest.mark.parametrize("tie", [None, "weight"])
def test_autograd_grad_returns_the_gradient_and_collects_none(tie):
    def use(model):
        optimizer, loss = adagrad(model), model(batches()[0])
        wanted = [model.item.weight, model.top.weight]
        gradients = torch.autograd.grad(loss, wanted, retain_graph=True)
        loss.backward(inputs=[model.top.bias], retain_graph=True)
        assert model.item.weight.grad is None
        loss.backward()
        shown = model.item.weight.grad.clone()
        optimizer.step()
        return gradients, shown

    assert_same_outcome(use, tie)


def test_autograd_grad_collects_nothing_in_a_table_that_was_not_converted():
    table = el.Embedding(1, name="t", init=el.init.Constant())
    optimizer, loss = el.optim.SGD(table, 1), table(NEW_KEY).sum()
    torch.autograd.grad(loss, list(table.parameters()), retain_graph=True, allow_unused=True)
    loss.backward()
    optimizer.step()
    assert table(NEW_KEY).flatten().tolist() == [-1, -1]


def mask_gradient(model):
    model.item.weight.grad[2:5] = 0


def replace_gradients(model):
    for parameter in model.parameters():
        parameter.grad = parameter.grad + 0.01


def halve_gradients(model):
    for parameter in model.parameters():
        parameter.grad /= 2


def drop_gradient(model):
    model.item.weight.grad = None


BEFORE_STEP = {
    "norm": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1),
    "largest": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.01, "inf", foreach=True),
    "value": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.003),
    **{f.__name__: f for f in (mask_gradient, replace_gradients, halve_gradients, drop_gradient)},
}


@pytest.mark.filterwarnings("ignore:.*found no gradient")
@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize("change", BEFORE_STEP.values(), ids=BEFORE_STEP)
def test_a_change_to_the_gradients_reaches_the_rows(change, combined):
    def use(model):
        optimizers, results = [torch.optim.SGD(model.parameters(), 1)], []
        if is_converted(model):
            optimizers.append(el.optim.SGD(model, 1))
        for ids in batches():
            model(ids).backward()
            results.append(change(model))
            for optimizer in [el.optim.combine(*optimizers)] if combined else optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=combined)
        return results

    assert_same_outcome(use)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_dense_optimizer_alone_trains_the_rows_as_in_torch_until_a_key_is_new(options):
    def use(model):
        train(model, torch.optim.Adam(model.parameters(), 0.1, weight_decay=0.01, **options))

    ours = assert_same_outcome(use)
    with pytest.raises(el.InputError, match=r"outside range\(12\).*el.optim.combine"):
        train(ours, torch.optim.Adam(ours.parameters(), **options), data=[NEW_KEY])


def test_a_dense_optimizer_with_a_closure_leaves_the_rows_to_their_own():
    def use(model):
        dense = torch.optim.SGD(model.parameters(), 1)
        sparse = el.optim.SGD(model, 1) if is_converted(model) else None
        dense.step(lambda: (model(batches()[0]).backward(), BEFORE_STEP["norm"](model)))
        if sparse:
            sparse.step()

    assert_same_outcome(use)


@pytest.mark.parametrize("average", [None, get_ema_multi_avg_fn(0.5)], ids=["mean", "moving"])
def test_an_averaged_model_takes_the_rows_in_or_raises(average):
    averages = []

    def use(model):
        averages.append(averaged := AveragedModel(model, multi_avg_fn=average))
        train(model, adagrad(model), before_step=lambda: averaged.update_parameters(model))

    ours = assert_same_outcome(use)
    assert_alike(*averages)
    ours(NEW_KEY)
    with pytest.raises(el.InputError, match="would skip"):
        averages[0].update_parameters(ours)


def average_in_place(average, model):
    for own, other in zip(average.parameters(), model.parameters(), strict=True):
        own.data.lerp_(other.data, 0.5)


def average_by_assignment(average, model):
    for own, other in zip(average.parameters(), model.parameters(), strict=True):
        own.data = (own.data + other.data) / 2


@pytest.mark.parametrize("combined_first", [False, True])
@pytest.mark.parametrize(
    "update", [AveragedModel.update_parameters, average_in_place, average_by_assignment]
)
def test_averaging_a_table_that_was_not_converted_raises_until_rows_follow(update, combined_first):
    model = with_native_table(NextItem())
    optimizer = adagrad(model) if combined_first else None
    average, snapshot = AveragedModel(model).eval(), copy.deepcopy(model).bfloat16().float()
    train(model, optimizer or adagrad(model))
    update(average, model)
    snapshot.eval()(NEW_KEY)
    with pytest.raises(el.InputError, match=r"el\.update_average"):
        average(NEW_KEY)
    el.update_average(average, model, 1)
    assert_close(average(NEW_KEY), model.eval()(NEW_KEY))


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_that_is_copied_with_its_optimizer_is_still_clipped(order):
    plain, norms = NextItem(), []
    ours = with_native_table(plain)
    for pair in (plain, adagrad(plain)), (ours, adagrad(ours)):
        model, _optimizer = copy.deepcopy(pair[::order])[::order]
        model(batches()[0]).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    assert_close(*norms)


def test_an_initializer_reaches_new_keys_too():
    original = twins()[1]
    original(NEW_KEY)
    for model in copy.deepcopy(original), original:
        nn.init.constant_(model.item.weight, 5)
        assert model.item(NEW_KEY).eq(5).all()


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0, 1e-4), (1, 0.1), (0, 0)])
@pytest.mark.parametrize("before", [False, True])
def test_a_new_key_starts_on_the_scale_of_the_others(mean, std, before):
    module = nn.Embedding(500, 8) if before else el.convert(nn.Embedding(500, 8))
    nn.init.normal_(module.weight, mean, std)
    rows = (el.convert(module) if before else module)(torch.arange(500) + 10**12)
    assert rows.std().item() == pytest.approx(std, rel=0.06)
    assert rows.mean().item() == pytest.approx(mean, abs=0.06 * std)


def test_a_given_init_stays():
    module = el.convert(nn.Embedding(5, 2), init=el.init.Constant(3))
    nn.init.normal_(module.weight)
    assert module(NEW_KEY[:, 0]).eq(3).all()


def reloaded(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=isinstance(value, dict))


@pytest.mark.parametrize("tie", [None, "shared"])
def test_state_dicts_go_both_ways(tmp_path, tie):
    (_, saved), (plain, ours) = twins(tie), twins(tie)
    el.save(tmp_path, saved)
    el.load(tmp_path, ours)  # In the order of the keys' hashes.
    plain.load_state_dict(reloaded(ours.state_dict()), strict=False)
    assert_alike(saved, plain)
    assert torch.equal(ours.item(NEW_KEY), saved.item(NEW_KEY))
    with pytest.raises(RuntimeError, match="size mismatch"):
        plain.load_state_dict(ours.state_dict(), strict=False)

    plain = NextItem(tie)
    ours.load_state_dict(plain.state_dict())
    assert_alike(ours, plain)
    with pytest.raises(RuntimeError, match="size mismatch"):
        ours.load_state_dict(plain.state_dict() | {"item.weight": ROWS[1:]})


def test_other_keys_are_not_passed_off_as_the_original_ones():
    (plain, ours), other = twins("shared"), twins("shared")[1]
    ours.item.remove([5])
    ours(NEW_KEY)
    state = safetensors.torch.load(safetensors.torch.save(ours.state_dict()))
    with pytest.raises(RuntimeError, match="size mismatch"):
        plain.load_state_dict(state, strict=False)
    other.load_state_dict(state)
    assert_close(other.item(NEW_KEY + 1), ours.item(NEW_KEY + 1))
    assert_close(other.item(NEW_KEY), ours.item(NEW_KEY))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_keeps_its_ties(duplicate):
    plain, ours = twins("shared")
    before, twin = copy.deepcopy(plain), duplicate(ours)
    for model in plain, twin:
        train(model, adagrad(model))
    assert_alike(twin, plain)
    assert_alike(ours, before)


def test_a_dropped_model_frees_its_table():
    model = twins("shared")[1]
    train(model, adagrad(model))
    table = weakref.ref(model.item.table)
    del model
    gc.collect()
    assert table() is None


def test_ids_that_pass_through_float32_stay_apart_only_below_the_documented_limit():
    for first, distinct in (2**24 - 1000, 1000), (10**12, 1):
        module = el.convert(nn.Embedding(1, 2))
        module(torch.arange(first, first + 1000).float().long())
        assert module.num_keys == 1 + distinct


def test_hooks_and_references_to_a_module_survive():
    module = nn.Embedding(3, 2)
    module.register_forward_hook(lambda module, ids, rows: rows * 0)
    el.convert(nn.Sequential(module))
    assert not module(NEW_KEY).any()
