"""The settings that every kind of run shares. Importing this loads no torch."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from embedloom.compare.steps import parse_steps
from embedloom.models.config import (
    Count,
    Decay,
    NonNegative,
    Positive,
    Section,
    Steps,
    TablesConfig,
)

# The keys beside `lr` that each optimizer takes.
OPTIMIZER_KEYS = {
    "sgd": (),
    "adagrad": ("eps", "initial_accumulator_value"),
    "rowwise_adagrad": ("eps", "initial_accumulator_value"),
    "adam": ("eps", "betas"),
    "adamw": ("eps", "betas", "weight_decay"),
    "ftrl": ("initial_accumulator_value", "l1", "l2"),
}

_LEAST_SLICE_ROWS = 128


class OptimizerConfig(Section):
    """An optimizer and its schedule. A key left unset takes the optimizer's own default."""

    optimizer: str
    lr: NonNegative
    eps: Positive | None = None
    """Added to the denominator of Adagrad and Adam."""
    initial_accumulator_value: NonNegative | None = None
    """Where the sum of squared gradients starts."""
    betas: tuple[Decay, Decay] | None = None
    """Adam's two decay rates."""
    weight_decay: NonNegative | None = None
    """AdamW's decay."""
    warmup_steps: Steps = 0
    """The rate rises from 0 to `lr` over this many steps."""
    decay_start: Steps = 0
    """The last step at the full rate, if it decays."""
    decay_steps: Steps = 0
    """The rate falls over this many steps, down to `lr / decay_steps`. 0: no decay."""
    decay_power: Positive = 2.0
    """The shape of the decay: 1 is linear."""
    decay_rebound: bool = False
    """As in RecSDK, decay towards 0 and then jump up to `lr / decay_steps`."""
    anneal: bool = False
    """The rate falls in a straight line to almost 0 within each pass over the data."""

    def options(self) -> dict[str, object]:
        """The optimizer's arguments beside `lr`."""
        names = {name for keys in OPTIMIZER_KEYS.values() for name in keys}
        return self.model_dump(include=names, exclude_none=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.options():
            if name not in OPTIMIZER_KEYS[self.optimizer]:
                raise ValueError(f"the optimizer {self.optimizer} has no {name}")
        if self.decay_steps and self.decay_start < self.warmup_steps:
            raise ValueError("decay_start must be at least warmup_steps")
        return self


class DenseConfig(OptimizerConfig):
    """The optimizer of all weights outside the tables."""

    optimizer: Literal["sgd", "adagrad", "adam", "adamw"] = "adagrad"
    """sgd, adagrad, adam or adamw."""
    lr: NonNegative = 0.01
    """The peak learning rate."""


class SparseConfig(OptimizerConfig):
    """The optimizer of the tables' rows."""

    optimizer: Literal["sgd", "adagrad", "rowwise_adagrad", "adam", "adamw", "ftrl"] = "adagrad"
    """sgd, adagrad, rowwise_adagrad, adam, adamw or ftrl."""
    lr: NonNegative = 0.04
    """The peak learning rate."""
    damping: NonNegative = 0.0
    """Divided by the batch size and added to `eps`, so that one sample moves a new row less."""
    l1: NonNegative | None = None
    """FTRL's L1 penalty."""
    l2: NonNegative | None = None
    """FTRL's L2 penalty."""


class TrainConfig(Section):
    """How long to train, and what to keep."""

    epochs: Count | None = None
    """Passes over the data. Unset: up to `max_epochs`, or as many as `steps` takes."""
    max_epochs: Count = 1
    """Without `epochs` or `steps`: the most passes over a run's first files, while they help."""
    rewind_tables: bool = False
    """Start each epoch with the tables as they were before the first, so none is memorized."""
    steps: Count | None = None
    """Stop after this many steps, counted from the start of the run."""
    batch_size: Annotated[int, Field(gt=0, le=2**24)] = 256
    """Rows in a step, over all ranks."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """The precision of matrix products: fp32 or bf16. Weights stay in fp32."""
    clip_norm: Positive | None = None
    """Scale gradients down to this norm, taken over dense weights and rows together."""
    slices: Annotated[int, Field(gt=0, le=4096)] | None = None
    """Under `deterministic`, a batch's pieces, and so the most ranks of use. Unset: by its size."""
    log_every: Count = 10
    """Steps between lines of metrics.jsonl."""
    tensorboard: bool = False
    """Write curves to the run's tensorboard/ folder too."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. One is always saved at the end."""
    checkpoint_deltas: Steps = 0
    """How many checkpoints after each full one hold only the rows that changed."""
    keep_best: bool = True
    """Save a checkpoint at each new best evaluation, and keep the latest such."""
    keep_last: Count = 2
    """How many of the newest checkpoints to keep, beside the best."""
    keep_every_hours: Positive | None = None
    """Also keep one checkpoint for every so many hours."""
    warm_start: str | None = None
    """A run or checkpoint whose tables the new run starts from."""
    warm_tables: list[str] | None = None
    """The tables to take, each as NAME or OURS=THEIRS. Unset: all that both have."""

    @property
    def num_slices(self) -> int:
        """`slices`, or as many as are large enough to be worth a pass through the model."""
        fitting = [count for count in (4, 6, 12) if self.batch_size >= count * _LEAST_SLICE_ROWS]
        return self.slices or max(fitting, default=2)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.warm_tables is not None and self.warm_start is None:
            raise ValueError("warm_tables needs warm_start")
        return self


class EvalConfig(Section):
    """When to evaluate. There is always an evaluation at the end."""

    every: Count | None = None
    """Steps between evaluations. Unset: after each epoch."""
    batches: Count | None = None
    """Evaluate only this many batches. Unset: every row."""
    patience: Count | None = None
    """Stop early after this many evaluations in a row without a new best."""


class FollowConfig(Section):
    """How `train --follow` keeps up with a stream."""

    publish_seconds: Positive = 10.0
    """Seconds between reports, and between versions in the store of `--publish`."""
    idle_seconds: Positive | None = None
    """End once no event has come for this long. Unset: wait for ever."""
    since: datetime | None = None
    """Pass over the messages and files that were written before this time, by default in UTC."""

    @field_validator("since")
    @classmethod
    def _with_zone(cls, since: datetime | None) -> datetime | None:
        return since and since.replace(tzinfo=since.tzinfo or UTC)


class RecordConfig(Section):
    """What to record for `embedloom compare`."""

    steps: str | None = None
    """The steps to record in the run's folder, counted from 1, as in "1-10,50"."""

    @field_validator("steps", mode="before")
    @classmethod
    def _as_text(cls, steps: object) -> str | None:
        if steps is None:
            return None
        chosen = parse_steps(",".join(map(str, steps)) if isinstance(steps, list) else str(steps))
        if 0 in chosen:
            raise ValueError("steps are counted from 1")
        return str(chosen)


class RunConfig(Section):
    """What the training loop needs to know. Each kind of run adds its data and its model."""

    seed: Steps = 0
    """Decides the starting weights, new rows and the order of the data."""
    device: str = "cpu"
    """Where the model and its tables are: cpu, cuda, or for a single rank also cuda:N."""
    deterministic: bool = False
    """Give the same bits on any number of ranks, at a cost in speed."""
    tables: TablesConfig = TablesConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    dense: DenseConfig = DenseConfig()
    sparse: SparseConfig = SparseConfig()
    record: RecordConfig = RecordConfig()
