import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import layer_norm, silu

from embedloom.retrieval.config import ScorerConfig
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.scorers import Candidates, build_scorer
from embedloom.retrieval.scorers.recurrent_kernels import scan
from tests.retrieval.support import histories_of, window_scores

LISTS = [[3, 1, 4, 1, 5, 9], [], [2], [6, 5, 3]]
WIDTH, FEATURES = 11, 3


@pytest.fixture(params=["hstu", "recurrent", "window"])
def scorer(request):
    return random_scorer(request.param)


def random_scorer(kind, attention=7):
    torch.manual_seed(0)
    config = ScorerConfig(
        scorer=kind,
        layers=2,
        times=True,
        hidden=13,
        windows=[1, 2, 3],
        attention=attention,
        top=[9, 5],
    )
    scorer = build_scorer(config, WIDTH, 0, FEATURES)
    for weight in scorer.parameters():
        nn.init.normal_(weight, std=0.4)
    for name, statistic in scorer.named_buffers():
        if "running" in name:
            statistic.uniform_(0.5, 1.5)
    return scorer.eval()


def encode(scorer, vectors, histories, features):
    return scorer.encode(vectors[histories.leaves.copy()], histories, features)


def train_scores(scorer, vectors, histories, features, levels):
    return scorer(vectors[histories.leaves.copy()], histories, features, levels)


def test_scan_and_its_gradients_match_a_loop():
    gates, values = (torch.rand(9, 11, requires_grad=True) for _ in range(2))
    bounds, states = np.array([0, 1, 6, 9]), []
    for event in range(9):
        before = 0 if event in bounds else states[-1]
        states.append((1 - gates[event]) * before + gates[event] * values[event])
    pull = torch.randn(9, 11)
    results = [
        (out, *torch.autograd.grad(out, (gates, values), pull))
        for out in (scan(gates, values, bounds), torch.stack(states))
    ]
    torch.testing.assert_close(*results)


