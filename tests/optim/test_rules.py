import pytest
import torch
from torch.testing import assert_close

import embedloom as el
from tests.oracle import RULES, Oracle, assert_holds, assert_same_bits, contents, ftrl, some_ids

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
DECAY = {"weight_decay": 0.1}


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        ("SGD", "SGD", {}),
        ("SGD", "SGD", DECAY),
        ("Adagrad", "Adagrad", {"eps": 1e-6, "lr_decay": 0.1, "initial_accumulator_value": 0.2}),
        ("Adagrad", "Adagrad", {"eps": 1e-6, **DECAY}),
        ("Adam", "SparseAdam", {"betas": (0.8, 0.9)}),
        ("AdamW", "AdamW", {"eps": 1e-12, **DECAY}),
    ],
)
def test_against_torchs_optimizer_under_its_scheduler(ours, theirs, settings):
    touch_all = "weight_decay" in settings  # Only then is lazy decay the same as torch's.
    plain = torch.nn.Embedding(20, 5, sparse=not touch_all)
    table = el.Embedding(5, name="t")
    table.assign(torch.arange(20), plain.weight)
    ids, targets = torch.randint(20, (8, 12)), torch.randn(32, 5)
    for module, optimizer in (
        (plain, getattr(torch.optim, theirs)(plain.parameters(), lr=0.1, **settings)),
        (table, getattr(el.optim, ours)(table, lr=0.1, **settings)),
    ):
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        for batch in ids:
            batch = torch.cat([batch, torch.arange(20 * touch_all)])
            optimizer.zero_grad()
            (module(batch) - targets[: len(batch)]).square().sum().backward()
            optimizer.step()
            schedule.step()
    assert_close(contents(table)[1], plain.weight)


def test_ftrl_drives_weights_to_zero():
    table, oracle = el.Embedding(9, name="t"), Oracle(9, "t")
    optimizer = el.optim.FTRL(table, lr=0.1, l1=0.8, l2=0.3)
    for _ in range(3):
        ids, gradient = some_ids(20), torch.randn(20, 9)
        table(ids).backward(gradient)
        oracle(ids).backward(gradient)
        optimizer.step()
        oracle.step(ftrl, 0.1, l1=0.8, l2=0.3)
    assert_holds(table, oracle)
    assert 0.1 < (contents(table)[1] == 0).float().mean() < 0.9


def test_groups_have_their_own_settings_and_a_step_consumes_the_gradient():
    tables = el.EmbeddingCollection(["a", "b"], 1, init=el.init.Constant(0))
    optimizer = el.optim.SGD([{"params": tables["a"], "lr": 2}, {"params": tables["b"]}], lr=3)
    ids = torch.tensor([[5, 5]])
    tables(ids).sum().backward()
    optimizer.step()
    optimizer.step()
    assert tables(ids).flatten().tolist() == [-2, -3]


@pytest.mark.parametrize("optimizer_first", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_state_dicts_round_trip(rule, optimizer_first):
    def make(lr):
        table = el.Embedding(3, name="t", admit_after=2, max_keys=25, dtype=torch.bfloat16)
        return table, getattr(el.optim, rule)(table, lr=lr)

    def train(table, optimizer, batches):
        for ids in batches:
            table(ids).sin().sum().backward()
            optimizer.step()

    first, second, batches = make(0.1), make(0.5), some_ids(10, 20)
    train(*first, batches[:5])
    train(*second, batches[:2] + 1)
    for source, target in list(zip(first, second, strict=True))[:: -1 if optimizer_first else 1]:
        target.load_state_dict(source.state_dict())
    train(*first, batches[5:])
    train(*second, batches[5:])
    assert_same_bits(first[0], second[0])
