import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from embedloom.retrieval.tdm.beam_search import beam_search, first_level
from embedloom.retrieval.tdm.scanning import LeafScan
from embedloom.retrieval.tdm.tree import LeafSubset, Tree
from tests.retrieval.support import histories_of, leaves_under


@st.composite
def cases(draw):
    """A tree with gaps and shared slots, users' seen leaves, and scores with ties."""
    children, depth = draw(st.integers(2, 4)), draw(st.integers(1, 4))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    tree = Tree(
        children, depth, np.sort(random.integers(children**depth, size=draw(st.integers(1, 60))))
    )
    seen = [random.integers(tree.num_leaves, size=size).tolist() for size in (0, 5, 70)]
    scores = random.integers(draw(st.sampled_from([3, 1000])), size=(3, tree.num_nodes))
    return tree, seen, scores.astype(np.float32)


def run(tree, seen, scores, exclude, top, beam, **options):
    def score(height, nodes, visited):
        return torch.from_numpy(scores).gather(1, nodes.clamp(min=0)) + 7 * visited

    histories = histories_of(seen)
    found = beam_search(
        tree, score, histories, histories if exclude else None, top, beam, **options
    )
    return [
        [(leaf, value) for leaf, value in zip(*row, strict=True) if leaf >= 0]
        for row in zip(*found, strict=True)
    ]


def best(tree, nodes, seen, scores, exclude, most):
    under = {node: set(leaves_under(tree, node)) for node in nodes}
    scored = [
        (node, scores[node] + 7 * bool(under[node] & set(seen)))
        for node in sorted(nodes)
        if not (exclude and under[node] <= set(seen))
    ]
    return sorted(scored, key=lambda pair: -pair[1])[:most]


@given(case=cases(), exclude=st.booleans(), top=st.integers(1, 6), extra=st.integers(0, 3))
def test_matches_a_plain_beam_search(case, exclude, top, extra):
    tree, beam = case[0], top + extra
    level = next(
        (n for n in range(tree.depth) if tree.children**n >= beam * tree.children), tree.depth
    )
    for found, seen, scores in zip(run(*case, exclude, top, beam), *case[1:], strict=True):
        nodes = range(*tree.bounds[level : level + 2])
        for _ in range(tree.depth - level):
            kept = best(tree, nodes, seen, scores, exclude, beam)
            nodes = [
                child for node, _ in kept for child in range(*tree.child_starts[node : node + 2])
            ]
        expected = best(tree, nodes, seen, scores, exclude, top)
        assert found == [(node - tree.first_leaf, score) for node, score in expected]
        assert len(found) == min(top, tree.num_leaves - exclude * len(set(seen)))


@given(case=cases(), exclude=st.booleans(), top=st.integers(1, 70))
def test_a_beam_as_wide_as_the_tree_scores_every_item(case, exclude, top):
    tree = case[0]
    results = run(*case, exclude, top, beam=tree.num_leaves)
    for found, seen, scores in zip(results, *case[1:], strict=True):
        expected = best(tree, range(tree.first_leaf, tree.num_nodes), seen, scores, exclude, top)
        assert found == [(node - tree.first_leaf, score) for node, score in expected]


@given(case=cases(), exclude=st.booleans(), top=st.integers(1, 6), height=st.integers(1, 3))
def test_a_scan_scores_every_leaf_under_the_beam(case, exclude, top, height):
    tree, _, table = case
    passing = np.flatnonzero(table[0, tree.first_leaf :] % 3) if top % 2 else None
    items = torch.from_numpy(table[:, tree.first_leaf :].T.copy())
    scan = LeafScan(height, torch.eye(3), torch.full((3,), 7.0), items)
    allowed = None if passing is None else LeafSubset(tree, passing)
    results, level = (
        run(*case, exclude, top, top, scan=scan, allowed=allowed),
        first_level(tree, top),
    )
    for found, seen, scores in zip(results, *case[1:], strict=True):
        usable = {*(range(tree.num_leaves) if passing is None else passing)} - {*seen * exclude}
        nodes = range(*tree.bounds[level : level + 2])
        for above in range(tree.depth - level, -1, -1):
            nodes = [node for node in nodes if usable & {*leaves_under(tree, node)}]
            ranked = best(tree, nodes, seen, scores, False, None)
            if above:
                kept = ranked[:top] if above >= min(height, tree.depth - level) else ranked
                nodes = [n for node, _ in kept for n in range(*tree.child_starts[node : node + 2])]
        assert found == [(node - tree.first_leaf, score) for node, score in ranked[:top]]


@pytest.mark.parametrize(
    ("items", "children", "beam", "level"),
    [
        (5000, 2, 400, 10),
        (5000, 2, 512, 10),
        (5000, 2, 513, 11),
        (300, 2, 400, 9),
        (10**5, 10, 100, 3),
    ],
)
def test_starts_where_there_is_room_for_the_beams_children(items, children, beam, level):
    assert first_level(Tree.even(items, children), beam) == level
