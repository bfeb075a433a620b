"""How fast a tree is made and searched.

    python -m benchmarks.retrieval_speed window   # against the same weights, scored in plain torch
    python -m benchmarks.retrieval_speed scale    # 10,000 items against 1,000,000

Weights are random, which changes no amount of work. Our side is `Retriever.retrieve_batch` on an
export, from lists of ids to lists of ids.
"""

import argparse
import resource
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import torch

from embedloom.retrieval import Retriever
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.export import TreeExport
from embedloom.retrieval.inputs import NO_COLUMNS
from embedloom.retrieval.model import ScoringModel
from embedloom.retrieval.tdm.clustering import cluster

TOP, BEAM, REPEATS = 200, 400, 5
WINDOW = RetrievalConfig(model={"scorer": "window", "top": [256, 128, 64, 32]}, tables={"dim": 48})


def synthetic_vectors(items, dim):
    """A thousand overlapping clumps, made in place."""
    random = np.random.default_rng(0)
    vectors = random.standard_normal((items, dim), np.float32)
    centres = random.standard_normal((1000, dim), np.float32)
    for start in range(0, items, 10_000):
        part = vectors[start : start + 10_000]
        part += centres[random.integers(1000, size=len(part))]
    return vectors


def export(folder, config, tree, order, vectors):
    """Item i has the id i. An inner node gets the mean of its leaves."""
    nodes = tree.sums(vectors[order, : config.tables.dim])
    nodes /= (tree.leaf_stops - tree.leaf_starts)[:, None]
    head = ScoringModel(config, NO_COLUMNS, NO_COLUMNS).eval()
    for name, statistic in head.named_buffers():
        if name.endswith("running_var"):
            statistic.fill_(0.1)  # or each layer shrinks the scores, until any two look equal
    weights = SimpleNamespace(id="0" * 16, sources={}, dense=head.state_dict)
    catalogue = Catalogue(tree, order, pa.array(order), NO_COLUMNS, {})
    TreeExport(config, catalogue, NO_COLUMNS, nodes, order[:0], weights).write(folder)
    return head.scorer, torch.from_numpy(nodes)


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def their_scores(scorer, pooling, history, nodes):
    """A row for each pair of a user and a node: [pairs, events, width] and [pairs, width]."""
    queries = nodes[:, None].expand_as(history)
    units = scorer.hidden_slope(scorer.hidden(torch.cat([history, history * queries, queries], 2)))
    weighted = history * scorer.weight_slope(scorer.weight(units))
    values = torch.cat([(pooling @ weighted).flatten(1), nodes], 1)
    for layer, norm in zip(scorer.layers, scorer.norms, strict=True):
        values = norm(layer(values)).relu_()
    return scorer.output(values)[:, 0]


@torch.inference_mode()
def their_search(scorer, tree, vectors, histories, pairs_at_once):
    """For a complete binary tree, where a node's number is its code. Gives leaves and scores."""
    sizes = torch.tensor(scorer.windows)
    pooling = (torch.eye(len(sizes)) / sizes).repeat_interleave(sizes, 1)
    events = vectors[histories.flip(1) + tree.first_leaf]
    first = int(np.ceil(np.log2(2 * BEAM)))
    nodes = torch.arange(2**first - 1, 2 ** (first + 1) - 1).expand(len(events), -1)
    for level in range(first, tree.depth + 1):
        users = torch.arange(len(events)).repeat_interleave(nodes.shape[1])
        parts = zip(users.split(pairs_at_once), nodes.flatten().split(pairs_at_once), strict=True)
        scores = torch.cat(
            [
                their_scores(scorer, pooling, events.index_select(0, u), vectors.index_select(0, n))
                for u, n in parts
            ]
        )
        scores, places = scores.view(nodes.shape).topk(TOP if level == tree.depth else BEAM)
        kept = nodes.gather(1, places)
        nodes = torch.cat([2 * kept + 1, 2 * kept + 2], 1)
    return kept - tree.first_leaf, scores


def window(folder):
    items = synthetic_vectors(2**14, 48)
    tree, order = cluster(items, 2, seed=0)
    scorer, vectors = export(folder, WINDOW, tree, order, items)
    leaves = torch.randint(len(items), (64, 50), generator=torch.Generator().manual_seed(0))
    histories, retriever, few = order[leaves].tolist(), Retriever(folder), leaves[:4]

    ours = retriever.retrieve_batch(histories[:8])
    found, scores = their_search(scorer, tree, vectors, leaves[:8], 256)
    shared = [
        len({*row.ids} & {*own}) for row, own in zip(ours, order[found].tolist(), strict=True)
    ]
    gap = (scores - torch.tensor([row.scores for row in ours])).abs().max()
    print(f"the same items: {sum(shared)} of {8 * TOP}; scores differ by at most {gap:.1e}")

    # TorchEasyRec scores a whole batch of users at once. Smaller pieces stay in the cache.
    sizes = {"4 users": 4096, "2 users": 2048, "1 user": 1024}
    sizes |= {f"{size} nodes": size for size in (256, 128, 64)}
    rates = {name: [] for name in ["Embedloom", *sizes]}
    for _ in range(REPEATS):
        rates["Embedloom"].append(len(histories) / seconds(retriever.retrieve_batch, histories))
        for name, size in sizes.items():
            batches = few.split(max(1, size // 1024))
            took = sum(seconds(their_search, scorer, tree, vectors, part, size) for part in batches)
            rates[name].append(len(few) / took)
    own = statistics.median(rates.pop("Embedloom"))
    print(f"users/s, median of {REPEATS}\n  Embedloom{own:37.1f}")
    for name, rate in zip(rates, map(statistics.median, rates.values()), strict=True):
        print(f"  plain torch, {name + ' at once':25}{rate:8.1f}   {own / rate:.1f}x")


def scale(folder):
    cluster(synthetic_vectors(100, 64), 2, seed=0)  # compiles
    made = {}
    for count in 10_000, 1_000_000:
        vectors, started = synthetic_vectors(count, 64), time.perf_counter()
        made[count] = *cluster(vectors, 2, seed=0), vectors
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        took = time.perf_counter() - started
        print(f"clustering {count:,} items: {took:.1f} s, {peak:.2f} GB for the whole process")

    # Short histories, so that reading them does not hide the search.
    for config, users in (RetrievalConfig(), 4096), (WINDOW, 32):
        works = []
        for count, parts in made.items():
            export(folder / config.model.scorer / str(count), config, *parts)
            histories = np.random.default_rng(0).integers(count, size=(users, 10)).tolist()
            works.append(
                (Retriever(folder / config.model.scorer / str(count)).retrieve_batch, histories)
            )
        times = [[seconds(*work) / users for work in works] for _ in range(REPEATS + 1)]
        small, large = 1e3 * np.median(times[1:], axis=0)
        print(
            f"{config.model.scorer}: {small:.3f} and {large:.3f} ms per user, {large / small:.2f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=["window", "scale"])
    part = {"window": window, "scale": scale}[parser.parse_args().part]
    with tempfile.TemporaryDirectory() as folder:
        part(Path(folder) / "export")


if __name__ == "__main__":
    main()
