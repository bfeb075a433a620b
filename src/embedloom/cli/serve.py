from typing import Annotated

import typer

from embedloom.errors import InputError


def serve(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="STORE|EXPORT...", help="A ranking model, a retrieval model, or one of each."
        ),
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    name: Annotated[str, typer.Option(help="The model's name under /v2/models.")] = "model",
    workers: Annotated[
        int, typer.Option(min=1, max=1024, metavar="N", help="Processes, which share the rows.")
    ] = 1,
    threads: Annotated[
        int, typer.Option(min=1, max=1024, metavar="N", help="Threads that share a large request.")
    ] = 1,
    token: Annotated[
        str | None,
        typer.Option(
            envvar="EMBEDLOOM_TOKEN",
            help="Require this bearer token. Prefer the variable, which ps does not show.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="MODULE:CLASS", help="Your own class, if the ranking model is one."),
    ] = None,
    item_column: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The ranking model's column for retrieved items."),
    ] = None,
    max_bytes: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most bytes in a request.")
    ] = 8_000_000,
    max_rows: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most rows or results in a request.")
    ] = 10_000,
    max_queue: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most requests that a worker holds at once.")
    ] = 256,
) -> None:
    """Serve a model over HTTP. Given a store, switch to each new version as it comes."""
    try:
        from embedloom.serving.server import Settings, serve
    except ModuleNotFoundError as error:
        raise InputError(f"serve needs {error.name}: pip install 'embedloom[serve]'") from None

    settings = Settings(
        name=name,
        token=token,
        model=model,
        item_column=item_column,
        max_bytes=max_bytes,
        max_rows=max_rows,
        max_queue=max_queue,
    )
    serve(paths, settings, host=host, port=port, workers=workers, threads=threads)
