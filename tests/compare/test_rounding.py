"""Correct runs that rounding moves apart are equal, and faults in them are still found."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import embedloom as el
from embedloom.compare import assert_same, compare
from tests.compare.runs import place_of

ROWS, ITEMS, DIM = 64, 200, 8


class Attention(nn.Module):
    """As in DIN. The biases before the softmax and before the batch norm cannot change the loss."""

    def __init__(self, activation=nn.Tanh):
        super().__init__()
        self.item = nn.Embedding(ITEMS, DIM, sparse=True)
        self.attend = nn.Sequential(nn.Linear(3 * DIM, 12), nn.Sigmoid(), nn.Linear(12, 1))
        self.top = nn.Sequential(
            nn.Linear(2 * DIM, 16), nn.BatchNorm1d(16), activation(), nn.Linear(16, 1)
        )

    def forward(self, history, item):
        seen, query = self.item(history), self.item(item)
        beside = query[:, None].expand_as(seen)
        weights = self.attend(torch.cat([seen, beside, seen * beside], 2)).softmax(1)
        return self.top(torch.cat([(weights * seen).sum(1), query], 1))[:, 0]


def batch_of(step):
    random = torch.Generator().manual_seed(step)
    history = torch.randint(ITEMS, (ROWS, 5), generator=random)
    item = torch.randint(ITEMS, (ROWS,), generator=random)
    return [history, item, (item % 2).float()]


def train(path, model, dense_class=torch.optim.Adagrad, before=None, after=None, flip=False):
    """`before` and `after` are called round each backward pass. `flip` changes only rounding."""
    dense = dense_class([*model.attend.parameters(), *model.top.parameters()], lr=0.05)
    if not isinstance(model.item, el.Embedding):
        sparse = torch.optim.Adagrad(model.item.parameters(), lr=0.05, eps=1e-6)
    else:
        sparse = el.optim.Adagrad(model, lr=0.05)
    with el.record(path, model, [dense, sparse]):
        for step in range(1, 11):
            batch = batch_of(step)
            if before:
                before(step, model, batch)
            *ids, labels = (values.flip(0) if flip else values for values in batch)
            binary_cross_entropy_with_logits(model(*ids), labels).backward()
            if after:
                after(step, model, dense, sparse)
            for optimizer in dense, sparse:
                optimizer.step()
                optimizer.zero_grad()
    return path


pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")


@pytest.mark.parametrize("dense_class", [torch.optim.Adagrad, torch.optim.Adam])
def test_biases_whose_true_gradient_is_zero_raise_no_alarm(tmp_path, dense_class):
    plain = Attention()
    moved = train(tmp_path / "moved", el.convert(copy.deepcopy(plain)), dense_class)
    golden = train(tmp_path / "plain", plain, dense_class)
    result = compare(moved, golden)
    assert result.equal
    assert "'attend.2.bias'" in result.notes[-1]
    assert not any("ReLU" in note or "gross" in note for note in result.notes)
    assert_same(moved, golden, steps="6-10")
    assert compare(moved, golden, atol=1e-4).first_difference["stage"] == "update"


def change_rate(which):
    def plant(model, *optimizers):
        optimizers[which].param_groups[0]["lr"] *= 1.05

    return plant


FAULTS = {
    "the dense rate": (change_rate(0), "update", "attend.0.weight"),
    "the sparse rate": (change_rate(1), "update", "item"),
    "a unit's gradient": (
        lambda m, *_: m.top[0].weight.grad[3].zero_(),
        "gradient",
        "top.0.weight",
    ),
    "a scaled gradient": (
        lambda m, *_: m.top[3].weight.grad.mul_(1.05),
        "gradient",
        "top.3.weight",
    ),
    "a bias that matters": (lambda m, *_: m.top[1].bias.data[2].add_(0.01), "update", "top.1.bias"),
    "a variance": (
        lambda m, *_: m.top[1].running_var.data.add_(0.01),
        "update",
        "top.1.running_var",
    ),
}


@pytest.mark.parametrize(("plant", "stage", "name"), FAULTS.values(), ids=FAULTS)
def test_faults_are_found_beside_such_biases(tmp_path, plant, stage, name):
    plain = Attention()
    moved = el.convert(copy.deepcopy(plain))
    train(tmp_path / "moved", moved, after=lambda step, *run: step == 6 and plant(*run))
    result = compare(tmp_path / "moved", train(tmp_path / "plain", plain))
    assert place_of(result) == (6, stage, name)
    assert result.first_difference["verdict"] == "jump"


def at_the_kink(side, seed=0):
    """A model in which one input of a ReLU is within rounding of zero in step 3."""
    torch.manual_seed(seed)
    model, calls = Attention(nn.ReLU), []

    def nudge(module, inputs):
        calls.append(None)
        if len(calls) == 3:
            values = inputs[0].clone()
            values.data[5, 2] = side * 1e-7
            return values

    model.top[2].register_forward_pre_hook(nudge)
    return model


@pytest.mark.parametrize("seed", range(3))
def test_a_relu_that_rounding_flips_raises_no_alarm(tmp_path, seed):
    runs = [train(tmp_path / str(side), at_the_kink(side, seed)) for side in (1, -1)]
    result = compare(*runs)
    assert result.equal
    assert "In step 3" in result.notes[-1]
    assert "only gross errors" in result.notes[-1]
    assert place_of(compare(*runs, atol=1e-4))[:2] == (3, "gradient")


def test_gross_faults_are_found_after_rounding_has_parted_the_runs(tmp_path):
    def double(step, model, *optimizers):
        for weight in model.top.parameters() if step == 8 else ():
            weight.grad *= 2

    test = train(tmp_path / "test", at_the_kink(1), after=double)
    assert place_of(compare(test, train(tmp_path / "golden", at_the_kink(-1))))[:2] == (
        8,
        "gradient",
    )


def test_a_changed_row_is_found_after_rounding_has_parted_the_runs(tmp_path):
    key = int(batch_of(5)[1][0])

    def shift(step, model, batch):
        model.item.weight.data[key] += 0.05 * (step == 5)

    test = train(tmp_path / "test", at_the_kink(1), before=shift)
    result = compare(test, train(tmp_path / "golden", at_the_kink(-1)))
    assert (*place_of(result), result.first_difference["keys"]) == (5, "lookup", "item", [key])


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("column", ["item", "history"])
def test_an_id_column_rolled_by_a_row_is_the_first_difference(tmp_path, column, flip):
    def roll(step, model, batch):
        if step == 4:
            ids = batch[1] if column == "item" else batch[0][:, 2]
            ids.copy_(ids.roll(1))

    model = Attention()
    test = train(tmp_path / "test", copy.deepcopy(model), before=roll, flip=flip)
    result = compare(test, train(tmp_path / "golden", model))
    assert place_of(result)[:2] == (4, "input")
    # If both arguments are in another order, either may be the one that has slipped.
    named = ["history", "item"] if flip and column == "item" else [column]
    assert [finding.place.name for finding in result.first.differences] == named
    assert "other rows" in result.first_difference["problem"]


@pytest.mark.parametrize("fault", [False, True])
def test_bags_may_move_with_their_rows_and_not_without(tmp_path, fault):
    class Bags(nn.Module):
        def __init__(self):
            super().__init__()
            self.tags = el.EmbeddingBag(1, name="tags")

        def forward(self, tags, offsets, numbers):
            return (self.tags(tags, offsets)[:, 0] * numbers).sum()

    def record(name, bags, numbers):
        model = Bags()
        optimizer = el.optim.SGD(model, 0.1)
        offsets = torch.tensor([0, *map(len, bags[:-1])]).cumsum(0)
        with el.record(tmp_path / name, model, [optimizer], steps=[1]):
            model(torch.cat(bags), offsets, numbers).backward()
            optimizer.step()
        return tmp_path / name

    bags, numbers = torch.arange(10, 16).split([1, 3, 2]), torch.tensor([1.0, 2.0, 3.0])
    test = record("test", bags[::-1], numbers if fault else numbers.flip(0))
    result = compare(test, record("golden", bags, numbers))
    assert place_of(result) == (1, "input", "tags") if fault else result.equal
