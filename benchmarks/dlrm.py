"""A training step of RecSDK's DLRM, against TorchRec's DLRM and against its two MLPs alone.

Embedloom runs the recipe as `embedloom train` does: raw ids, a table that grows from empty, and
AdamW on its rows. TorchRec gets row numbers, fused tables with bounds checks off, and the cheaper
row-wise Adagrad. The MLPs are plain torch with in-place ReLUs. All three end in a step of SGD.
"""

import argparse
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from benchmarks import results, workload
from benchmarks.table_peers import tune_allocator
from benchmarks.workload import COLUMN_SIZES, COLUMNS, ratios, spread
from embedloom.data import Batch, Column, Schema
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import ClickTask
from embedloom.training.optimizers import Optimizers
from embedloom.training.passes import Passes
from embedloom.training.settings import load_config

Step = Callable[[int], object]
RECIPE = Path(__file__).parents[1] / "recipes/recsdk-dlrm.toml"
NUMBERS = 13


def make_batches(rows: int, count: int) -> list[Batch]:
    """Their ids are row numbers."""
    torch.manual_seed(0)
    return [
        Batch(3 * torch.rand(rows, NUMBERS), ids, labels=(torch.rand(rows) < 0.25).float())
        for ids in itertools.islice(workload.zipf_rows(COLUMN_SIZES, rows), count)
    ]


def embedloom_step(batches: list[Batch], config: RankingConfig) -> Step:
    numbers = [Column(name=f"i{n}", kind="number") for n in range(NUMBERS)]
    ids = [Column(name=name, kind="id", table="sparse_feature") for name in COLUMNS]
    task = ClickTask(Schema(columns=(*numbers, *ids)), config)
    passes, optimizers = Passes(task, config), Optimizers(task.model, config)
    starts = torch.tensor([0, *itertools.accumulate(COLUMN_SIZES)][:-1])
    raw = [Batch(b.numbers, workload.scatter(b.ids + starts), labels=b.labels) for b in batches]

    def step(number: int) -> None:
        passes.backward(raw[number], number)
        optimizers.step(number)

    return step


def torchrec_step(batches: list[Batch], config: RankingConfig) -> Step:
    import torchrec
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import BoundsCheckMode
    from torchrec.models.dlrm import DLRM
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    dim = config.tables.dim
    tables = FusedEmbeddingBagCollection(
        [
            torchrec.EmbeddingBagConfig(size, dim, name, feature_names=[name])
            for name, size in zip(COLUMNS, COLUMN_SIZES, strict=True)
        ],
        torchrec.optim.RowWiseAdagrad,
        {"lr": 0.01},
        device=torch.device("cpu"),
    )
    for module in tables.modules():
        if hasattr(module, "bounds_check_mode_int"):
            module.bounds_check_mode_int = BoundsCheckMode.NONE.value
    model = DLRM(tables, NUMBERS, [*config.model.bottom, dim], [*config.model.top, 1])
    offsets = torch.arange(batches[0].ids.numel() + 1, dtype=torch.int32)
    features = [
        torchrec.KeyedJaggedTensor(COLUMNS, batch.ids.T.flatten().int(), offsets=offsets)
        for batch in batches
    ]
    dense = nn.ModuleList([model.dense_arch, model.over_arch])
    return _training(dense, lambda n: model(batches[n].numbers, features[n]), batches, config)


def mlps_step(batches: list[Batch], config: RankingConfig) -> Step:
    def mlp(*widths: int) -> nn.Sequential:
        pairs = itertools.pairwise(widths)
        return nn.Sequential(*(m for pair in pairs for m in (nn.Linear(*pair), nn.ReLU(True))))

    dim, top_widths = config.tables.dim, config.model.top
    width = dim + len(COLUMNS) * (len(COLUMNS) + 1) // 2
    bottom = mlp(NUMBERS, *config.model.bottom, dim)
    top = mlp(width, *top_widths).append(nn.Linear(top_widths[-1], 1))
    dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
    joined = torch.randn(len(batches[0]), width, dtype=dtype, requires_grad=True)

    def forward(number: int) -> Tensor:
        joined.grad = None
        return top(joined) + bottom(batches[number].numbers).sum(1, keepdim=True) / dim

    return _training(nn.ModuleList([bottom, top]), forward, batches, config)


def _training(
    dense: nn.Module, forward: Callable[[int], Tensor], batches: list[Batch], config: RankingConfig
) -> Step:
    optimizer = torch.optim.SGD(dense.parameters(), lr=1e-4, fused=True)

    def step(number: int) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=config.train.precision == "bf16"):
            logits = forward(number).flatten()
        binary_cross_entropy_with_logits(logits.float(), batches[number].labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], help="such as train.precision=bf16")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=1, help="in each round")
    parser.add_argument(
        "--tuned-allocator", action="store_true", help="huge pages, and malloc keeps its memory"
    )
    results.add_option(parser)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if options.tuned_allocator:
        tune_allocator()
    config = load_config(RankingConfig, [RECIPE], options.set)
    batches = make_batches(config.train.batch_size, (options.rounds + 1) * options.steps)
    makers = {"Embedloom": embedloom_step, "TorchRec": torchrec_step, "MLPs": mlps_step}
    steps = {name: make(batches, config) for name, make in makers.items()}
    times = workload.time_in_turns(steps, options.rounds, options.steps)
    title = f"DLRM step, {len(batches[0])} rows, {config.train.precision}"
    title += ", tuned" if options.tuned_allocator else ""
    results.record(options.json, title, times)
    print(f"{title}, {torch.get_num_threads()} threads")
    for name, values in times.items():
        print(f"{name}: {spread(values)} ms")
    print(f"TorchRec over Embedloom: {spread(ratios(times['TorchRec'], times['Embedloom']))}")
    print(f"Embedloom over the MLPs: {spread(ratios(times['Embedloom'], times['MLPs']))}")


if __name__ == "__main__":
    main()
