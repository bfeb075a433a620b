"""A small world whose next item is easy to learn, and plain versions of what is tested."""

import numpy as np
import pyarrow as pa
import torch

from embedloom.retrieval.datasets import split
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.inputs import InteractionsConfig, read_interactions

GROUPS, GROUP_SIZE, USERS = 4, 10, 120
ITEMS = [f"g{group}-{place}" for group in range(GROUPS) for place in range(GROUP_SIZE)]
SMALL = ["tables.dim=12", "model.hidden=20", "train.batch_size=96", "loss.negatives=[16,4]"]
SMALL += ["model.layers=2", "model.dropout=0.2", "train.reordered=0"]
SMALL_WINDOW = ["model.scorer=window", "model.windows=[1,2]", "model.top=[16,8]", "tables.dim=8"]


def sequences(users=USERS, seed=0):
    """Each user walks along one group of items."""
    random = np.random.default_rng(seed)
    walks = {}
    for user in range(users):
        first, length = random.integers(GROUP_SIZE), random.integers(3, 9)
        places = (first + np.arange(length)) % GROUP_SIZE
        walks[f"u{user}"] = [f"g{user % GROUPS}-{place}" for place in places]
    return walks


def write_log(path, walks=None):
    """The rows are shuffled, so that only the time gives the order."""
    rows = [
        f"{user},{item},{1_700_000_000 + 60 * step}"
        for user, items in (walks or sequences()).items()
        for step, item in enumerate(items)
    ]
    np.random.default_rng(1).shuffle(rows)
    path.write_text("\n".join(["user_id,item_id,timestamp", *rows]) + "\n")
    return path


def write_items(path):
    rows = [
        f"{item},{item[:2]},{10 * int(item[1]) + 0.5},{'new|' * (number % 2)}t{number % 3}"
        for number, item in enumerate(ITEMS)
    ]
    path.write_text("\n".join(["item_id,category,price,tags", *rows]) + "\n")
    return path


def write_users(path):
    rows = [f"u{user},city{user % GROUPS},{20 + user % 7 + 0.5}" for user in range(USERS)]
    path.write_text("\n".join(["user_id,city,age", *rows]) + "\n")
    return path


def sets(*settings):
    return [word for setting in settings for word in ("--set", setting)]


def histories_of(lists):
    bounds = np.cumsum([0, *map(len, lists)])
    leaves = pa.array(lists, pa.list_(pa.int64())).flatten().to_numpy()
    return Histories.of(leaves, bounds, None)


def split_lists(lists, keys, holdout=0):
    """The training events and the targets of users with these items. Leaf i has `keys[i]`."""
    rows = [(user, int(item)) for user, items in enumerate(lists) for item in items]
    log = pa.table(list(zip(*rows, strict=True)), names=["user", "item"])
    events = read_interactions(log, InteractionsConfig(time="none")).events
    return split(events, np.asarray(keys), holdout)


def leaves_under(tree, node):
    if node >= tree.first_leaf:
        return [node - tree.first_leaf]
    children = range(tree.child_starts[node], tree.child_starts[node + 1])
    return [leaf for child in children for leaf in leaves_under(tree, child)]


def window_scores(scorer, history, nodes, features):
    """TDM's formula for one user, term by term. `history` is newest first."""
    inputs = []
    for node in nodes:
        windows, start = [], 0
        for size in scorer.windows:
            weighted = [
                event
                * scorer.weight_slope(
                    scorer.weight(
                        scorer.hidden_slope(scorer.hidden(torch.cat([event, event * node, node])))
                    )
                )
                for event in history[start : start + size]
            ]
            windows.append(torch.stack(weighted).mean(0) if weighted else torch.zeros_like(node))
            start += size
        inputs.append(torch.cat([*windows, node, features]))
    values = torch.stack(inputs)
    for layer, norm in zip(scorer.layers, scorer.norms, strict=True):
        values = norm(layer(values)).relu()
    return scorer.output(values)[:, 0]
