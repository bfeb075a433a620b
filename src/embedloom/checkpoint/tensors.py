"""Safetensors files, a piece at a time. The library wants every tensor whole in memory."""

import json
import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.storage import File, map_verified, write_file

_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


@dataclass(frozen=True)
class Entry:
    """The type of what a column holds for one key."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def empty(self, length: int) -> Tensor:
        return torch.empty(length, *self.shape, dtype=self.dtype, device="cpu")

    def to_json(self) -> dict[str, Any]:
        return {"dtype": _CODES[self.dtype], "shape": list(self.shape)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(_DTYPES[data["dtype"]], tuple(data["shape"]))

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.") + (str([*self.shape]) if self.shape else "")


@dataclass(frozen=True)
class Pieces:
    """A tensor that is produced while it is written. A piece may reuse the last one's memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    produce: Callable[[], Iterable[Tensor]]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape), lambda: [tensor])

    @classmethod
    def joined(cls, pieces: list[Tensor]) -> Self:
        return cls(pieces[0].dtype, (sum(map(len, pieces)), *pieces[0].shape[1:]), lambda: pieces)


def can_store(tensor: Tensor) -> bool:
    return tensor.dtype in _CODES and tensor.layout == torch.strided and not tensor.is_meta


def write_tensors(root: Path, path: str, tensors: Mapping[str, Pieces]) -> File:
    # Widest first, so that every tensor is aligned for a reader that maps the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header, offset = {}, 0
    for name, tensor in ordered:
        entry = Entry(tensor.dtype, tensor.shape)
        header[name] = entry.to_json() | {"data_offsets": [offset, offset + entry.nbytes]}
        offset += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterator[Any]:
        yield struct.pack("<Q", len(text)) + text
        for _, tensor in ordered:
            for piece in tensor.produce():
                if piece.numel():
                    yield _bytes_of(piece.detach().cpu().contiguous())

    return write_file(root, path, chunks())


class TensorFile:
    """Reads ranges of rows from a file that has been verified. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stream = path.open("rb")
        (length,) = struct.unpack("<Q", self._stream.read(8))
        self._header = json.loads(self._stream.read(length))
        self._data_start = 8 + length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def entries(self) -> dict[str, Entry]:
        """The type and the whole shape of each tensor."""
        return {name: Entry.from_json(stored) for name, stored in self._header.items()}

    def read(self, name: str) -> Tensor:
        whole = Entry.from_json(self._header[name]).empty(1)
        self.read_into(name, 0, whole)
        return whole[0]

    def views_in(self, contents: Tensor) -> dict[str, Tensor]:
        """Each tensor, within the bytes of the whole file."""
        data = contents[self._data_start :]
        return {
            name: data[slice(*self._header[name]["data_offsets"])].view(e.dtype).view(e.shape)
            for name, e in self.entries().items()
        }

    def read_into(self, name: str, start: int, out: Tensor) -> None:
        """Fill `out`, a contiguous CPU tensor, with the rows from `start` on."""
        if not out.numel():
            return
        rest = _bytes_of(out).data
        offset = self._data_start + self._header[name]["data_offsets"][0]
        offset += start * (len(rest) // len(out))
        while rest:
            size = os.preadv(self._stream.fileno(), [rest[: 1 << 30]], offset)
            if not size:
                raise InputError(f"{self._path} was cut off while it was being read")
            rest, offset = rest[size:], offset + size


def map_tensors(root: Path, file: File) -> dict[str, Tensor]:
    """Verify a file, and give its tensors where they lie in the page cache."""
    memory = map_verified(root, file)
    with TensorFile(root / file.path) as opened:
        return opened.views_in(torch.frombuffer(memory, dtype=torch.uint8))


def _bytes_of(tensor: Tensor) -> np.ndarray:
    # A tensor of one element counts as contiguous whatever its stride, which `view` refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
