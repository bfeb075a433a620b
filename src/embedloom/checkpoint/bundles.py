"""Nested Python values with tensors among them, stored without pickle."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.format import Bundle
from embedloom.checkpoint.tensors import StreamedTensor, TensorFile, can_store, write_tensors
from embedloom.errors import InputError
from embedloom.storage import verify_checksums


class PackedBundle:
    """A value that is ready to be written, as JSON and tensors.

    Args:
        title: What messages call the value.
        value: Nested values.
        copy: Copy the tensors to the host, so that `value` may change before it is written.

    Raises:
        InputError: `value` holds something that only pickle could store.
    """

    def __init__(self, title: str, value: Any, *, copy: bool = False) -> None:
        encoder = _Encoder(title, copy)
        self._plain, self._tensors = encoder.encode(value, ()), encoder.tensors

    def write(self, root: Path, path: str) -> Bundle:
        """Write the tensors to the new file `root / path`, and return the rest as JSON."""
        tensors, self._tensors = self._tensors, {}
        return Bundle(self._plain, write_tensors(root, path, tensors) if tensors else None)


def write_bundle(root: Path, path: str, value: Any) -> Bundle:
    """Pack `value` and write it, as `PackedBundle` does."""
    return PackedBundle(Path(path).stem, value).write(root, path)


def read_bundle(root: Path, bundle: Bundle) -> Any:
    """Verify the bundle's file, and return the value that was written."""
    if bundle.file is None:
        return _decode(bundle.value, None)
    verify_checksums(root, [bundle.file])
    with TensorFile(root / bundle.file.path) as file:
        return _decode(bundle.value, file)


class TensorName(str):
    """Stands for a tensor in a bundle's file."""


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and value of each leaf in a bundle's JSON, without reading its tensors."""
    match value:
        case {"$tensor": name} | {"$array": name}:
            yield path, TensorName(name)
        case {"$dict": pairs} | {"$counter": pairs}:
            for key, item in pairs:
                yield from leaves(item, (*path, str(key)))
        case {"$tuple": plain} | {"$set": plain} | {"$float": plain} | {"$bytes": plain}:
            yield from leaves(plain, path)
        case dict():
            for key, item in value.items():
                yield from leaves(item, (*path, key))
        case list() if any(isinstance(item, dict | list) for item in value):
            for number, item in enumerate(value):
                yield from leaves(item, (*path, str(number)))
        case _:
            yield path, value


class _Encoder:
    """Encodes a type that JSON lacks as an object with one key, which starts with `$`."""

    def __init__(self, title: str, copy: bool) -> None:
        self.title, self._copy = title, copy
        self.tensors: dict[str, StreamedTensor] = {}

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        match value:
            case np.generic() if value.dtype.kind in "biuf" and value.itemsize <= 8:
                return self.encode(value.item(), path)
            case float() if not math.isfinite(value):
                return {"$float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case bytes():
                return {"$bytes": value.hex()}
            case Tensor() if can_store(value):
                return {"$tensor": self._add(value, path)}
            case np.ndarray() if value.dtype.kind in "biuf":
                return {"$array": self._add(torch.from_numpy(value.copy()), path)}
            case list():
                return [self.encode(item, (*path, index)) for index, item in enumerate(value)]
            case tuple():
                return {"$tuple": self.encode(list(value), path)}
            case set():
                return {"$set": self.encode(list(value), path)}
            case Counter():  # MultiStepLR keeps its milestones in one.
                return {"$counter": self._pairs(value, path)}
            case Mapping() if all(isinstance(key, str) and key[:1] != "$" for key in value):
                return dict(self._pairs(value, path))
            case Mapping():
                return {"$dict": self._pairs(value, path)}
        where = self.title + "".join(f"[{key!r}]" for key in path)
        raise InputError(
            f"cannot save {where}, a {type(value).__name__}: a checkpoint holds no pickle, only "
            "dense tensors, arrays, numbers, text, and lists, tuples, sets and dicts of those"
        )

    def _pairs(self, mapping: Mapping[Any, Any], path: tuple[Any, ...]) -> list[Any]:
        return [[self.encode(k, path), self.encode(v, (*path, k))] for k, v in mapping.items()]

    def _add(self, tensor: Tensor, path: tuple[Any, ...]) -> str:
        name = ".".join(map(str, path))
        while name in self.tensors or name == "__metadata__":
            name += "_"
        if self._copy:
            tensor = tensor.detach().to("cpu", copy=True)
        self.tensors[name] = StreamedTensor.of(tensor)
        return name


def _decode(value: Any, file: TensorFile | None) -> Any:
    match value:
        case list():
            return [_decode(item, file) for item in value]
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return bytes.fromhex(text)
        case {"$tensor": name} if file:
            return file.read(name)
        case {"$array": name} if file:
            return file.read(name).numpy()
        case {"$tuple": items}:
            return tuple(_decode(items, file))
        case {"$set": items}:
            return set(_decode(items, file))
        case {"$counter": pairs}:
            return Counter(dict(_decode(pairs, file)))
        case {"$dict": pairs}:
            return dict(_decode(pairs, file))
        case dict():
            return {key: _decode(item, file) for key, item in value.items()}
    return value
