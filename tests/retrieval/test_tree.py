import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from embedloom.errors import InputError
from embedloom.retrieval.catalogue import Catalogue, node_attributes
from embedloom.retrieval.inputs import NO_COLUMNS
from embedloom.retrieval.tdm.clustering import cluster, cooccurrence_vectors
from embedloom.retrieval.tdm.tree import Tree
from tests.retrieval.support import histories_of, leaves_under


@given(leaves=st.integers(1, 150), children=st.integers(2, 20))
def test_even_trees_are_balanced_and_follow_the_codes(leaves, children):
    tree = Tree.even(leaves, children)
    assert children**tree.depth >= leaves
    assert tree.depth == 1 or children ** (tree.depth - 1) < leaves
    under = [leaves_under(tree, node) for node in range(tree.num_nodes)]
    assert under == [
        list(range(*pair)) for pair in zip(tree.leaf_starts, tree.leaf_stops, strict=True)
    ]
    assert under[0] == list(range(leaves))
    assert tree.sums(np.arange(leaves)).tolist() == list(map(sum, under))
    assert len(set(tree.codes)) == tree.num_nodes
    for node in range(tree.first_leaf):
        codes = tree.codes[tree.child_starts[node] : tree.child_starts[node + 1]]
        assert ((codes - 1) // children == tree.codes[node]).all()
    for level in range(tree.depth + 1):
        assert np.ptp(list(map(len, under[tree.level(level)]))) <= 1
        above = tree.ancestors(np.arange(leaves), level)
        assert all(leaf in under[node] for leaf, node in enumerate(above))


@given(
    count=st.integers(1, 90), children=st.integers(2, 7), dim=st.integers(1, 11), ties=st.booleans()
)
def test_clustering_places_every_item_once(count, children, dim, ties):
    vectors = np.random.default_rng(count).standard_normal((count, dim))
    _, order = cluster(np.sign(vectors) if ties else vectors, children, seed=0)
    assert sorted(order) == list(range(count))


@pytest.mark.parametrize(("children", "level"), [(2, 3), (3, 2), (9, 1)])
def test_clustering_finds_planted_groups(children, level):
    random, groups = np.random.default_rng(0), children**level
    labels = random.permutation(np.arange(groups * 30) % groups)
    vectors = labels[:, None] * random.standard_normal(10) + random.normal(
        0, 0.05, (len(labels), 10)
    )
    tree, order = cluster(vectors, children, seed=0)
    for node in range(*tree.bounds[level : level + 2]):
        assert len(set(labels[order[leaves_under(tree, node)]])) == 1


def test_a_large_catalogue_keeps_its_clumps_together():
    random, count = np.random.default_rng(0), 2**16
    labels = random.integers(200, size=count)
    vectors = random.standard_normal((200, 48))[labels] + random.standard_normal((count, 48))
    nodes = np.sort(labels[cluster(vectors, 2, seed=0)[1]].reshape(-1, 32))
    assert (nodes == nodes[:, 16:17]).mean() > 0.9


def test_clustering_follows_the_seed_and_not_the_threads():
    vectors, threads = np.random.default_rng(0).standard_normal((500, 8)), torch.get_num_threads()
    try:
        orders = []
        for count, seed in (1, 0), (3, 0), (1, 1):
            torch.set_num_threads(count)
            orders.append(cluster(vectors, 2, seed)[1].tolist())
    finally:
        torch.set_num_threads(threads)
    assert orders[0] == orders[1] != orders[2]


@given(seed=st.integers(0, 99), leaves=st.integers(1, 60), children=st.integers(2, 4))
def test_a_growing_tree_stays_balanced(seed, leaves, children):
    random, tree = np.random.default_rng(seed), Tree.even(leaves, children)
    for _ in range(6):
        crowd = np.repeat(random.choice(tree.slots), random.integers(1, 40))
        tree = Tree(children, tree.depth, np.sort(np.append(tree.slots, crowd))).balanced()
        assert np.diff(tree.child_starts).max() <= 2 * children
        assert children ** (tree.depth - 1) < max(2, tree.num_leaves) <= children**tree.depth
        assert (np.diff(tree.slots) >= 0).all()
        assert tree.slots[-1] < children**tree.depth


def test_balancing_moves_only_the_leaves_near_a_crowd():
    even = Tree.even(3000, 2)
    crowded = Tree(2, even.depth, np.sort(np.append(even.slots, [even.slots[1500]] * 9)))
    assert 0 < (crowded.balanced().slots != crowded.slots).sum() < 40


def test_clustering_refuses_diverged_vectors():
    with pytest.raises(InputError, match="not finite"):
        cluster(np.array([[0.0], [np.nan], [1.0]]), 2, seed=0)


def test_items_that_occur_together_get_close_vectors():
    random = np.random.default_rng(0)
    lists = [(random.integers(10, size=8) + 10 * (user % 3)).tolist() for user in range(90)]
    vectors = cooccurrence_vectors(
        [histories_of(lists)], np.bincount(np.ravel(lists), minlength=31), dim=2, seed=0
    )
    similarity, group = (vectors @ vectors.T)[:30, :30], np.arange(30) // 10
    same = group[:, None] == group
    assert similarity[same].min() > similarity[~same].max()
    assert not vectors[30].any()


def test_inner_nodes_take_modes_and_means():
    attributes = {
        "kind": pa.array(["b", "a", None, None, "c", "c", "a", "c"]),
        "price": pa.array([1, 3, None, None, 2, None, 4, 6], pa.float32()),
    }
    keys = np.arange(8)
    found = node_attributes(
        Catalogue(Tree.even(8, 2), keys, pa.array(keys), NO_COLUMNS, attributes)
    )
    assert found["kind"].to_pylist()[:7] == ["c", "a", "c", "a", None, "c", "a"]
    assert found["price"].to_pylist()[:7] == pytest.approx([3.2, 2, 4, 2, None, 2, 5])
    assert all(found[name][7:].equals(column) for name, column in attributes.items())
