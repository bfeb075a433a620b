"""Beam search on the device finds what the CPU's does, which is held against a plain one."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from embedloom.retrieval import search as searching
from embedloom.retrieval.search import search
from embedloom.retrieval.tdm.beam_search import beam_search
from embedloom.retrieval.tdm.scanning import LeafScan
from embedloom.retrieval.tdm.tree import LeafSubset, Tree
from tests.gpu.simulator import watch
from tests.retrieval.support import histories_of
from tests.retrieval.test_scorers import FEATURES, LISTS, WIDTH, random_scorer
from tests.retrieval.test_search import cases


@settings(max_examples=20)
@given(case=cases(), exclude=st.booleans(), top=st.integers(1, 6), height=st.integers(0, 3))
def test_gaps_ties_and_exclusions(device, case, exclude, top, height):
    tree, seen, scores = case
    histories = histories_of(seen)

    def run(where):
        table = torch.from_numpy(scores).to(where)

        def score(height, nodes, visited):
            return table.gather(1, nodes.clamp(min=0)) + 7 * visited

        excluded = histories if exclude else None
        items = torch.from_numpy(scores[:, tree.first_leaf :].T)
        scan = LeafScan(height, torch.eye(3), torch.full((3,), 7.0), items) if height else None
        return beam_search(tree, score, histories, excluded, top, top + 1, table.device, None, scan)

    np.testing.assert_equal(run(device), run("cpu"))


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("beam", [4, None])
@pytest.mark.parametrize("kind", ["recurrent", "window"])
@torch.no_grad()
def test_scorers_search_with_one_wait_for_the_users_that_fit(
    device, kind, beam, every, monkeypatch
):
    scorer, tree, histories = random_scorer(kind), Tree.even(40, 2), histories_of(LISTS)
    vectors, features = torch.randn(tree.num_nodes, WIDTH), torch.randn(len(LISTS), FEATURES)

    def run(scorer, vectors, features):
        allowed = LeafSubset(tree, np.arange(0, 40, every)) if every > 1 else None
        options = {"excluded": histories, "top": 3, "beam": beam, "allowed": allowed}
        return search(scorer, tree, vectors, histories, features, **options)

    expected = run(scorer, vectors, features)
    moved = copy.deepcopy(scorer).to(device), vectors.to(device), features.to(device)
    monkeypatch.setattr(
        searching, "_GPU_FLOATS_AT_ONCE", 2 * scorer.floats_per_user(8 if beam else 40)
    )
    with watch() as traffic:
        found = run(*moved)
    np.testing.assert_equal(found.leaves, expected.leaves)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-4, atol=1e-4)
    assert traffic.waits <= 2, traffic