def test_hstu_is_the_formula():
    scorer, lists = random_scorer("hstu"), [list(range(length)) for length in (30, 1, 9, 14)]
    bounds, vectors = np.cumsum([0, *map(len, lists)]), torch.randn(30, WIDTH)
    times = np.random.default_rng(0).choice([0, 1, 60, 90_000], bounds[-1]).cumsum() + 1.7e9
    now, features = times[bounds[1:] - 1] + 300, torch.randn(4, FEATURES)

    def bucket(gaps):
        return torch.tensor(2 * np.log2(1 + gaps.clip(min=0))).long()

    def plain(user):
        own, steps = times[bounds[user] : bounds[user + 1]], torch.arange(len(lists[user]))
        waits = scorer.waits[bucket(np.diff(own, append=now[user]))]
        states = scorer.first_norm(vectors[lists[user]]) + waits
        for block in scorer.blocks:
            normed = layer_norm(states, [WIDTH])
            query, key, value = silu(block.query_key_value(normed)).chunk(3, 1)
            bias = block.distance_bias[(steps[:, None] - steps).abs()]
            bias = bias + block.gap_bias[bucket(own[:, None] - own)]
            attended = silu(query @ key.T / 13**0.5 + bias).tril() @ value
            states = states + block.out(layer_norm(attended, [13]) * silu(block.gate(normed)))
        return scorer.last_norm(states[-1] + scorer.features(features[user]))

    histories = Histories.of(np.concatenate(lists), bounds, None, times, now)
    weights = [scorer.waits, *scorer.blocks.parameters()]
    results = [
        (users, *torch.autograd.grad(users[:, 0].sum(), weights))
        for users in (
            encode(scorer, vectors, histories, features),
            torch.stack([*map(plain, range(4))]),
        )
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("attention", [1, 7, 12])
def test_window_attention_is_the_formula(attention):
    scorer = random_scorer("window", attention)
    vectors, features = torch.randn(40, WIDTH), torch.randn(len(LISTS), FEATURES)
    nodes = torch.randint(40, (len(LISTS), 19))
    nodes[:, 2:12], nodes[:, 14:] = nodes[0, 2:12].clone(), nodes[0, 14:].clone()
    expected = torch.stack(
        [
            window_scores(scorer, vectors[history[::-1]], vectors[own], row)
            for history, own, row in zip(LISTS, nodes, features, strict=True)
        ]
    )
    users = encode(scorer, vectors, histories_of(LISTS), features)
    visited = torch.zeros(nodes.shape)
    levels = [
        Candidates(0, vectors[own[:, :2]], vectors[own[0, 2:]], visited)
        for own in nodes.split(12, 1)
    ]
    trained = torch.cat(train_scores(scorer, vectors, histories_of(LISTS), features, levels), 1)
    torch.testing.assert_close(trained, expected, rtol=1e-4, atol=1e-4)
    weights = list(scorer.parameters())
    gradients = (torch.autograd.grad(scores.sum(), weights) for scores in (trained, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        searched = scorer.for_search(users, vectors)(0, nodes, visited)
    torch.testing.assert_close(searched, expected, rtol=1e-4, atol=1e-4)


def test_in_training_no_score_tells_which_nodes_are_negatives():
    scorer, histories = random_scorer("window").train(), histories_of(LISTS)
    vectors, features = torch.randn(20, WIDTH), torch.randn(len(LISTS), FEATURES)

    def positives(negatives):
        level = Candidates(0, vectors[10:14, None], negatives, None)
        return scorer(vectors[histories.leaves], histories, features, [level])[0][:, 0]

    torch.testing.assert_close(positives(vectors[14:17]), positives(9 * vectors[17:]))


@pytest.mark.parametrize("height", [0, 3, 30])
@torch.no_grad()
def test_search_gives_the_scores_of_training(scorer, height):
    vectors, features = torch.randn(40, WIDTH), torch.randn(len(LISTS), FEATURES)
    own, shared = torch.randint(40, (len(LISTS), 2)), torch.randint(40, (33,))
    visited = (torch.rand(len(LISTS), 35) < 0.3).float()
    users = encode(scorer, vectors, histories_of(LISTS), features)
    level = Candidates(height, vectors[own], vectors[shared], visited)
    (expected,) = train_scores(scorer, vectors, histories_of(LISTS), features, [level])
    nodes = torch.cat([own, shared.expand(len(LISTS), -1)], 1)
    found = scorer.for_search(users, vectors)(height, nodes, visited)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_row_sees_neither_later_events_nor_other_users(scorer):
    vectors, features = torch.randn(10, WIDTH), torch.randn(6, FEATURES)
    leaves, starts, stops = np.array([3, 1, 4, 2, 6]), [0, 0, 0, 3, 3, 3], [0, 1, 3, 3, 4, 5]
    together = encode(
        scorer, vectors, Histories(leaves, np.array(starts), np.array(stops)), features
    )
    for row, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        alone = encode(scorer, vectors, histories_of([leaves[start:stop]]), features[row : row + 1])
        torch.testing.assert_close(together[row], alone[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("longest", [0, 2, 8])
@torch.no_grad()
def test_rows_that_share_their_events_get_the_scores_of_a_search(scorer, longest):
    vectors, stops = torch.randn(10, WIDTH), np.arange(longest + 1)
    histories = Histories(np.arange(longest), 0 * stops, stops)
    features, nodes = torch.randn(len(stops), FEATURES), torch.arange(3).repeat(len(stops), 1)
    level = Candidates(0, vectors[nodes[:, :1]], vectors[1:3], torch.zeros(nodes.shape))
    (trained,) = train_scores(scorer, vectors, histories, features, [level])
    score = scorer.for_search(encode(scorer, vectors, histories, features), vectors)
    torch.testing.assert_close(trained, score(0, nodes, level.visited), rtol=1e-4, atol=1e-4)
