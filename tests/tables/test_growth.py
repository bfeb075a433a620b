import pytest
import torch

import embedloom as el
from tests.oracle import assert_same_bits, new_row


@pytest.mark.parametrize("shift", [0, 20, 43])
def test_rows_outlast_growth_and_removal_over_many_pages(shift):
    table, keys = el.Embedding(16, name="t"), torch.arange(-400_000, 400_000) << shift
    rows = torch.cat([table(part).detach() for part in keys.split(130_000)])
    assert torch.equal(rows[-1], new_row("t", int(keys[-1]), 16))
    gone = torch.rand(len(keys)) < 0.4
    table.remove(keys[gone])
    assert table.num_keys == (~gone).sum()
    assert torch.equal(table.eval()(keys), rows.masked_fill(gone[:, None], 0))


def test_results_do_not_depend_on_threads_or_on_how_the_matrix_is_passed():
    names = [f"c{n}" for n in range(5)]
    ids, gradient = (torch.rand(3, 6000, 5) ** 4 * 9000).long(), torch.randn(6000, 5, 20)

    def train(threads, by_name):
        torch.set_num_threads(threads)
        tables = el.EmbeddingCollection(names, 20, max_keys=3000, dtype=torch.float16)
        optimizer = el.optim.RowWiseAdagrad(tables, lr=0.1)
        for batch in ids:
            if by_name:
                vectors = tables(dict(zip(names, batch.t(), strict=True))).values()
                torch.stack(list(vectors), 1).backward(gradient)
            else:
                tables(batch).backward(gradient)
            el.clip_grad_norm_(tables, 1)
            optimizer.step()
        return tables

    threads = torch.get_num_threads()
    try:
        first, *others = train(1, False), train(2, False), train(5, False), train(2, True)
    finally:
        torch.set_num_threads(threads)
    for other in others:
        for name in names:
            assert_same_bits(first[name], other[name])
