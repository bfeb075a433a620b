"""Snapshots, averages and loops over `parameters()` on a converted model, against plain torch."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import embedloom as el
from tests.nn.test_weight import ROWS, reloaded
from tests.nn.twins import (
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
)

TIES = pytest.mark.parametrize("tie", [None, "shared"])
KEEP = {
    "as it is": lambda state: state,
    "detached": lambda state: {name: value.detach().cpu() for name, value in state.items()},
    "cloned": lambda state: {name: value.clone() for name, value in state.items()},
    "deep copy": copy.deepcopy,
}


@TIES
@pytest.mark.parametrize("keep", KEEP.values(), ids=KEEP)
def test_a_state_dict_that_is_kept_as_the_best_model(keep, tie):
    def use(model):
        optimizer = adagrad(model)
        with torch.inference_mode():
            best = keep(model.state_dict())
        train(model, optimizer)
        other, saved = NextItem(tie), reloaded(best)["item.weight"]
        other.load_state_dict(best, strict=False)
        model.load_state_dict(best)
        train(model, optimizer)
        return saved, other.state_dict()

    assert_same_outcome(use, tie)


def replace_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data + 1


@pytest.mark.parametrize("renew", [replace_data, lambda model: model.bfloat16().float()])
def test_a_state_dict_stays_behind_when_the_weights_get_new_memory(renew):
    def use(model):
        state = model.state_dict()
        train(model, adagrad(model))
        renew(model)
        train(model, adagrad(model))
        model.load_state_dict(state)

    assert_same_outcome(use, "shared")


def test_a_state_dict_follows_a_load_and_outlives_its_model(tmp_path):
    model, other = twins()[1], twins()[1]
    el.save(tmp_path, other)
    state = model.state_dict()
    el.load(tmp_path, model)
    del model
    gc.collect()
    assert torch.equal(state["item.weight"], other.item.weight)


@TIES
def test_a_state_dict_that_lacks_later_keys_is_no_mixture_of_two_models(tie):
    model = twins(tie)[1]
    state, snapshot, before = (
        model.state_dict(),
        copy.deepcopy(model.state_dict()),
        model(batches()[0]),
    )
    train(model, adagrad(model), data=[NEW_KEY])
    last = model(NEW_KEY)
    for use in reloaded, twins(tie)[1].load_state_dict:
        with pytest.raises((el.InputError, RuntimeError), match=r"copy\.deepcopy\(model"):
            use(state)
    model.load_state_dict(state)
    assert model(NEW_KEY) == last
    model.load_state_dict(snapshot)
    assert (model(batches()[0]), model.item.num_keys) == (before, SIZE)


def test_rows_of_different_keys_are_not_averaged_through_state_dicts():
    one, other = twins()[1], twins()[1]
    one(NEW_KEY), other(NEW_KEY + 1)
    with pytest.raises(el.InputError, match=r"el\.update_average"):
        one.state_dict()["item.weight"].lerp_(other.state_dict()["item.weight"], 0.5)


@TIES
@pytest.mark.parametrize("within", [lambda model: model, nn.Sequential])
def test_a_load_that_assigns_is_refused_before_any_change(tie, within):
    (plain, ours), state = twins(tie), within(NextItem(tie)).state_dict()
    with pytest.raises(el.InputError, match="without it"):
        within(ours).load_state_dict(state, assign=True)
    assert_alike(ours, plain)
    if within is nn.Sequential:  # torch has marked the modules that it had reached.
        state._metadata[""].clear()
    for model in plain, ours:
        within(model).load_state_dict(state)
        train(model, adagrad(model))
    assert_alike(ours, plain)
    el.revert(ours).load_state_dict(plain.state_dict(), assign=True)


def test_a_tied_layer_that_loads_first_keeps_the_new_keys():
    model = nn.ModuleDict(
        {"out": nn.Linear(*ROWS.shape[::-1], False), "item": nn.Embedding(*ROWS.shape)}
    )
    model.out.weight = model.item.weight
    row = el.convert(model).item(NEW_KEY[:, 0])
    model.load_state_dict({"out.weight": ROWS, "item.weight": ROWS})
    assert torch.equal(model.item.weight, ROWS)
    assert torch.equal(model.item(NEW_KEY[:, 0]), row)


REACH_ALL_KEYS = {
    "xavier": nn.init.xavier_uniform_,
    "truncated": lambda p: nn.init.trunc_normal_(p, std=0.02),
    "kaiming": nn.init.kaiming_normal_,
    "data": lambda p: p.data.uniform_(-0.1, 0.1),
    "scaled": lambda p: p.data.normal_().mul_(0.02),
}
OVERWRITE = {
    "orthogonal": nn.init.orthogonal_,
    "copy_": lambda p: p.data.copy_(torch.randn_like(p)),
    "assigned": lambda p: setattr(p, "data", torch.randn_like(p)),
    "noise": lambda p: p.data.add_(torch.randn_like(p)),
    "normalized": lambda p: p.data.renorm_(2, 0, 0.1),
}
INITIALIZERS = REACH_ALL_KEYS | OVERWRITE


def initialize(model, initializer):
    for parameter in model.parameters():
        initializer(parameter) if parameter.dim() > 1 else nn.init.zeros_(parameter)


@TIES
@pytest.mark.parametrize("name", INITIALIZERS)
def test_initializing_in_a_loop_over_parameters(name, tie):
    def use(model):
        initialize(model, INITIALIZERS[name])
        train(model, adagrad(model))

    ours = assert_same_outcome(use, tie)
    row, weight = ours.item(NEW_KEY[:, 0]).detach(), ours.item.weight.clone()
    if name in OVERWRITE:
        with pytest.raises(el.InputError, match=r"module\.assign\(torch\.arange\(12\), rows\)"):
            initialize(ours, INITIALIZERS[name])
        assert torch.equal(ours.item.weight, weight)
    else:
        initialize(ours, INITIALIZERS[name])
        assert (ours.item(NEW_KEY[:, 0]) != row).all()


def swap_in_place(parameter, values):
    parameter.data.copy_(values)


@TIES
@pytest.mark.parametrize("swap", [swap_in_place, lambda p, values: setattr(p, "data", values)])
def test_a_moving_average_of_cloned_parameters(swap, tie):
    def use(model, data=None):
        shadows = [parameter.detach().clone() for parameter in model.parameters()]

        def update():
            for shadow, parameter in zip(shadows, model.parameters(), strict=True):
                shadow.sub_(0.5 * (shadow - parameter.data))

        train(model, adagrad(model), before_step=update, data=data)
        for shadow, parameter in zip(shadows, model.parameters(), strict=True):
            swap(parameter, shadow)

    ours = assert_same_outcome(use, tie)
    with pytest.raises(el.InputError, match=r"el\.update_average"):
        use(ours, [NEW_KEY] * 3)


@pytest.mark.parametrize(("kind", "width"), [(nn.Embedding, 2), (nn.EmbeddingBag, 1)])
def test_the_advised_average_is_that_of_a_plain_table_with_room_for_the_new_keys(kind, width):
    """The converted table starts with 4 of the 10 rows, and meets the others at different times."""
    ours = el.convert(
        nn.Sequential(kind(4, 3), nn.Linear(3, 1), nn.Flatten(), nn.BatchNorm1d(width))
    )
    plain = nn.Sequential(kind(10, 3), *copy.deepcopy(ours[1:]))
    data, keys = batches()[:, :2, :2], torch.arange(10)[:, None]
    plain[0].weight.data = copy.deepcopy(ours[0])(keys).detach().view(10, 3)
    for model in plain, ours:
        model(data[0] % 4)
    expected = AveragedModel(plain, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    expected.update_parameters(plain)
    average, optimizers = copy.deepcopy(ours), [adagrad(plain), adagrad(ours)]
    for ids in data:
        for model, optimizer in zip((plain, ours), optimizers, strict=True):
            train(model, optimizer, lambda ids, model=model: model[:2](ids).sin().sum(), data=[ids])
            model(ids)
        expected.update_parameters(plain)
        el.update_average(average, ours, 0.3)
    assert_close(average.eval()(data.flatten(0, 1)), expected.eval()(data.flatten(0, 1)))
    ours[0].remove([0])
    el.update_average(average, ours, 0.3)
    assert sorted(average[0].keys()) == sorted(ours[0].keys())
    with pytest.raises(el.InputError, match="other tables or parameters"):
        el.update_average(average, plain, 0.3)


def sparse_adam(model):
    """In place of SparseAdam write el.optim.Adam(model)."""
    model.item.sparse = True
    own = (
        el.optim.Adam(model) if is_converted(model) else torch.optim.SparseAdam([model.item.weight])
    )
    train(model, own)


def train_in_eval_mode(model):
    """Call train() on the embedding module alone."""
    model.top = nn.Sequential(model.top, nn.Dropout())
    model.eval()
    if is_converted(model):
        model.item.train()
    train(model, adagrad(model))


def freeze_in_eval_mode(model):
    """Or requires_grad_(False) to freeze it."""
    model.eval().item.requires_grad_(not is_converted(model))
    model(batches()[0]).backward()
    return model.top.weight.grad


def keep_a_gradient(model):
    """To keep one past zero_grad() or step(), write weight.grad.clone()."""
    kept = []
    train(model, adagrad(model), before_step=lambda: kept.append(model.item.weight.grad.clone()))
    return kept


def set_only_these_rows(model):
    """To set only these rows, write module.assign(torch.arange(N), rows)."""
    if is_converted(model):
        model(NEW_KEY)
        model.item.assign(torch.arange(SIZE), ROWS)
    else:
        model.item.weight.data.copy_(ROWS)
    train(model, adagrad(model))


@pytest.mark.parametrize(
    "follow",
    [sparse_adam, train_in_eval_mode, freeze_in_eval_mode, keep_a_gradient, set_only_these_rows],
)
def test_the_advice_in_an_error_gives_what_torch_does(follow):
    assert_same_outcome(follow)


def test_a_weight_can_be_computed_after_revert_as_advised():
    plain, ours = twins()
    reverted = el.revert(ours)
    for model in plain, reverted:
        nn.utils.parametrizations.weight_norm(model.item, dim=1)
        train(model, adagrad(model))
    assert_alike(reverted, plain)


def test_the_norm_of_a_gradient_with_new_keys_is_there_as_advised():
    (plain, ours), ids = twins(), torch.tensor([[SIZE, 3]])
    rows = torch.cat([plain.item.weight, ours.item(ids[:, 0])]).detach()
    plain.item, _optimizer = nn.Embedding.from_pretrained(rows, freeze=False), adagrad(ours)
    for model in plain, ours:
        model(ids).backward()
    with pytest.raises(el.InputError, match=r"weight\.grad\.norm\(\)"):
        ours.item.weight.grad.abs()
    assert_close(ours.item.weight.grad.norm(), plain.item.weight.grad.norm())


def average_through_state_dicts(average, model, decay=0.9999):
    """timm's loop, whose arithmetic turns some of the integer keys into others."""
    with torch.no_grad():
        state = average.state_dict()
        for own, other in zip(state.values(), model.state_dict().values(), strict=True):
            own.copy_(decay * own + (1 - decay) * other)
    return state


