import logging
from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.shared import (
    AsJson,
    Overrides,
    Ranks,
    Result,
    column_names,
    report,
    run_on_ranks,
)
from embedloom.cli.tree import their_flags
from embedloom.cli.tree.shared import Users
from embedloom.errors import InputError

log = logging.getLogger(__name__)


def retrieve(
    context: typer.Context,
    data: Annotated[
        list[str],
        typer.Option(
            "--data",
            "--predict_input_path",
            metavar="PATH",
            help="A log as for fit, or request rows with a history. May be repeated.",
        ),
    ],
    run: Annotated[Path | None, typer.Argument(metavar="RUN", help="A run, or its export.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="A .parquet, .csv, .tsv or .jsonl file.")
    ] = None,
    top: Annotated[
        int, typer.Option("--top", "--recall_num", min=1, metavar="N", help="Items per user.")
    ] = 200,
    beam: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Nodes kept per level: twice --top, at least 400."),
    ] = None,
    exclude_seen: Annotated[
        bool, typer.Option("--exclude-seen", help="Leave out the items of the user's history.")
    ] = False,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            "--keep",
            "--reserved_columns",
            metavar="COLUMNS",
            help="Input columns to write too, separated by commas.",
        ),
    ] = None,
    users: Users = None,
    batch_size: Annotated[
        int,
        typer.Option(
            "--batch-size",
            "--batch_size",
            min=1,
            max=2**20,
            metavar="N",
            help="Rows at a time, over all ranks.",
        ),
    ] = 1024,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace of the first batches.")
    ] = None,
    overrides: Overrides = None,
    ranks: Ranks = None,
    as_json: AsJson = False,
    model: Annotated[Path | None, typer.Option("--scripted_model_path", hidden=True)] = None,
    output: Annotated[str | None, typer.Option("--predict_output_path", hidden=True)] = None,
    children: Annotated[int | None, typer.Option("--n_cluster", hidden=True)] = None,
    is_profiling: Annotated[bool, typer.Option("--is_profiling", hidden=True)] = False,
    debug_level: Annotated[int, typer.Option("--debug_level", hidden=True)] = 0,
    dataset_type: Annotated[str, typer.Option("--dataset_type", hidden=True)] = "",
    writer_type: Annotated[str, typer.Option("--writer_type", hidden=True)] = "",
    workers: Annotated[int | None, typer.Option("--num_worker_per_level", hidden=True)] = None,
) -> None:
    """Write each user's top items. TorchEasyRec's flags are accepted too."""
    source, target = run or model, out or output
    if source is None or target is None:
        raise InputError("retrieve needs a RUN, --data and --out")
    their_flags.refuse_maxcompute([*data, target], [dataset_type, writer_type])
    if "://" in target:
        raise InputError("results are written to a local file, not to a URL")
    if workers is not None:
        log.info("--num_worker_per_level has no effect: every level uses all threads")

    def work() -> Result:
        from embedloom.retrieval import inference

        path = Path(target) if out else their_flags.output_file(Path(target), data, writer_type)
        return inference.retrieve(
            source,
            data,
            path,
            users=users,
            top=top,
            beam=beam,
            exclude_seen=exclude_seen,
            keep=column_names(keep),
            batch_size=batch_size,
            overrides=overrides or (),
            profile=profile or (their_flags.trace_file(path) if is_profiling else None),
            children=children,
            show_inputs=debug_level > 0,
        )

    result = run_on_ranks(context, ranks, work)
    recall = "" if result["recall"] is None else f"; recall {result['recall']:.4f}"
    text = f"{result['rows']:,} rows, {result['rows_per_second']:,.0f} rows/s{recall}"
    report(result, text, as_json)
