"""What one rank saw in one step."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor

Kind = Literal["table", "dense", "argument", "loss"]

KEY = "key"


@dataclass
class Item:
    """One table, weight, argument or loss at one stage.

    A table's parts are its columns, `key` among them. An argument has a part for each call of the
    model, and a loss for each backward pass.
    """

    stage: str
    kind: Kind
    name: str
    parts: dict[str, Tensor]


@dataclass
class Snapshot:
    items: list[Item] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each table's options."""
    loss_divisor: int = 1
    """The step's loss is the sum over all ranks and backward passes, divided by this."""

    def to_bytes(self) -> bytes:
        tensors = {
            f"{number}/{part}": values
            for number, item in enumerate(self.items)
            for part, values in item.parts.items()
        }
        items = [vars(item) | {"parts": list(item.parts)} for item in self.items]
        contents = json.dumps(vars(self) | {"items": items})
        return safetensors.torch.save(tensors, {"contents": contents})

    @classmethod
    def from_file(cls, file: Any) -> "Snapshot":
        """Read an open safetensors file."""
        contents = json.loads(file.metadata()["contents"])
        items = [
            Item(**item | {"parts": {p: file.get_tensor(f"{number}/{p}") for p in item["parts"]}})
            for number, item in enumerate(contents["items"])
        ]
        return cls(**contents | {"items": items})


def copy_of(tensor: Tensor) -> Tensor:
    """A dense CPU tensor that nothing in the run can change."""
    return tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)


def first_of_each(keys: Tensor) -> Tensor:
    """The place where each distinct key first occurs, in order of key."""
    ordered, order = keys.sort(stable=True)
    is_first = torch.ones_like(ordered, dtype=torch.bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return order[is_first]


def add_up(keys: Tensor, counts: Tensor) -> dict[str, Tensor]:
    """The columns of a table's input: its distinct keys, and how often each was asked for."""
    distinct, inverse = keys.unique(return_inverse=True)
    return {KEY: distinct, "count": torch.zeros_like(distinct).index_add_(0, inverse, counts)}
