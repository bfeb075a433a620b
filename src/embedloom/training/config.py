"""The settings that every kind of run shares. Importing this loads no torch."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    field_serializer,
    field_validator,
    model_validator,
)

from embedloom.compare.steps import parse_steps
from embedloom.errors import InputError

Count = Annotated[StrictInt, Field(gt=0, lt=2**63)]
Steps = Annotated[StrictInt, Field(ge=0, lt=2**63)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]

# The keys beside `lr` that each optimizer takes.
OPTIMIZER_KEYS = {
    "sgd": (),
    "adagrad": ("eps", "initial_accumulator_value"),
    "rowwise_adagrad": ("eps", "initial_accumulator_value"),
    "adam": ("eps", "betas"),
    "adamw": ("eps", "betas", "weight_decay"),
    "ftrl": ("initial_accumulator_value", "l1", "l2"),
}


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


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
    """The rate falls over this many steps, and then stays at `lr / decay_steps`. 0: no decay."""
    decay_power: Positive = 2.0
    """The shape of the decay: 1 is linear."""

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
    l1: NonNegative | None = None
    """FTRL's L1 penalty."""
    l2: NonNegative | None = None
    """FTRL's L2 penalty."""


class TableSettings(Section):
    """What may differ from table to table."""

    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """How rows are stored: fp32, bf16 or fp16."""
    admit_after: Count = 1
    """An id gets a row once it has been seen this often."""
    click_weight: Steps = 0
    """What a click adds to an id's count, beyond the 1 of being shown."""
    max_waiting: Count = 4_000_000
    """How many ids without a row are counted. Beyond that, the least recent are forgotten."""
    fallback: bool = False
    """Ids without a row share one trained row, rather than read as zeros."""
    max_keys: Count | None = None
    """The most rows in a table, over all ranks."""
    when_full: Literal["lru", "lfu", "error"] = "lru"
    """At `max_keys`: evict the least recent (lru) or least frequent (lfu), or stop (error)."""
    ttl_steps: Count | None = None
    """Evict a key that has not been seen for this many steps."""
    ttl_seconds: Count | None = None
    """Evict a key that has not been seen for this long, by the column `data.time`."""
    disk_folder: str | None = None
    """Where the rows beyond `memory_budget` are kept while the run goes."""
    memory_budget: Count | None = None
    """With `disk_folder`: the bytes of rows that each rank holds in memory, for each table."""
    gpu_budget: Count | None = None
    """The bytes of rows that each rank holds on its GPU, for each table. The rest are below it."""

    def stated(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude_none=True)


class TablesConfig(TableSettings):
    """The embedding tables. Each limit holds for each table on its own."""

    dim: Annotated[int, Field(gt=0, le=65536)] = 16
    """The length of a row."""
    init: Literal["normal", "variance_scaling"] = "normal"
    """How a new row starts: normal (with a deviation of 0.01) or variance_scaling."""
    by_name: dict[str, TableSettings] = Field(default={})
    """Other values for some tables, as in user_id.max_keys. `*` in a name stands for any text."""

    def by_table(self, names: Collection[str]) -> dict[str, dict[str, Any]]:
        """Each table's `TableSettings`: the common ones, then patterns, then its own name."""
        common = self.model_dump(include=set(TableSettings.model_fields))
        settings = {name: dict(common) for name in names}
        for key in sorted(self.by_name, key=lambda key: key in names):
            chosen = [key] if key in names else [name for name in names if fnmatchcase(name, key)]
            if not chosen:
                raise InputError(f"tables.by_name: {key!r} is none of {', '.join(names)}")
            for name in chosen:
                settings[name] |= self.by_name[key].stated()
        return settings

    @field_serializer("by_name")
    def _without_defaults(self, by_name: dict[str, TableSettings]) -> dict[str, dict[str, Any]]:
        """Written out, a default would override the common value when read again."""
        return {name: settings.stated() for name, settings in by_name.items()}


class TrainConfig(Section):
    """How long to train, and what to keep."""

    epochs: Count | None = None
    """Passes over the data. Unset: one pass, or as many as `steps` takes."""
    steps: Count | None = None
    """Stop after this many steps, counted from the start of the run."""
    batch_size: Annotated[int, Field(gt=0, le=2**24)] = 256
    """Rows in a step, over all ranks."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """The precision of matrix products: fp32 or bf16. Weights stay in fp32."""
    clip_norm: Positive | None = None
    """Scale gradients down to this norm, taken over dense weights and rows together."""
    slices: Annotated[int, Field(gt=0, le=4096)] = 12
    """Under `deterministic`, the pieces that a batch is cut into, and so the most ranks of use."""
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
