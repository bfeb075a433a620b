"""Where a run starts, and what may differ when it is taken up again."""

import logging
from fnmatch import fnmatchcase
from pathlib import Path

from embedloom.checkpoint.history import parse_name
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.training.config import RunConfig
from embedloom.training.run_folder import Resume, RunFolder, SavedModel
from embedloom.training.settings import config_values, flatten, load_config
from embedloom.training.state import Evaluation, RunState, StreamState
from embedloom.training.task import Source

log = logging.getLogger(__name__)

# In place of the fingerprint of files.
_STREAM = "stream"
# These decide which rows batch t holds, so they change only together with the files.
_DATA_ORDER = [
    "train.batch_size",
    "data.shuffle",
    "data.shuffle_rows",
    "data.holdout",
    "data.keep_negatives",
]
# All other keys are built into what the checkpoint holds.
_FREE = [
    "device",
    "deterministic",
    "train.*",
    "eval.*",
    "record.*",
    "report.*",
    "follow.*",
    "tables.*dtype",
    "tables.*admit_after",
    "tables.*click_weight",
    "tables.*max_*",
    "tables.*when_full",
    "tables.*ttl_*",
    "tables.*disk_folder",
    "tables.*_budget",
    "*.lr",
    "*.warmup_steps",
    "*.decay_*",
    "*.anneal",
    "data.skip_bad_rows",
    "data.separator",
    "data.header",
    "data.packed",
    "data.decimal",
    "data.encoding",
    "data.pad_short_rows",
    "data.users.*",
    "data.items.*",
]


def starting_state(
    folder: RunFolder,
    config: RunConfig,
    train_data: Source,
    eval_data: Source | None,
    resume: Resume,
) -> tuple[RunState, Path | None]:
    """Return the state to train on from and its checkpoint, or a new state and None.

    Raises:
        InputError: The files or the settings differ from the run's in a way that is not allowed.
    """
    eval_files = "" if eval_data is None else eval_data.fingerprint()
    fresh = RunState(train_data=train_data.fingerprint(), eval_data=eval_files)
    if world().broadcast(fresh) != fresh:
        raise InputError("its data files differ from rank 0's. Every rank needs all of them")
    if (path := _resume_point(folder, resume)) is None:
        return fresh, None

    saved = SavedModel(folder, path)
    state, went_back = saved.state, resume.from_step is not None
    new_files = not train_data.matches(state.train_data)
    new_eval = not (eval_data.matches(state.eval_data) if eval_data else not state.eval_data)
    _check_config(saved, config, resume)
    if new_files:
        _check_new_files(folder, config, state, resume)
        if resume.from_step is None:
            path = _whole_model(saved, config)
        state.origin, state.held_out = path.name, None
        state.epoch = state.batch = state.train_rows = state.unevaluated_rows = 0
        state.train_label_sum = state.unevaluated_loss = 0.0
    elif resume.new_columns:
        raise InputError("a run's columns can change only together with its training files")
    else:
        _check_data_order(saved, config)
        if (measured := _before_held_out_rows(saved, config)) is not None:
            path, state, went_back = measured.checkpoint, measured.state, True
    _leave_earlier_order(state, config, new_eval)
    _take_good_model(state, folder, path)
    if new_files or new_eval:
        state.best = state.baseline = state.fault = None
        state.evaluations_since_best = 0
    if state.good and (new_files or new_eval or went_back):
        state.trial_start = state.trial_start or path.name
    if state.rejected:  # The user asked for it, so it is judged again.
        state.fault = state.latest = None
        state.concluded = False
    state.train_data, state.eval_data = fresh.train_data, fresh.eval_data
    for evaluation in filter(None, [state.latest, state.best, state.good, state.baseline]):
        if eval_data and eval_data.matches(evaluation.eval_data):
            evaluation.eval_data = state.eval_data  # An earlier release's fingerprint may differ.
    return state, path


def following_state(
    folder: RunFolder, config: RunConfig, resume: Resume
) -> tuple[RunState, Path | None]:
    """As `starting_state`, for a stream."""
    if (path := _resume_point(folder, resume)) is None:
        return RunState(train_data=_STREAM, eval_data=_STREAM, stream=StreamState()), None
    saved = SavedModel(folder, path)
    state = saved.state
    _check_config(saved, config, resume)
    _take_good_model(state, folder, path)
    if state.train_data != _STREAM:
        _check_steps_are_left(config, state)
        state.train_data = state.eval_data = _STREAM
        state.stream = state.stream or StreamState()
        state.stream.windows = [state.good] if state.good and state.good.metrics else []
        state.best = state.baseline = state.fault = state.trial_start = state.held_out = None
        state.origin, state.epoch, state.batch = path.name, 0, 0
    return state, path


