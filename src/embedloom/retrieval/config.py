"""The config of a tree's run."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from embedloom.models.config import (
    Count,
    Decay,
    NonNegative,
    Positive,
    Section,
    Steps,
    TablesConfig,
    Width,
)
from embedloom.retrieval.inputs import InteractionsConfig
from embedloom.training.config import (
    DenseConfig,
    EvalConfig,
    FollowConfig,
    RunConfig,
    SparseConfig,
    TrainConfig,
)

Widths = Annotated[list[Width], Field(min_length=1)]

# Window attention costs hundreds of times more per target, so it gets fewer of them.
_WINDOW_DEFAULTS: dict[str, dict[str, Any]] = {
    "tables": {"dim": 24},
    "train": {"batch_size": 256},
    "loss": {"negatives": [48, 6]},
}


class TreeConfig(Section):
    children: Annotated[int, Field(ge=2, le=4096)] = 2
    """The most children of a node."""
    rounds: Annotated[int, Field(gt=0, le=1000)] = 2
    """Training is cut into this many rounds, and the items are reclustered between them."""
    new_items: bool = True
    """Whether a log's items join a tree that lacks them. Otherwise their events are left out."""


class ScorerConfig(Section):
    scorer: Literal["hstu", "recurrent", "window"] = "recurrent"
    """recurrent, the transformer hstu, or TDM's window attention."""
    feature_dim: Width = 16
    """The length of a row for an item's category or a user's."""
    history: Width = 200
    """recurrent, hstu: how many of the latest events count."""
    layers: Annotated[int, Field(gt=0, le=64)] | None = None
    """recurrent, hstu: the number of blocks. Unset: 1 to 3, by the size of the log."""
    hidden: Width = 128
    """recurrent, hstu: the width of a block's recurrent state, or of its attention."""
    dropout: Decay | None = None
    """recurrent, hstu: on the events and on each block's output. Unset: 0.2 to 0.5, by the log."""
    times: bool | None = None
    """recurrent, hstu: read the gaps between events, and up to the request. Unset: if timed."""
    windows: Widths = Field(default=[1, 1, 1, 2, 2, 2, 5, 6, 10, 20])
    """window: the events in each window, from the newest on."""
    attention: Width = 36
    """window: the hidden units of the attention."""
    top: Widths = Field(default=[128, 64, 24])
    """window: the hidden layers before the output."""


class LossConfig(Section):
    kind: Literal["softmax", "binary"] = "softmax"
    """A sampled softmax on each level, or a binary loss on each node."""
    negatives: Annotated[list[Count], Field(min_length=1)] = Field(default=[384, 96])
    """Negatives per level, from the leaves up. The last number holds for all further levels."""
    level_share: Annotated[float, Field(gt=0, le=1)] = 0.25
    """The share of the inner levels that a step trains. It always trains the leaves."""

    @model_validator(mode="before")
    @classmethod
    def _one_for_all(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("negatives"), int):
            return values | {"negatives": [values["negatives"]]}
        return values


class TreeTablesConfig(TablesConfig):
    dim: Width = 64

    @model_validator(mode="after")
    def _only_dim(self) -> Self:
        for name, default in TablesConfig(by_name={}):
            if name != "dim" and getattr(self, name) != default:
                raise ValueError(f"{name} does not apply to a tree, in which every node has a row")
        return self


class TreeTrainConfig(TrainConfig):
    batch_size: Annotated[int, Field(gt=0, le=2**24)] = 2048
    slices: Annotated[int, Field(gt=0, le=4096)] = 12
    """Under `deterministic`, a batch's pieces, and so the most ranks of use."""
    log_every: Count = 50
    reordered: Annotated[float, Field(ge=0, le=1)] | None = None
    """The share of sequences that are trained on in a random order. Unset: by the log."""
    keep_best: bool = False
    """Off, since the held-out items are a test set and must not choose the model."""


class TreeEvalConfig(EvalConfig):
    beam: Annotated[int, Field(ge=200, le=2**40)] | None = None
    """The nodes that the search keeps on each level. Unset: as `tree retrieve` chooses."""
    exclude_seen: Steps = 200
    """How many of a user's latest items are left out of the ranking."""

    @model_validator(mode="after")
    def _no_patience(self) -> Self:
        if self.patience:
            raise ValueError("patience would let the test items choose when to stop")
        return self


class TreeDenseConfig(DenseConfig):
    optimizer: Literal["sgd", "adagrad", "adam", "adamw"] = "adamw"
    lr: NonNegative = 0.008
    decay_power: Positive = 1.0


class TreeSparseConfig(SparseConfig):
    optimizer: Literal["sgd", "adagrad", "rowwise_adagrad", "adam", "adamw", "ftrl"] = "adam"
    lr: NonNegative = 0.008
    decay_power: Positive = 1.0


class RetrievalConfig(RunConfig):
    tables: TreeTablesConfig = TreeTablesConfig(by_name={})
    train: TreeTrainConfig = TreeTrainConfig()
    eval: TreeEvalConfig = TreeEvalConfig()
    dense: TreeDenseConfig = TreeDenseConfig()
    sparse: TreeSparseConfig = TreeSparseConfig()
    follow: FollowConfig = FollowConfig()
    data: InteractionsConfig = InteractionsConfig()
    tree: TreeConfig = TreeConfig()
    model: ScorerConfig = ScorerConfig()
    loss: LossConfig = LossConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.deterministic and self.model.scorer == "window":
            raise ValueError("the window scorer has BatchNorm, which cannot be deterministic")
        return self

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_scorer(cls, values: Any) -> Any:
        model = values.get("model") if isinstance(values, dict) else None
        if not isinstance(model, dict) or model.get("scorer") != "window":
            return values
        return values | {
            name: defaults | given
            for name, defaults in _WINDOW_DEFAULTS.items()
            if isinstance(given := values.get(name, {}), dict)
        }
