"""Two ideas from the papers that followed TDM, each against the plain training.

    python -m benchmarks.retrieval_ideas [beauty|ml-1m] [--only NAME]

Every figure is on the second-last item. A variant takes the place of the task of `tree fit`.
"""

import argparse
import tempfile
import time
from unittest import mock

import numpy as np
import torch

from benchmarks.quality import data_folder
from benchmarks.retrieval import CUTOFFS, DATA_SETS, SEEN, show
from embedloom.retrieval import stages
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.scorers import Candidates
from embedloom.retrieval.search import beam_search
from embedloom.retrieval.task import INNER_WEIGHT, TreeTask, _softmax_loss

BEAM = 400


class Ancestors(TreeTask):
    """JTM: at each level, the history is its items' ancestors on that level."""

    def _users(self, histories, level, vectors_of):
        nodes = self.model.catalogue.tree.ancestors(histories.leaves, level)
        return self.model.head.scorer.encode(vectors_of(nodes), histories, None)

    def loss(self, model, batch):
        def vectors_of(nodes):
            return model._vectors_of([nodes])[0]

        total, depth = 0, model.catalogue.tree.depth
        for draw in self._sampler.draw(batch.histories, batch.targets, batch.seed):
            own, shared = model._vectors_of([draw.positives, draw.negatives])
            level = Candidates(depth - draw.level, own[:, None], shared, torch.tensor(draw.visited))
            (scores,) = model.head.scorer(
                self._users(batch.histories, draw.level, vectors_of), [level]
            )
            total += _softmax_loss(scores, draw) * (INNER_WEIGHT if level.height else 1)
        return total

    def measure(self, model, batch, metrics):
        vectors, tree = model.all_vectors(), model.catalogue.tree
        recent = batch.histories.latest(SEEN)

        def score(height, nodes, visited):
            users = self._users(recent, tree.depth - height, vectors.__getitem__)
            return model.head.scorer.for_search(users, vectors)(height, nodes, visited)

        metrics.add(
            beam_search(tree, score, recent, recent, max(CUTOFFS), BEAM).leaves, batch.targets
        )


class BeamNegatives(TreeTask):
    """OTM's negatives: some rows also tell their path from the nodes that their beam scores."""

    ROWS = 64

    def loss(self, model, batch):
        rows = np.sort(np.random.default_rng(batch.seed).permutation(len(batch))[: self.ROWS])
        whole, scorer, tree = batch.histories, model.head.scorer, model.catalogue.tree
        histories = Histories(whole.leaves, whole.starts[rows], whole.stops[rows]).latest(SEEN)
        vectors = model.all_vectors()
        users = scorer.encode(vectors[histories.leaves + tree.first_leaf], histories, None)
        search, extra = scorer.for_search(users.detach(), vectors.detach()), []

        def score(height, nodes, visited):
            level = tree.depth - height
            own = torch.from_numpy(tree.ancestors(batch.targets[rows], level))[:, None]
            above = tree.ancestors(histories.leaves, level)
            spans = zip(own[:, 0].tolist(), histories.starts, histories.stops, strict=True)
            been = torch.tensor([[float(node in above[start:stop])] for node, start, stop in spans])
            columns = torch.cat([own, nodes.clamp(min=0)], 1)
            level = Candidates(
                height,
                torch.nn.functional.embedding(columns, vectors),
                vectors[:0],
                torch.cat([been, visited], 1),
            )
            (scores,) = scorer(users, [level])
            idle = torch.nn.functional.pad((nodes < 0) | (nodes == own), (1, 0))
            losses = -scores.masked_fill(idle, -torch.inf).log_softmax(1)[:, 0]
            extra.append(losses.sum() * (INNER_WEIGHT if height else 1))
            with torch.no_grad():
                return search(height, nodes, visited)

        beam_search(tree, score, histories, None, 1, BEAM)
        return super().loss(model, batch) + sum(extra)


VARIANTS = {
    "plain": (TreeTask, []),
    "ancestors": (Ancestors, []),
    "beam-negatives": (BeamNegatives, []),
    "more-negatives": (TreeTask, ["loss.negatives=[2048,96]"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", nargs="?", choices=DATA_SETS, default="beauty")
    parser.add_argument("--only", choices=VARIANTS)
    options = parser.parse_args()
    path = data_folder() / DATA_SETS[options.data]
    print(f"{options.data}: hit rate at {CUTOFFS} on the second-last item")
    for name in [options.only] if options.only else VARIANTS:
        task, settings = VARIANTS[name]
        with tempfile.TemporaryDirectory() as run, mock.patch.object(stages, "TreeTask", task):
            started = time.process_time()
            result = stages.fit(path, run, overrides=["data.holdout=2", *settings])
            show(name, result["hit_rate"].values(), f"{time.process_time() - started:.0f} CPU-s")


if __name__ == "__main__":
    main()
