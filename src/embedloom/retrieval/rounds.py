"""Rounds of training on one log and one tree, and the validation that decides their length."""

import itertools
import json
import logging
import math
from typing import Any

from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.retrieval import baselines
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.datasets import HeldOutSet, Targets, TrainingSet, split
from embedloom.retrieval.defaults import fixed_steps, plan_validation
from embedloom.retrieval.export import USERS_FILE
from embedloom.retrieval.inputs import NO_COLUMNS, FeatureTable, Interactions
from embedloom.retrieval.metrics import METRICS, by_cutoff
from embedloom.retrieval.model import feature_batch
from embedloom.retrieval.recent import STREAM_FILE
from embedloom.retrieval.run import TreeRun, trained_tree
from embedloom.retrieval.task import TreeTask
from embedloom.training import trainer
from embedloom.training.config import OptimizerConfig
from embedloom.training.metrics import eval_batch_size
from embedloom.training.run_folder import CONFIG_FILE, Resume, SavedModel
from embedloom.training.settings import to_toml

log = logging.getLogger(__name__)

_ROUND_FILE = "round.json"
"""Where the latest round ends, so that `--resume` can tell whether it is over."""
_WARMUP_SHARE, _PLATEAU_END = 0.03, 0.3
_VALIDATIONS, _PATIENCE = 6, 2