def _resume_point(folder: RunFolder, resume: Resume) -> Path | None:
    path = folder.resume_point(resume)
    if world().broadcast(path and path.name) != (path and path.name):
        raise InputError(f"its {folder.path} differs from rank 0's. The ranks must share it")
    return path


def _whole_model(saved: SavedModel, config: RunConfig) -> Path:
    """The checkpoint for new files to go on from. An epoch that was to no avail is undone."""
    state, index = saved.state, saved.folder.index()
    best = state.best
    if not config.train.rewind_tables or state.held_out or best is None or not best.epochs:
        return saved.checkpoint
    return index.path(best.checkpoint) if best.checkpoint in index.kept() else saved.checkpoint


def _before_held_out_rows(saved: SavedModel, config: RunConfig) -> SavedModel | None:
    """Where further epochs go on from, if any are wanted: a model must not know what tests it."""
    state, index = saved.state, saved.folder.index()
    if state.held_out is None:
        return None
    if state.model_copy(update={"step": parse_name(state.held_out.after)[0]}).epochs_are_over(
        config
    ):
        return None
    if state.held_out.after not in index.kept():
        raise InputError(
            f"{saved.checkpoint} was trained on its held-out rows, and further epochs would go on "
            f"from {state.held_out.after}, which is no longer there"
        )
    return SavedModel(saved.folder, index.path(state.held_out.after))


def _leave_earlier_order(state: RunState, config: RunConfig, new_eval: bool) -> None:
    """Start the epoch again, if the position in it is of an order that is no longer read."""
    values = flatten(config_values(config))
    reordered = "data.shuffle" in values and (
        values["data.shuffle"] or values["data.keep_negatives"] != 1 or new_eval
    )
    if state.earlier_order and state.batch and reordered:
        log.warning(
            "An earlier release stopped this run within epoch %d. Rows now come in another "
            "order, so that epoch starts again, with the weights as they were saved",
            state.epoch + 1,
        )
        state.batch = 0
    state.earlier_order = False


def _take_good_model(state: RunState, folder: RunFolder, path: Path) -> None:
    """The run may have found a better model, and pruned others, since this checkpoint was saved."""
    index = folder.index()
    kept = index.kept()
    if index.good and index.good != (state.good and state.good.checkpoint):
        state.good = _evaluation_in(SavedModel(folder, index.path(index.good)))
    if state.best and state.best.checkpoint not in (None, *kept):
        state.best, state.evaluations_since_best = None, 0
    if index.good == path.name or state.trial_start not in kept:
        state.trial_start = None
    if state.sound not in kept:
        state.sound = index.good


def _evaluation_in(saved: SavedModel) -> Evaluation | None:
    own = saved.state.good, saved.state.latest
    return next((one for one in own if one and one.checkpoint == saved.checkpoint.name), None)


def _check_new_files(folder: RunFolder, config: RunConfig, state: RunState, resume: Resume) -> None:
    if not resume.new_data:
        raise InputError(
            f"the training files are not those that {folder.path} was trained on, so its "
            "position in them means nothing. To go on with these files, add --new-data"
        )
    _check_steps_are_left(config, state)


def _check_steps_are_left(config: RunConfig, state: RunState) -> None:
    if config.train.steps is not None and config.train.steps <= state.step:
        raise InputError(
            f"the run has taken its {config.train.steps} steps, which leaves none for the new "
            "data. Raise train.steps, or lift the limit with --set train.steps="
        )


def _check_config(saved: SavedModel, config: RunConfig, resume: Resume) -> None:
    free, latest = [*_FREE, *_DATA_ORDER, *resume.free_keys], saved.latest_settings()
    old = flatten(config_values(load_config(type(config), [latest.config_layer()])))
    new = flatten(config_values(config))
    for key in old | new:
        if not any(fnmatchcase(key, pattern) for pattern in free):
            _refuse_change(key, old, new)


def _check_data_order(saved: SavedModel, config: RunConfig) -> None:
    """The checkpoint's position counts batches as its own settings cut them."""
    old = flatten(config_values(load_config(type(config), [saved.config_layer()])))
    new = flatten(config_values(config))
    for key in _DATA_ORDER:
        _refuse_change(key, old, new)


def _refuse_change(key: str, old: dict[str, object], new: dict[str, object]) -> None:
    if old.get(key) != new.get(key):
        raise InputError(
            f"{key} cannot change on --resume: the run has {old.get(key, 'none')}, not "
            f"{new.get(key, 'none')}. A new run can take its tables through train.warm_start"
        )
