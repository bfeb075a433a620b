"""A ranking model that learns from a growing folder or a topic: `embedloom train --follow`."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from embedloom.data import Data, Dataset, Paths
from embedloom.data.feed import Feed, open_stream
from embedloom.data.formats import Hints
from embedloom.data.joining import given_tables
from embedloom.data.sources.stream import SAMPLE_ROWS, Stream
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.ranking.columns import open_columns, store_sides
from embedloom.ranking.config import RankingConfig, check_model_fits, named_class
from embedloom.ranking.crosses import with_crosses
from embedloom.ranking.defaults import Settings
from embedloom.ranking.id_texts import KeptTexts
from embedloom.ranking.report import StreamPage
from embedloom.ranking.task import RankingTask
from embedloom.ranking.trained import open_publisher
from embedloom.storage import PathLike
from embedloom.training import follower
from embedloom.training.devices import take_device
from embedloom.training.learned_files import LearnedFiles
from embedloom.training.run_folder import SCHEMA_FILE, Resume, RunFolder, SavedModel
from embedloom.training.settings import Toml

log = logging.getLogger(__name__)

_LEAST_SAMPLE_ROWS = 100
_SAMPLE_SECONDS = 0.5
_LONGEST_SAMPLE_SECONDS = 5.0
# The first events are the start of many more, so the settings are those for at least so many.
_LEAST_EXPECTED_ROWS = 10_000


def follow(
    source: Paths,
    out: Path,
    *,
    publish: PathLike | None = None,
    users: Data | None = None,
    items: Data | None = None,
    config_file: Path | None = None,
    overrides: Sequence[str] = (),
    resume: bool = False,
    new_data: bool = False,
    resume_from: int | None = None,
    accept_worse: bool = False,
) -> dict[str, Any]:
    """Learn from events as they come, as `embedloom train --follow` does. All ranks call this.

    It returns at `follow.idle_seconds` or `train.steps`, and otherwise runs until a stop signal.

    Args:
        source: One or more folders or globs, or `kafka://HOST:PORT/TOPIC`.
        out: The run's folder.
        publish: A store, which gets a version every `follow.publish_seconds`.
        users: A table with a row for each user, as for `train`.
        items: A table with a row for each item.
        config_file: A TOML config.
        overrides: `KEY=VALUE` settings.
        resume: Go on from the good model of the run in `out`, which may have trained on files.
        new_data: The topic may be another than the one that the run has followed.
        resume_from: Go on from this kept step.
        accept_worse: Learn events even if they contradict the model.

    Returns:
        The metrics of this call's events, each scored before it was learned, and the run's
        `events`, `bad_events`, `lost_events`, `steps` and `keys`, and the last `version`.

    Raises:
        InputError: On bad input, or if training diverged or the events contradict the model.
        Stopped: A signal stopped the run, which has saved and published.
    """
    folder = RunFolder(Path(out))
    how = Resume(new_data, resume_from, accept_worse, from_good=True)
    with folder.claimed(), contextlib.ExitStack() as stack:
        start = folder.start(how if resume or resume_from is not None else None)
        saved = SavedModel(folder, start) if start else None
        given = Toml.read(Path(config_file)) if config_file else None
        settings = Settings(given, overrides, saved)
        config = settings.config
        take_device(config.device)

        first = None if saved else _first_events(source, config)
        lenient = config.data.model_copy(update={"skip_bad_rows": True})
        texts, tables = KeptTexts(folder, config.report.id_texts), given_tables(users, items)
        sides = open_columns(folder, start, first, lenient, tables, texts.writer)
        schema, learned = sides.schema, LearnedFiles.so_far(saved)
        config, chosen = settings.for_rows(_LEAST_EXPECTED_ROWS)
        if first is not None:
            sample = Dataset(first, schema, lenient, sides=sides)
            config = with_crosses(config, sample)
            check_model_fits(sample, config)
        task = RankingTask(schema, config, trusted_class=named_class(given, overrides))

        def open_feed() -> Feed:
            if world().rank:
                return Feed(None, sides, config.data, folder.set_aside)
            hints = Hints(config.data, tuple(c.name for c in sides.logged.columns), schema.label)
            stream = open_stream(source, hints, config.follow.since, learned.prefix_sizes())
            stack.callback(stream.close)
            return Feed(stream, sides, config.data, folder.set_aside, texts.writer)

        def publisher() -> follower.Publish:
            assert publish is not None
            return open_publisher(publish, task.model, config, sides, folder.path).publish

        page = stack.enter_context(StreamPage(folder, task, config, schema))

        def saving() -> None:
            texts.flush_and_trim(sides)
            page.write_if_due()

        return follower.follow(
            task,
            config,
            config.follow,
            world().run(open_feed),
            folder,
            files={SCHEMA_FILE: schema.to_json(), **chosen, **sides.texts(), **learned.texts()},
            resume=how,
            batch_size=lambda events: settings.batch_size(max(events, _LEAST_EXPECTED_ROWS)),
            open_publisher=None if publish is None else publisher,
            prepare=functools.partial(store_sides, folder, sides),
            saving=saving,
        )


def _first_events(source: Paths, config: RankingConfig) -> Data:
    """Wait for enough events to tell what their columns are. Collective."""
    with contextlib.ExitStack() as stack:
        streams: list[Stream] = []

        def sample() -> tuple[Any, int, float]:
            if not streams:
                streams.append(open_stream(source, Hints(config.data), config.follow.since))
                stack.callback(streams[0].close)
            return *streams[0].sample(_SAMPLE_SECONDS), time.monotonic()

        before, grown, deadline = -1, 0.0, math.inf
        while True:
            data, rows, now = world().run_on_first(sample)
            if rows >= _LEAST_SAMPLE_ROWS:
                deadline = min(deadline, now + _LONGEST_SAMPLE_SECONDS)
                if rows == before or rows >= SAMPLE_ROWS or now >= deadline:
                    return data
            elif before < 0:
                log.info("Waiting for %d events, to infer the columns from", _LEAST_SAMPLE_ROWS)
            before, grown = rows, now if rows != before else grown
            if now - grown >= (config.follow.idle_seconds or math.inf):
                if not rows:
                    raise InputError("no event has come within follow.idle_seconds")
                return data
