"""What may differ when a run is taken up again."""

from fnmatch import fnmatchcase

from embedloom import checkpoint
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.training.config import RunConfig
from embedloom.training.run_folder import RunFolder
from embedloom.training.settings import config_values, flatten, load_config
from embedloom.training.state import RunState
from embedloom.training.task import Source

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
    "data.skip_bad_rows",
    "data.separator",
    "data.decimal",
    "data.encoding",
    "data.pad_short_rows",
]


def starting_state(
    folder: RunFolder,
    config: RunConfig,
    train_data: Source,
    eval_data: Source | None,
    *,
    new_data: bool,
) -> RunState:
    """The newest checkpoint's state, or that of a new run."""
    eval_files = "" if eval_data is None else eval_data.fingerprint()
    fresh = RunState(train_data=train_data.fingerprint(), eval_data=eval_files)
    if world().broadcast(fresh) != fresh:
        raise InputError("its data files differ from rank 0's. Every rank needs all of them")
    path = folder.newest_checkpoint()
    if world().broadcast(path and path.name) != (path and path.name):
        raise InputError(f"its {folder.path} differs from rank 0's. The ranks must share it")
    if path is None:
        return fresh

    state = RunState.from_checkpoint(checkpoint.read_state(path), path)
    files_changed = state.train_data != fresh.train_data
    _check_config(folder, config, order_is_free=files_changed and new_data)
    if files_changed:
        if not new_data:
            raise InputError(
                f"the training files are not those that {folder.path} was trained on, so its "
                "position in them means nothing. To go on with these files, add --new-data"
            )
        if config.train.steps is not None and config.train.steps <= state.step:
            raise InputError(
                f"the run has taken its {config.train.steps} steps, which leaves none for the new "
                "files. Raise train.steps, or lift the limit with --set train.steps="
            )
        state.train_data, state.epoch, state.batch = fresh.train_data, 0, 0
        state.evaluations_since_best = 0
    if state.eval_data != fresh.eval_data:
        state.eval_data = fresh.eval_data
        state.forget_evaluations()
    return state


def _check_config(folder: RunFolder, config: RunConfig, *, order_is_free: bool) -> None:
    old = flatten(config_values(load_config(type(config), [folder.config])))
    new = flatten(config_values(config))
    for key in old | new:
        free = any(fnmatchcase(key, pattern) for pattern in _FREE)
        if old.get(key) != new.get(key) and not (order_is_free if key in _DATA_ORDER else free):
            raise InputError(
                f"{key} cannot change on --resume: the run has {old.get(key, 'none')}, not "
                f"{new.get(key, 'none')}. A new run can take its tables through train.warm_start"
            )
