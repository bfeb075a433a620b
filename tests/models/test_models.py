import itertools
from pathlib import Path

import pytest
import torch

from embedloom import optim
from embedloom.data import Batch, Column, Schema
from embedloom.errors import InputError
from embedloom.models.config import TablesConfig
from embedloom.nn.dense import DotInteraction
from embedloom.ranking import DLRM, DCNv2, Features, RankingConfig
from embedloom.ranking.config import commented_config
from embedloom.ranking.task import build_model
from embedloom.training.settings import Toml, config_values, load_config


def schema_of(**kinds):
    return Schema(columns=tuple(Column(name=name, kind=kind) for name, kind in kinds.items()))


def model_of(schema, *overrides):
    return build_model(schema, load_config(RankingConfig, [], overrides))


@pytest.mark.parametrize(("rows", "count", "dim"), [(5, 4, 3), (1, 1, 1), (0, 2, 4)])
def test_interaction_and_its_gradients_match_explicit_dot_products(rows, count, dim):
    torch.manual_seed(0)
    inputs = [torch.randn(rows, *shape, requires_grad=True) for shape in [(dim,), (count, dim)]]
    vectors = [inputs[0], *inputs[1].unbind(1)]
    dots = [(vectors[i] * vectors[j]).sum(1) for i in range(count + 1) for j in range(i)]
    expected = torch.cat([inputs[0], torch.stack(dots, 1)], 1)
    actual = DotInteraction(count)(*inputs)
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (actual, expected))
    )


def test_dcn_follows_the_papers_formula():
    model = model_of(schema_of(a="id", b="id", x="number"), "model.name=dcn", "model.cross_rank=3")
    batch = Batch(torch.randn(4, 1), torch.arange(8).view(4, 2))
    x = x0 = torch.cat([batch.numbers, model.features(batch).flatten(1)], 1)
    for v, u in model.crosses:
        x = x0 * (x @ (u.weight @ v.weight).T + u.bias) + x
    torch.testing.assert_close(model(batch), model.logit(model.top(x)))


def test_a_list_is_the_mean_of_its_ids_rows_in_a_shared_table():
    columns = Column(name="item", kind="id"), Column(name="seen", kind="list", table="item")
    features = model_of(Schema(columns=columns)).features
    lists = {"seen": (torch.tensor([7, -1, 7]), torch.tensor([0, 2, 2]))}
    item, seen = features(Batch(torch.empty(3, 0), torch.tensor([[7], [-1], [0]]), lists)).unbind(1)
    torch.testing.assert_close(seen, torch.stack([item[:2].mean(0), torch.zeros(16), item[0]]))


@pytest.mark.parametrize(("name", "rows"), list(itertools.product(["dlrm", "dcn"], [0, 64])))
def test_bf16_is_close_to_fp32_and_needs_no_numbers(name, rows):
    model = model_of(schema_of(a="id", b="id"), f"model.name={name}")
    batch = Batch(torch.empty(rows, 0), torch.arange(2 * rows).view(rows, 2))
    optimizer = optim.SGD(model)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(batch)
    logits.sum().backward()
    torch.testing.assert_close(logits, model(batch), atol=0.01, rtol=0.05)
    before = model.features(batch).detach().clone()
    optimizer.step()
    assert (model.features(batch) != before).any() == bool(rows)