def test_an_average_over_all_entries_of_the_state_dicts():
    plain = nn.Sequential(nn.Embedding(1000, 4))
    models = [plain, el.convert(copy.deepcopy(plain))]
    averages = copy.deepcopy(models)
    for average, model in zip(averages, models, strict=True):
        model[0].weight.data.add_(100)
        state = average_through_state_dicts(average, model)
    assert_alike(*averages[::-1])
    with pytest.raises(RuntimeError, match="only a state_dict's floating-point entries"):
        model.load_state_dict(state)
    model(NEW_KEY)
    with pytest.raises(el.InputError, match=r"el\.update_average"):
        average_through_state_dicts(average, model)


def by_iteration(state):
    for row in state["item.weight"]:
        row.mul_(2)


@pytest.mark.parametrize(
    "edit",
    [
        by_iteration,
        lambda state: state["item.weight"].chunk(2)[1].zero_(),
        lambda state: setattr(state["item.weight"], "data", ROWS),
        lambda state: state.update(NextItem().state_dict()),
    ],
)
@pytest.mark.parametrize("loads", [False, True])
def test_edits_of_a_state_dict(edit, loads):
    def use(model):
        edit(state := model.state_dict())
        if loads:
            model.load_state_dict(state)

    assert_same_outcome(use)


