from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from embedloom.retrieval.config import LossConfig
from embedloom.retrieval.datasets import TrainingSet
from embedloom.retrieval.sampler import NegativeSampler
from embedloom.retrieval.task import _binary_loss, _softmax_loss
from embedloom.retrieval.tdm.tree import Tree
from tests.retrieval.support import histories_of, leaves_under, split_lists


def rows_of(batch):
    histories = batch.histories
    spans = zip(histories.starts, histories.stops, batch.targets, strict=True)
    return [(histories.leaves[start:stop].tolist(), target) for start, stop, target in spans]


def all_rows(source, size, **options):
    with source.batches(size, **options) as batches:
        return [rows_of(batch) for batch in batches]


@given(
    lengths=st.lists(st.integers(0, 25), min_size=1, max_size=6).filter(any),
    piece=st.integers(1, 6),
    size=st.integers(1, 20),
)
def test_every_event_is_a_target_once_with_the_events_just_before_it(lengths, piece, size):
    lists = [list(range(100 * user, 100 * user + length)) for user, length in enumerate(lengths)]
    source = TrainingSet(split_lists(lists, range(600))[0], history=7, piece=piece)
    batches = all_rows(source, size, epoch=1)
    rows = [row for batch in batches for row in batch]
    assert sorted(target for _, target in rows) == [event for events in lists for event in events]
    assert all(len(batch) == size for batch in batches[:-1])
    for history, target in rows:
        assert history == list(range(target - len(history), target))
        assert min(target % 100, 8 - piece) <= len(history) <= min(target % 100, 7)

    assert all_rows(source, size, epoch=1, start=1) == batches[1:]
    halves = [
        all_rows(source, size, epoch=1, share=share)
        for share in (lambda rows: (0, rows // 2), lambda rows: (rows // 2, rows))
    ]
    assert [first + second for first, second in zip(*halves, strict=True)] == batches


@pytest.mark.parametrize(
    ("holdout", "trained", "targets"),
    [(0, [1, 2, 3, 4, 5, 6], []), (1, [1, 2, 5], [3, 4, -1]), (2, [1], [2, 5])],
)
def test_held_out_events_are_not_trained_on(holdout, trained, targets):
    lists = [[1, 99, 2, 3], [4], [5, 6 if holdout == 0 else 99]]
    training, found = split_lists(lists, range(7), holdout)
    [users] = training
    assert (users.leaves.tolist(), found.leaves.tolist()) == (trained, targets)


def test_validation_events_are_left_out_and_reordering_stays_within_a_user():
    lists = [list(range(10 * user, 10 * user + 6)) for user in range(40)]
    events = split_lists(lists, range(400))[0]
    chosen = events.last_events(10, seed=0)
    assert chosen.leaves.tolist() == [lists[user][-1] for user in chosen.users]
    [rows] = all_rows(TrainingSet(events.without(chosen), 9, 8, reordered=0.5), 1000)
    assert sorted([*(target for _, target in rows), *chosen.leaves]) == np.ravel(lists).tolist()
    assert all({event // 10 for event in history} <= {target // 10} for history, target in rows)
    assert not any(target in history for history, target in rows)
    in_order = [history == sorted(history) for history, _ in rows if len(history) == 4]
    assert 10 < sum(in_order) < 32


@given(seed=st.integers(0, 999), leaves=st.integers(1, 70), children=st.integers(2, 4))
def test_draws_hold_the_ancestors_and_distinct_nodes_of_their_level(seed, leaves, children):
    random, tree = np.random.default_rng(seed), Tree.even(leaves, children)
    source = TrainingSet(split_lists([random.integers(leaves, size=9)] * 2, range(leaves))[0], 6, 4)
    with source.batches(18) as batches:
        batch = next(batches)
    config = LossConfig(negatives=[9, 5, 3], level_share=0.5)
    draws = NegativeSampler(tree, random.zipf(1.5, leaves), config).draw(
        batch.histories, batch.targets, seed
    )
    assert draws[0].level == tree.depth
    assert len({draw.level for draw in draws} - {0}) == len(draws) == 1 + tree.depth // 2
    for draw in draws:
        level, negatives = range(*tree.bounds[draw.level : draw.level + 2]), draw.negatives.tolist()
        wanted = config.negatives[min(tree.depth - draw.level, 2)]
        assert len(set(negatives)) == len(negatives) == min(wanted, len(level))
        accidental_hits = dict(zip(*draw.accidental_hits, strict=True))
        for row, (history, target) in enumerate(rows_of(batch)):
            nodes = [draw.positives[row], *negatives]
            assert set(nodes) <= set(level)
            assert target in leaves_under(tree, nodes[0])
            assert accidental_hits.get(row) == (
                nodes.index(nodes[0], 1) if nodes[0] in negatives else None
            )
            visited = [bool(set(history) & set(leaves_under(tree, node))) for node in nodes]
            assert draw.visited[row].tolist() == visited


def test_negatives_are_drawn_with_their_stated_chances():
    counts = np.array([500, 90, 20, 9, 4, 1, 0, 0])
    sampler, drawn, stated = (
        NegativeSampler(Tree.even(8, 8), counts, LossConfig(negatives=[3])),
        Counter(),
        {},
    )
    for seed in range(600):
        (draw,) = sampler.draw(histories_of([[]]), np.array([0]), seed)
        drawn.update(draw.negatives.tolist())
        stated |= dict(zip(draw.negatives.tolist(), np.exp(draw.log_probs), strict=True))
    assert {node: count / 600 for node, count in drawn.items()} == pytest.approx(stated, abs=0.07)
    assert stated[1] == 1 > stated[3] > stated[8] > 0


def test_with_every_node_as_a_negative_the_losses_are_the_full_ones():
    targets, scores = np.array([4, 0, 4]), torch.randn(3, 5, requires_grad=True)
    sampler = NegativeSampler(Tree.even(5, 5), np.arange(5), LossConfig(negatives=[5]))
    (draw,) = sampler.draw(histories_of([[], [], []]), targets, seed=0)
    labels, functional = torch.from_numpy(targets), torch.nn.functional
    full = {
        _softmax_loss: functional.cross_entropy(scores, labels, reduction="sum"),
        _binary_loss: functional.binary_cross_entropy_with_logits(
            scores - np.log(5), torch.eye(5)[labels], reduction="sum"
        ),
    }
    for loss, expected in full.items():
        found = loss(torch.cat([scores.gather(1, labels[:, None]), scores], 1), draw)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x, scores) for x in (found, expected)))