def test_the_recipe_has_recsdks_sizes_and_schedule():
    config = load_config(RankingConfig, [Path(__file__).parents[2] / "recipes/recsdk-dlrm.toml"])
    kinds = {f"i{n}": "number" for n in range(13)} | {f"c{n}": "id" for n in range(26)}
    model = build_model(schema_of(**kinds), config)
    widths = [tuple(weight.shape[::-1]) for weight in model.parameters() if weight.ndim == 2]
    assert widths == [
        *itertools.pairwise([13, 512, 256, 128]),
        *itertools.pairwise([128 + 27 * 26 // 2, 1024, 1024, 512, 256, 1]),
    ]
    steps = [n * 55296 // config.train.batch_size for n in (2750, 49315, 27772)]
    for side in (config.dense, config.sparse):
        assert [side.warmup_steps, side.decay_start, side.decay_steps] == steps
        assert side.decay_rebound


HISTORY = Schema(
    columns=(
        Column(name="x", kind="number"),
        Column(name="item", kind="id"),
        Column(name="user", kind="id"),
        Column(name="seen", kind="list", table="item"),
    )
)


def history_batch(**columns):
    lists = {"seen": (torch.tensor([9, 7, 8, 7]), torch.tensor([0, 3, 3]))}
    return Batch(torch.randn(3, 1), torch.tensor([[7, 1], [8, 1], [9, 2]]), lists, **columns)


def test_tables_may_differ_in_dim():
    features = model_of(HISTORY, "tables.dim=4", "tables.by_name.item.dim=6").features
    batch = history_batch()
    vectors = features.by_name(batch)
    assert [len(rows.T) for rows in vectors.values()] == [6, 4, 6]
    torch.testing.assert_close(vectors["seen"][2], vectors["item"][0])
    assert torch.equal(features.flat(batch), torch.cat([batch.numbers, *vectors.values()], 1))
    assert torch.equal(features(batch)[:, 1], torch.cat([vectors["user"], torch.zeros(3, 2)], 1))
    assert DCNv2(features, cross_layers=1, cross_rank=2, top=[3])(batch).shape == (3,)
    assert DLRM(features, bottom=[], top=[3])(batch).shape == (3,)
    with pytest.raises(InputError, match="'seen' is none of"):
        model_of(HISTORY, "tables.by_name.seen.dim=6")


def test_weighted_lists_and_vectors_are_features():
    weighted = Column(name="seen", kind="list", table="item", weight_separator=":")
    vector = Column(name="title.bert", kind="vector", dim=40)
    schema = Schema(columns=(*HISTORY.columns[:3], weighted, vector))
    weights, values = {"seen": torch.tensor([1.0, 2, -3, 4])}, torch.randn(3, 40)
    batch = history_batch(list_weights=weights, vectors=values, names=schema.batch_names)
    features, again = (Features(schema, TablesConfig(dim=4), 0) for _ in range(2))
    (seven, eight, nine), _, seen, title = features(batch).unbind(1)
    expected = [(nine + 2 * seven - 3 * eight) / 3**0.5, torch.zeros(4), 4 * seven]
    torch.testing.assert_close(seen, torch.stack(expected))
    (gradient,) = torch.autograd.grad(title[0, 0], [w for w in features.parameters() if w.numel()])
    torch.testing.assert_close(gradient[0], values[0] * (4 / 40) ** 0.5)
    assert torch.equal(again.flat(batch), features.flat(batch))
    assert features.flat(batch[:0]).shape == (0, features.width) == (0, 17)


def test_a_list_can_be_read_in_order_and_trained():
    features, batch = Features(HISTORY, TablesConfig(dim=4), 0), history_batch()
    optimizer = optim.SGD(features, lr=1.0)
    seven, eight, nine = features.by_name(batch, ["item"])["item"].detach()
    vectors, mask = features.sequence(batch, "seen")
    zero = torch.zeros(4)
    expected = torch.stack([nine, seven, eight, zero, zero, zero, seven, zero, zero])
    assert torch.equal(vectors, expected.view(3, 3, 4))
    assert mask.tolist() == [[True] * 3, [False] * 3, [True, False, False]]
    assert features.sequence(batch[:0], "seen")[0].shape == (0, 0, 4)

    vectors.sum().backward()
    optimizer.step()
    after = features.by_name(batch, ["item"])["item"]
    torch.testing.assert_close(after, torch.stack([seven - 2, eight - 1, nine - 1]))


def test_a_click_counts_for_each_id_of_its_rows_sequence():
    features = Features(HISTORY, TablesConfig(admit_after=3, click_weight=1), 0)
    features.sequence(history_batch(labels=torch.tensor([0.0, 1.0, 1.0])), "seen")
    assert features.tables["item"].keys().tolist() == [7]


def test_a_key_of_another_model_is_not_ignored_in_silence(caplog):
    model_of(HISTORY, "model.name=dcn", "model.cross_layers=5")
    assert not caplog.text
    model_of(HISTORY, "model.name=mmoe", "model.cross_layers=2", "model.top=256,128")
    assert caplog.messages == [f"model.{k} has no effect on mmoe" for k in ("cross_layers", "top")]


def test_a_stored_config_has_only_its_models_keys_and_warns_of_none(caplog):
    config = load_config(RankingConfig, [], ["model.name=esmm", "model.levels=3"])
    assert config_values(config)["model"].keys() == {"name", "options", "history_loss", "tower"}
    released = ["bottom=[64]", "top=[256,128]", "cross_layers=2", "cross_rank=64"]
    for name in "dlrm", "dcn":
        model_of(HISTORY, f"model.name={name}", *(f"model.{key}" for key in released))
    assert not caplog.text


@pytest.mark.parametrize(
    ("key", "name"), [("bottom=[8]", "dlrm"), ("levels=1", "ple"), ("experts=2", None)]
)
def test_a_key_that_only_one_model_has_chooses_it(key, name):
    default = load_config(RankingConfig, []).model.name
    assert load_config(RankingConfig, [], [f"model.{key}"]).model.name == (name or default)


def test_the_template_gives_the_config_that_it_was_written_from():
    settings = ["model.name=mmoe", "model.tower=256,128", "data.users.key=user"]
    config = load_config(RankingConfig, [], settings)
    again = load_config(RankingConfig, [Toml(commented_config(config, HISTORY), "init")])
    assert (config_values(again.model), again.data.users) == (
        config_values(config.model),
        config.data.users,
    )
