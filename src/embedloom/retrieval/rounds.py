"""How a run's steps are cut into rounds, and the learning rate over them."""

import math

from embedloom.retrieval.config import RetrievalConfig
from embedloom.training.config import OptimizerConfig

_EPOCHS = {"recurrent": 6, "window": 1}
_FEWEST_STEPS = 300
_WARMUP_SHARE, _PLATEAU_END = 0.03, 0.3


def round_ends(config: RetrievalConfig, events: int) -> list[int]:
    """The last step of each round."""
    train, rounds = config.train, config.tree.rounds
    per_epoch = math.ceil(events / train.batch_size)
    limits = [limit for limit in (train.steps, (train.epochs or 0) * per_epoch) if limit]
    total = min(limits, default=max(_FEWEST_STEPS, _EPOCHS[config.model.scorer] * per_epoch))
    return sorted({-(-total * (done + 1) // rounds) for done in range(rounds)})


def next_end(ends: list[int], step: int, *, resume: bool) -> int:
    """Beyond the planned rounds, each is as long as the first."""
    if step < ends[-1] and (resume or step in (0, *ends)):
        return next(end for end in ends if end > step)
    return step + ends[0] - ((step - ends[-1]) % ends[0] if resume else 0)


def for_round(config: RetrievalConfig, ends: list[int], end: int) -> RetrievalConfig:
    """The config under which the loop stops at step `end`."""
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
        "train": config.train.model_copy(update={"steps": end, "epochs": None}),
        "eval": config.eval.model_copy(update={"every": config.eval.every or end}),
        "dense": scheduled(config.dense),
        "sparse": scheduled(config.sparse),
    }
    return config.model_copy(update=sections)
