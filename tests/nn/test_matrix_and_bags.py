"""A matrix of ids beside named features is the same lookup as all of them by name."""

import pytest
import torch

import embedloom as el

COLUMNS, ROWS = ["a", "b", "c", "d", "e"], 7
TABLES = {"c": "a", "mean": "d", "weighted": "own", "sequence": "b", "unused": "other"}
LISTS = list(TABLES)[1:]


def trained(look_up, lists):
    modes = {name: "mean" if name == "mean" else "sum" for name in COLUMNS + LISTS}
    dims = dict.fromkeys(modes, 4) | {"weighted": 3}
    tables = el.EmbeddingCollection(
        list(modes), dims, tables=TABLES, mode=modes, admit_after=3, click_weight=1
    )
    optimizer, random = el.optim.AdamW(tables), torch.Generator().manual_seed(0)
    for _ in range(3):
        ids = torch.randint(9, (ROWS, len(COLUMNS) + 4), generator=random)
        bags = ids[:, 5:7].flatten(), torch.tensor([0, 0, 3, 4, 9, 9, 12])
        weights = torch.rand(2 * ROWS, generator=random, requires_grad=True)
        named = {"sequence": ids[:, 7:], "weighted": (*bags, weights), "mean": bags, "unused": bags}
        others = {name: named[name] for name in lists}
        found = look_up(tables, ids[:, :5], others, ids[:, 0] % 2)
        sum(own.sin().sum() for name, own in sorted(found.items()) if name != "unused").backward()
        optimizer.step()
    return found, tables.state_dict(), weights.grad


@pytest.mark.parametrize("lists", [[], ["sequence"], LISTS[::-1]])
def test_vectors_counts_and_updates_have_the_same_bits(lists):
    def named(tables, ids, others, clicks):
        return tables(dict(zip(COLUMNS, ids.T, strict=True)) | others, clicks=clicks)

    def mixed(tables, ids, others, clicks):
        return tables.by_name(ids, others, clicks=clicks)

    torch.testing.assert_close(trained(mixed, lists), trained(named, lists), rtol=0, atol=0)


def test_bad_input_is_named():
    tables, ids = el.EmbeddingCollection([*COLUMNS, "tags"], 4), torch.zeros(2, 5, dtype=torch.long)
    with pytest.raises(el.InputError, match="'e' is in the matrix"):
        tables.by_name(ids, {"e": ids[:, 0]})
    with pytest.raises(el.InputError, match="'tags': offsets must start at 0"):
        tables.by_name(ids, {"tags": (ids[0], torch.tensor([1, 2]))})
    with pytest.raises(el.InputError, match=r"shape \[batch, n\]"):
        tables.by_name(ids[0], {})