def test_pretrained_rows_among_the_entries_of_a_table_with_new_keys():
    plain, ours = NextItem(), twins()[1]
    row = ours.item(NEW_KEY[:, 0])
    ours.load_state_dict(ours.state_dict() | plain.state_dict())
    assert_alike(ours, plain)
    assert torch.equal(ours.item(NEW_KEY[:, 0]), row)


def test_edits_of_a_state_dict_that_cannot_reach_the_rows_are_refused():
    plain, ours = twins("shared")
    state = ours.state_dict()
    with pytest.raises(ValueError, match="read-only"):
        state["item.weight"].numpy()[1] = 5
    with pytest.raises(el.InputError, match="one at a time"):
        torch._foreach_mul_([state["item.weight"], state["out.weight"]], 0.5)
    for own in state, plain.state_dict():
        for name in "item.weight", "out.weight":
            own[name].mul_(0.5)
    assert_alike(ours, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_average_of_16_bit_rows_takes_steps_that_are_too_small_to_store(dtype):
    model, keys = el.Embedding(16, name="item", dtype=dtype), torch.arange(500)
    model.assign(keys, torch.ones(500, 16))
    average = copy.deepcopy(model).eval()
    model.assign(keys, torch.full((500, 16), 2.0))
    for _ in range(100):
        el.update_average(average, model, 0.0003)
    assert average(keys).mean().item() == pytest.approx(2 - 0.9997**100, abs=0.001)
    el.update_average(average, model, 1)
    assert average(keys).eq(2).all()
