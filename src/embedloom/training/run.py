"""Putting a run together: its folder, its starting point, and the parts of the loop."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from embedloom import compare
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.training.config import RunConfig
from embedloom.training.loop import Loop
from embedloom.training.optimizers import Optimizers
from embedloom.training.progress import shows_bar
from embedloom.training.reports import check_reports, open_reports
from embedloom.training.resuming import starting_state
from embedloom.training.run_folder import RunFolder
from embedloom.training.saving import Saver
from embedloom.training.settings import config_values, to_toml
from embedloom.training.signals import StopRequest
from embedloom.training.state import RunState
from embedloom.training.step import open_step
from embedloom.training.task import Source, Task


def fit(
    task: Task,
    config: RunConfig,
    train_data: Source,
    eval_data: Source | None,
    folder: RunFolder,
    *,
    files: Mapping[str, str],
    new_data: bool = False,
    prepare: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Train from the folder's newest checkpoint, if it has one, and return the final figures.

    `files` are texts to keep in the folder, by name. Nothing is written there until the run is
    known to be able to start. `prepare` is called on every rank once the model is sharded and
    restored. Without `eval_data` the run never evaluates.
    """
    check_reports(config.train)
    state = starting_state(folder, config, train_data, eval_data, new_data=new_data)
    if eval_data is not None:
        with eval_data.batches(1) as batches:
            if next(batches, None) is None:
                raise InputError("the evaluation data has no rows")
    with open_step(task, config) as train_step:
        optimizers = Optimizers(task.model, config)
        saver = Saver(folder, config.train, task.model, optimizers)
        saver.restore(state)
        if prepare is not None:
            prepare()
        last_step = _expected_last_step(config, state, train_data) if shows_bar() else 0
        with (
            _occupied(folder, {folder.config.name: to_toml(config), **files}),
            open_reports(folder, config.train, state.step, last_step) as report,
            _recording(folder, config, task, optimizers, state),
            StopRequest() as stop,
        ):
            return Loop(
                task=task,
                config=config,
                train_data=train_data,
                eval_data=eval_data,
                train_step=train_step,
                optimizers=optimizers,
                saver=saver,
                report=report,
                stop=stop,
                state=state,
            ).run()


@contextlib.contextmanager
def _occupied(folder: RunFolder, files: Mapping[str, str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if world().rank == 0:
            stack.enter_context(folder.claimed())
            for name, text in files.items():
                folder.write(folder.path / name, text)
        world().barrier()
        yield


def _recording(
    folder: RunFolder, config: RunConfig, task: Task, optimizers: Optimizers, state: RunState
) -> contextlib.AbstractContextManager[None]:
    if config.record.steps is None:
        return contextlib.nullcontext()
    return compare.record(
        folder.path / compare.RECORDING,
        task.model,
        optimizers.both,
        steps=config.record.steps,
        first_step=state.step + 1,
        config=config_values(config),
    )


def _expected_last_step(config: RunConfig, state: RunState, data: Source) -> int:
    """For the progress bar only, since it takes a pass over the data."""
    train = config.train
    if train.steps and not train.epochs:
        return train.steps
    per_epoch = math.ceil(data.estimate_rows(training=True) / train.batch_size)
    expected = state.step - state.batch + ((train.epochs or 1) - state.epoch) * per_epoch
    return min(expected, train.steps or expected)
