"""The kernels above the tables, against plain torch in float64."""

import copy
import itertools

import numba
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from embedloom.kernels.dense import matmul, tiles
from embedloom.nn.dense import CrossNetwork, DotInteraction, FusedMLP


@pytest.fixture(autouse=True)
def _fused_at_any_size(monkeypatch):
    monkeypatch.setattr("embedloom.nn.dense.is_faster_than_torch", lambda terms, dtype: True)


@pytest.fixture(params=["own kernel", "torch"])
def _each_means(request, monkeypatch):
    monkeypatch.setattr(matmul, "_OWN_KERNEL", request.param == "own kernel")
    monkeypatch.setattr(matmul, "_HAS_BFLOAT16", request.param == "torch")
    monkeypatch.setattr(matmul, "_FEWEST_OWN_TERMS", 1)
    monkeypatch.setattr(matmul, "_FEWEST_OWN_ROWS", 1)


def mlp(widths):
    layers = FusedMLP()
    for inputs, outputs in itertools.pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        nn.init.xavier_normal_(linear.weight)
        nn.init.zeros_(linear.bias)
        layers.append(linear).append(nn.ReLU(inplace=True))
    return layers


def assert_near(actual, expected, share=1e-5):
    """Within a share of the largest value, since sums cancel."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours.double(), theirs.double(), rtol=0, atol=share * theirs.abs().max().item())


def is_fused(output):
    return "Fused" in output.grad_fn.name()


def output_and_gradients(function, inputs, weights, upstream):
    output = function(*inputs)
    wanted = [tensor for tensor in (*inputs, *weights) if tensor.requires_grad]
    return output, *torch.autograd.grad(output, wanted, upstream.to(output.dtype))


@pytest.mark.parametrize("skip_zeros", [False, True])
@pytest.mark.parametrize("turned", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 13, 5), (6, 4, 64), (101, 2051, 37), (50, 1024, 131), (300, 3, 1)]
)
def test_a_product_matches_torch_and_writes_only_its_result(shape, turned, skip_zeros):
    rows, terms, columns = shape
    left, right = (
        torch.randn(size[::-1]).T if is_turned else torch.randn(size)
        for size, is_turned in zip([(rows, terms), (terms, columns)], turned, strict=True)
    )
    left[torch.rand(rows, terms) < torch.rand(rows, 1) * 1.5 - 0.3] = 0  # from none to all
    bias, gate = torch.randn(columns), torch.randn(rows, columns).relu()
    exact = left.double() @ right.double()
    for ending, expected in [
        ((None, False, None), exact),
        ((bias, True, None), (exact + bias).relu()),
        ((None, False, gate), exact * (gate > 0)),
    ]:
        room = torch.full((rows + 2, columns), torch.nan)
        matmul.multiply(left, right, room[1:-1], *ending, skip_zeros=skip_zeros)
        assert_near([room[1:-1]], [expected])
        assert room[[0, -1]].isnan().all()


def test_the_tile_for_avx512_is_right_on_any_processor():
    wide = tiles.tile_product(64)

    @numba.njit
    def run(shape, left, right, out):
        wide(shape, left, right, (0, 0), out, (0, 0), (0, 0), True)

    left, right = torch.randn(6, 9), torch.randn(9, 64)
    for rows, columns in (6, 64), (5, 37):
        out, expected = torch.zeros(2, 6, 64)
        expected[:rows, :columns] = (left @ right).relu()[:rows, :columns]
        run((rows, columns, 9), *((m.data_ptr(), 4 * m.shape[1]) for m in (left, right, out)))
        assert_close(out, expected)


@pytest.mark.parametrize("lanes", [8, 16])
def test_each_tile_of_pairs_is_right_on_any_processor(lanes):
    tile, rows = tiles.tile_of_pairs(lanes), lanes // 4

    @numba.njit
    def run(starts, dim, out, height):
        tile(starts, starts + 8 * height, dim, out, 5)

    vectors, out = torch.randn(rows + 4, 37), torch.zeros(30)
    starts = torch.tensor([vector.data_ptr() for vector in vectors])
    run(starts.data_ptr(), 37, out.data_ptr(), rows)
    expected = torch.zeros(30)
    for vector, at in zip(vectors[:rows], [0, 5, 11, 18], strict=False):
        expected[at : at + 4] = vectors[rows:] @ vector
    assert_close(out, expected)


def stacks():
    bare = FusedMLP(nn.Linear(301, 90, bias=False), nn.Linear(90, 301))
    frozen = mlp([301, 130, 170, 9])
    frozen[0].requires_grad_(False)
    frozen[2].weight.requires_grad_(False)
    return {"mlp": mlp([301, 130, 170, 9]), "without ReLU": bare, "partly frozen": frozen}


@pytest.mark.usefixtures("_each_means")
@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize("kind", ["mlp", "without ReLU", "partly frozen"])
def test_a_stack_matches_its_layers(kind, learns):
    stack = stacks()[kind]
    plain = nn.Sequential(*copy.deepcopy(stack)).double()
    rows = torch.randn(301, 123).T.requires_grad_(learns)
    upstream = torch.randn(plain(rows.double()).shape[::-1]).T
    actual = output_and_gradients(stack, [rows], list(stack.parameters()), upstream)
    expected = output_and_gradients(plain, [rows.double()], list(plain.parameters()), upstream)
    assert is_fused(actual[0])
    assert_near(actual, expected)


@pytest.mark.usefixtures("_each_means")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("constant", [range(7), range(140, 300), range(150, 301)])
def test_constant_columns_change_no_other_gradient(constant, autocast):
    stack, rows = stacks()["mlp"], torch.randn(123, 301, requires_grad=True)
    arguments = stack, [rows], list(stack.parameters()), torch.randn(123, 9)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        expected = output_and_gradients(*arguments)
        stack.constant_columns = constant
        actual = output_and_gradients(*arguments)
    expected[1][:, constant] = 0
    assert_near(actual, expected, 1e-2 if autocast else 1e-5)


@pytest.mark.usefixtures("_each_means")
@pytest.mark.parametrize("kind", ["mlp", "without ReLU"])
def test_a_stack_rounds_as_autocast_does(kind):
    stack, rows = stacks()[kind], torch.randn(123, 301, requires_grad=True)
    upstream = torch.randn_like(stack(rows))
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (
            output_and_gradients(model, [rows], list(stack.parameters()), upstream)
            for model in (stack, nn.Sequential(*stack))
        )
    assert is_fused(actual[0])
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    assert_near(actual, expected, share=0.02)
    assert (actual[0] == expected[0]).float().mean() > 0.95


@pytest.mark.usefixtures("_each_means")
def test_a_nan_gets_through_relu_and_stays_in_its_row():
    rows = torch.randn(123, 301)
    rows[5, 300] = torch.nan
    assert stacks()["mlp"](rows).isnan().any(1).nonzero().tolist() == [[5]]


def test_a_stack_calls_hooks_and_foreign_layers_and_refuses_wrong_widths():
    stack, rows, seen = stacks()["mlp"], torch.randn(123, 301), []
    with stack[2].register_forward_hook(lambda *call: seen.append(call[2].shape)):
        stack(rows)
    assert seen == [(123, 170)]
    assert_close(stack[:2](rows), stack[0](rows).relu())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        stack(rows[:, 1:])
    stack[1] = nn.Tanh()
    assert_close(stack(rows), nn.Sequential(*stack)(rows))


def pairwise(dense, vectors):
    joined = torch.cat([dense[:, None], vectors], 1)
    first, second = torch.tril_indices(joined.shape[1], joined.shape[1], -1)
    return torch.cat([dense, (joined[:, first] * joined[:, second]).sum(2)], 1)


@pytest.mark.parametrize(
    ("rows", "count", "dim"),
    [(33, 26, 128), (70, 39, 16), (3, 100, 7), (9, 15, 17), (9, 16, 1), (2100, 1, 1000)],
)
def test_the_interaction_matches_explicit_products(rows, count, dim):
    inputs = [torch.randn(dim, rows).T, torch.randn(rows, count + 1, dim)[:, 1:]]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    upstream = torch.randn(rows, dim + count * (count + 1) // 2)
    actual = output_and_gradients(DotInteraction(count), inputs, [], upstream)
    assert is_fused(actual[0])
    assert_near(actual, output_and_gradients(pairwise, [t.double() for t in inputs], [], upstream))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.interaction, self.top = DotInteraction(12), mlp([22 + 78, 500, 20])

    def forward(self, rows):
        return self.top(self.interaction(rows[:, 0], rows[:, 1:]))

    def plainly(self, rows):
        return nn.Sequential(*self.top)(pairwise(rows[:, 0], rows[:, 1:]))


def test_gradients_can_be_differentiated():
    model, rows = Model(), torch.randn(80, 13, 22, requires_grad=True)

    def penalty_gradients(function):
        (first,) = torch.autograd.grad(function(rows).square().sum(), rows, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [rows, *model.parameters()])

    assert is_fused(model(rows))
    assert_near(penalty_gradients(model), penalty_gradients(model.plainly))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracing")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracing_sees_plain_operators():
    model, (rows, others) = Model(), torch.randn(2, 80, 13, 22)
    assert_near([torch.jit.trace(model, rows, check_trace=False)(others)], [model.plainly(others)])


def test_function_transforms_and_doubles_see_plain_operators():
    model, others = Model(), torch.randn(80, 13, 22)
    expected = model.plainly(others)
    assert_near(torch.func.vmap(model)(others[None]), [expected])
    assert_near([model.double()(others.double())], [expected])


def test_the_kernels_give_the_same_bits_on_any_number_of_threads():
    def results():
        torch.manual_seed(1)
        left, right, out = torch.randn(200, 1500), torch.randn(1500, 90), torch.empty(2, 200, 90)
        matmul.multiply(left, right, out[0], None, False, None)
        matmul.multiply(left.relu(), right, out[1], None, False, None, skip_zeros=True)
        inputs = [torch.randn(200, *shape, requires_grad=True) for shape in [(24,), (20, 24)]]
        return out, output_and_gradients(DotInteraction(20), inputs, [], torch.randn(200, 234))

    threads, found = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            found.append(results())
    finally:
        torch.set_num_threads(threads)
    assert_close(*found, rtol=0, atol=0)


class Constant(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, _):
        return self.value


@pytest.mark.parametrize("twice", [False, True])
def test_a_cross_layers_sum_matches_torch(twice):
    inputs = torch.randn(2, 1100, 500).unbind()
    first, second = (tensor.clone().requires_grad_() for tensor in inputs)

    network = CrossNetwork([Constant(second)])

    def gradients(function):
        output = function(first)
        found = torch.autograd.grad(output.square().sum(), [first, second], create_graph=twice)
        return torch.autograd.grad(found[0].sum(), [first, second]) if twice else (output, *found)

    assert is_fused(network(first))
    assert_near(gradients(network), gradients(lambda x: x + x * second))