class Rounds:
    """The rounds of training on one log and one tree.

    Args:
        run: The run, which this job has claimed.
        config: Its settings.
        catalogue: Its present tree.
        events: The log.
        users: The users' features, if the model has any.
        start: The checkpoint that training goes on from.
        texts: Further texts for each checkpoint to carry.

    Attributes:
        ends: The last step of each planned round. `validate` may shorten them.
    """

    def __init__(
        self,
        run: TreeRun,
        config: RetrievalConfig,
        catalogue: Catalogue,
        events: Interactions,
        users: FeatureTable | None,
        start: SavedModel | None,
        texts: dict[str, str],
    ) -> None:
        self._run, self._config, self._catalogue = run, config, catalogue
        self._schema = users.schema if users else NO_COLUMNS
        features = feature_batch(users.rows_for(events.user_keys), self._schema) if users else None
        timed = bool(config.model.times) and events.timed
        self._events, self._tested = split(
            events.events, catalogue.keys, config.data.holdout, features, timed=timed
        )
        if not (count := len(self._events.records)):
            raise InputError(
                f"no event is left to train on once each user's last {config.data.holdout} is held "
                "out. To train on everything, add --no-holdout"
            )
        self.ends, self._validated = round_ends(config, count), False
        self._validation: Targets | None = None
        text = run.index().texts.get(_ROUND_FILE) if start else None
        # A follower must find its position in whichever checkpoint is the newest.
        self._carried = {k: v for k, v in start.texts.items() if k == STREAM_FILE} if start else {}
        self._carried |= texts
        self._latest: dict[str, Any] = json.loads(text) if text else {}
        if not (config.train.steps or config.train.epochs):
            self._plan_by_validation(start)

    def _plan_by_validation(self, start: SavedModel | None) -> None:
        config = self._config
        if start and self._latest.get("validated"):
            planned = self._latest["planned"]
            if start.state.step < planned[-1] or start.state.train_data == self._events.fingerprint:
                self.ends, self._validated = planned, True
        elif (not start or self._latest.get("validating")) and (
            plan := plan_validation(config, self._events)
        ):
            self.ends = _even_ends(plan.most_steps, config.tree.rounds)
            self._validation = plan.targets

    def validate(self, how: Resume) -> int | None:
        """Start a new model, and plan its rounds, unless their length is set or already known.

        It trains without some users' last training events until it stops gaining on them, for at
        most half of the longest plan. The plan then has as many steps more as its best took.

        Returns:
            The step that it has trained to, or None if there was nothing to do.
        """
        if self._validation is None:
            return None
        end = self.ends[-1] // 2
        config = _round_config(self._config, self.ends, end)
        stopping = {"every": math.ceil(end / _VALIDATIONS), "patience": _PATIENCE, "batches": None}
        config = config.model_copy(update={"eval": config.eval.model_copy(update=stopping)})
        record = {"planned": self.ends, "end": end, "validating": True}
        summary = self._fit(config, record, how, self._validation)
        steps = summary["steps"]
        total = steps + (summary["best_step"] or steps)
        self.ends = _even_ends(total, self._config.tree.rounds, after=steps)
        self._validation, self._validated = None, True
        log.info("By the validation events, training takes %d steps in all", total)
        return steps

    def end_on_resume(self, start: SavedModel) -> int:
        """The step to train to, which is `start`'s own if only the export can be left to do."""
        step, ends = start.state.step, self.ends
        # Embedloom 0.1 kept no record, and its rounds ended on the planned steps.
        latest = self._latest or {"planned": ends, "end": next_end(ends, step - 1, resume=True)}
        if latest["planned"] == ends and latest["end"] > step:
            return latest["end"]
        is_over = (latest["planned"], latest["end"]) == (ends, step)
        if is_over and start.state.train_data == self._events.fingerprint and self._has(start):
            log.info("The round that ends at step %d has no steps left", step)
            return step
        return next_end(ends, step, resume=True)

    def _has(self, start: SavedModel) -> bool:
        """Whether the checkpoint is of this tree and its attributes, but for the export's edits."""
        export, own = self._run.export, self._catalogue
        if export.exists() and (served := Catalogue.load(export)).digest == own.digest:
            return served.attributes == own.attributes or not self._run.has_exported(start)
        return trained_tree(start) == self._catalogue.digest

    def train(self, end: int, how: Resume) -> dict[str, Any]:
        """Train up to step `end`, and return the trainer's summary."""
        record = {"planned": self.ends, "end": end, "validated": self._validated}
        return self._fit(_round_config(self._config, self.ends, end), record, how)

    def _fit(
        self,
        config: RetrievalConfig,
        record: dict[str, Any],
        how: Resume,
        validation: Targets | None = None,
    ) -> dict[str, Any]:
        export, events = self._run.export, self._events
        earlier = Catalogue.load(export) if export.exists() else None
        learned = events.without(validation) if validation else events
        task = TreeTask(
            self._config, self._catalogue, self._schema, learned, validating=bool(validation)
        )
        scorer, reordered = task.model.head.scorer, config.train.reordered or 0
        targets, name = (validation, "validation") if validation else (self._tested, "")
        held_out = HeldOutSet(events, targets, max(scorer.history, config.eval.exclude_seen), name)
        return trainer.fit(
            task,
            config,
            TrainingSet(learned, scorer.training_history, scorer.targets_per_history, reordered),
            held_out if len(targets.users) else None,
            self._run,
            files={
                CONFIG_FILE: to_toml(self._config),
                USERS_FILE: self._schema.to_json(),
                _ROUND_FILE: json.dumps(record),
                **self._carried,
            },
            resume=how,
            prepare=lambda: task.prepare(earlier),
        )

    def result(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Return what the command reports: the last round's metrics, beside the baselines'."""
        measured: dict[str, Any] = dict.fromkeys([*METRICS, "baselines"])
        if len(self._tested.users):
            measured = {**by_cutoff(summary), "baselines": world().run_on_first(self._baselines)}
        return {
            **measured,
            "rows": summary.get("rows", 0),
            **self._catalogue.describe(),
            **{name: summary[name] for name in ("steps", "rows_per_second")},
        }

    def _baselines(self) -> dict[str, Any]:
        settings = self._config.eval
        users = HeldOutSet(self._events, self._tested, max(baselines.RECENT, settings.exclude_seen))
        with users.batches(eval_batch_size(self._config)) as batches:
            chosen = itertools.islice(batches, settings.batches)
            found = baselines.measure_baselines(self._events, chosen, settings.exclude_seen)
        return {name: by_cutoff(own) for name, own in found.items()}


def round_ends(config: RetrievalConfig, events: int) -> list[int]:
    """The last step of each round, where no validation decides it."""
    return _even_ends(fixed_steps(config, events), config.tree.rounds)


def _even_ends(total: int, rounds: int, after: int = 0) -> list[int]:
    """Rounds of one length, unless the first must be longer to end `after` a step."""
    if total > rounds * after or rounds == 1:
        return sorted({-(-total * (done + 1) // rounds) for done in range(rounds)})
    first = after + 1
    return sorted({first, *(first + end for end in _even_ends(total - first, rounds - 1))})


def next_end(ends: list[int], step: int, *, resume: bool) -> int:
    """The last step of the round that follows `step`. Unplanned rounds are as long as the first."""
    if step < ends[-1] and (resume or step in (0, *ends)):
        return next(end for end in ends if end > step)
    return step + ends[0] - ((step - ends[-1]) % ends[0] if resume else 0)


def _round_config(config: RetrievalConfig, ends: list[int], end: int) -> RetrievalConfig:
    """The config under which the trainer stops at step `end`, with the schedule of all rounds."""
    total = ends[-1]

    def scheduled(optimizer: OptimizerConfig) -> OptimizerConfig:
        if optimizer.decay_steps:
            return optimizer
        warmup = optimizer.warmup_steps or int(_WARMUP_SHARE * total)
        start = max(warmup, int(_PLATEAU_END * total) if end <= total else end - ends[0])
        steps = max(1, max(total, end) - start)
        schedule = {"warmup_steps": warmup, "decay_start": start, "decay_steps": steps}
        return optimizer.model_copy(update=schedule)

    sections = {
        "train": config.train.model_copy(update={"steps": end, "epochs": None, "keep_best": False}),
        "eval": config.eval.model_copy(update={"every": config.eval.every or end}),
        "dense": scheduled(config.dense),
        "sparse": scheduled(config.sparse),
    }
    return config.model_copy(update=sections)
