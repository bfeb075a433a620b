"""What surrounds a step: the settings of the run, and the arguments of the model."""

import dataclasses
import inspect
import platform
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from embedloom import __version__
from embedloom.checkpoint.tensors import can_store
from embedloom.compare.settings import flat_settings


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def environment(parameters: Sequence[Tensor]) -> dict[str, Any]:
    """Call it within the model's forward, where autocast is in effect."""
    devices = sorted({parameter.device for parameter in parameters}, key=str)
    kinds = [device.type for device in devices if torch.amp.is_autocast_available(device.type)]
    autocast = [torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)]
    return {
        "embedloom": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "device": ", ".join(dict.fromkeys(map(_device_name, devices))),
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "ranks": rank_and_world()[1],
        "autocast": str(autocast[0]).removeprefix("torch.") if autocast else None,
    }


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def optimizer_settings(number: int, optimizer: Optimizer) -> dict[str, Any]:
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    home = type(optimizer).__module__.partition(".")[0]
    name = f"optimizers[{number}]"
    return {name: f"{home} {type(optimizer).__name__}"} | flat_settings(
        groups[0] if len(groups) == 1 else groups, name
    )


def tensor_arguments(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a call of the model, by names such as `batch.numbers`."""
    try:
        named = inspect.signature(model.forward).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        named = {"args": args, **kwargs}
    for name, value in named.items():
        yield from _tensors_in(value, name)


def _tensors_in(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if can_store(value) and not value.is_nested:
            yield path, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _tensors_in(item, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from _tensors_in(item, f"{path}[{number}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors_in(getattr(value, field.name, None), f"{path}.{field.name}")
