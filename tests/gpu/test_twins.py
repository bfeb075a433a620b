"""Tables on the GPU against the same on the CPU. On a real GPU, many threads race in these."""

import copy
import dataclasses
import gc

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import embedloom as el
from embedloom.tables import columns
from tests.gpu.twins import Mixed, assert_same_bits, by_key
from tests.oracle import some_ids

pytestmark = pytest.mark.filterwarnings("ignore:one step touches more rows")


@pytest.fixture
def scale(device):
    """How many times more work a real GPU gets than the interpreter."""
    return 3000 if device.type == "cuda" else 1


def on_both(device, run):
    return run(device), run(torch.device("cpu"))


@pytest.mark.parametrize("admit_after", [1, 3])
@pytest.mark.parametrize("share", [0, 0.02, 1])
def test_many_threads_insert_the_same_keys_at_once(device, scale, share, admit_after):
    pool = torch.randint(-(2**63), 2**63 - 1, (int(share * 260 * scale) + 1,))
    batches = pool[torch.randint(len(pool), (2 if scale == 1 else 20, 260 * scale))]

    def run(device):
        table = el.Embedding(4, name="t", admit_after=admit_after, device=device)
        with torch.no_grad():
            rows = [table(ids.to(device)).cpu() for ids in batches]
        return rows, table.keys().cpu(), by_key(table)

    assert_same_bits(*on_both(device, run))


def test_hot_keys_are_summed_whole_and_repeatably(device, scale):
    counts = torch.tensor([1, 31, 32, 33, 543, 544 * scale])
    ids = torch.arange(6).repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    gradient, results = torch.randn(len(ids), 12), []
    for shift in 0, 5:  # Other keys before them must not change a bit.
        table = el.Embedding(12, name="t", init=el.init.Constant(0), device=device)
        optimizer = el.optim.SGD(table, lr=1)
        vectors = table(torch.cat([torch.full((shift,), 9), ids]).to(device))
        vectors[shift:].backward(gradient.to(device))
        optimizer.step()
        results.append(table.eval()(torch.arange(6, device=device)).cpu())
    assert torch.equal(*results)
    expected = torch.zeros(6, 12).double().index_add_(0, ids, gradient.double())
    assert_close(-results[0].double(), expected, rtol=1e-5, atol=1e-4 * scale**0.5)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("Adam", {"max_keys": 9, "when_full": "lfu", "admit_after": 4, "max_waiting": 8}),
        ("Adagrad", {"ttl_steps": 1, "gpu_budget": 1}),
    ],
)
def test_mixed_tables_keep_the_cpus_bits(device, rule, options):
    batches = some_ids(3, 14, among=30)

    def run(device):
        model = Mixed(**options).to(device)
        optimizer = getattr(el.optim, rule)(model, lr=0.1)
        for ids in batches:
            model(ids.to(device)).backward()
            optimizer.step()
        stats = [dataclasses.astuple(table.stats) for table in model.tables.tables.values()]
        return by_key(model, optimizer), stats

    assert_same_bits(*on_both(device, run))


def test_shuffled_times_evict_the_keys_that_they_do_on_the_cpu(device):
    batches, times = some_ids(3, 14, among=30), torch.randint(100, (3, 14))

    def run(device):
        table = el.Embedding(4, name="t", ttl_seconds=50, max_keys=5, device=device)
        optimizer = el.optim.SGD(table)
        for ids, seconds in zip(batches, times, strict=True):
            el.set_time(table, seconds)
            table(ids.to(device)).sum().backward()
            optimizer.step()
        return by_key(table)

    assert_same_bits(*on_both(device, run))


@pytest.mark.parametrize("when_full", ["lru", "lfu"])
def test_a_stream_of_new_keys_over_many_pages(device, scale, when_full, monkeypatch):
    monkeypatch.setattr(columns, "_PAGE_BYTES", 256 * scale)
    steps = 4 if scale == 1 else 30
    batches = (torch.rand(steps, 40 * scale) ** 2 * 400 * scale).long()

    def run(device):
        table = el.Embedding(4, name="t", max_keys=40 * scale, when_full=when_full, device=device)
        optimizer = el.optim.Adagrad(table, lr=0.1, initial_accumulator_value=0.5)
        for ids in batches:
            table(ids.to(device)).sum().backward()
            optimizer.step()
        return by_key(table, optimizer)

    assert_same_bits(*on_both(device, run))


def test_growth_holds_one_copy_and_a_dropped_table_frees_it(device, monkeypatch):
    monkeypatch.setattr(columns, "_PAGE_BYTES", 1 << 20)
    gpus, dim, rows = torch.get_device_module(device), 4096, 512
    gc.collect()
    before, table = gpus.memory_allocated(device), el.Embedding(dim, name="t", device=device)
    gpus.reset_peak_memory_stats(device)
    for keys in torch.arange(rows).split(rows // 2 - 1):
        table.table.store.append(keys)
    assert gpus.max_memory_allocated(device) - before < 1.2 * rows * dim * 4
    del table
    assert gpus.memory_allocated(device) - before < 1 << 19


@pytest.mark.parametrize("tier", [None, "gpu_budget", "memory_budget"])
def test_rows_slots_and_gradients_follow_a_move(device, tier, tmp_path):
    options = {tier: 1} if tier else {"admit_after": 2}
    options |= {"disk_folder": tmp_path} if tier == "memory_budget" else {}
    batches = some_ids(3, 20)

    def run(device):
        model = torch.nn.Sequential(el.Embedding(3, name="t", **options))
        optimizer = el.optim.Adam(model, lr=0.1)
        for ids, target in zip(batches, [device, device, "cpu"], strict=True):
            model(ids.to(next(model.parameters()).device)).sum().backward()
            model.to(target)
            optimizer.step()
        return by_key(model, optimizer)

    assert_same_bits(*on_both(device, run))


def test_convert_copy_and_cast(device):
    plain = torch.nn.Embedding(6, 3).to(device)
    table = copy.deepcopy(el.convert(plain)).half()
    ids = torch.tensor([5, 0], device=device)
    assert table.keys().device == table.contains(ids).device == device
    assert torch.equal(table(ids), plain(ids).half())
    with pytest.raises(el.InputError, match="ids are on cpu, but table 'embedding' is on"):
        table(ids.cpu())


def test_scaling_clipping_recomputing_and_prefetching(device):
    batches = some_ids(2, 10, among=6)

    def run(device):
        table = el.Embedding(4, name="t", admit_after=2, fallback=True, device=device)
        optimizer, scaler = el.optim.SGD(table, lr=1), torch.amp.GradScaler(device.type)
        loader = el.prefetch(batches, table, lambda ids: {"t": ids})
        for ids, factor in zip(loader, [1e38, 1], strict=True):
            loss = checkpoint(lambda x: table(x).exp().sum(), ids.to(device), use_reentrant=False)
            scaler.scale(loss * factor).backward()
            scaler.unscale_(optimizer)
            norm = el.clip_grad_norm_(table, 1.0)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
        return norm, by_key(table)

    assert_close(*on_both(device, run))
