"""Safetensors files, written and read a piece at a time.

The safetensors library needs every tensor whole in memory, which a large table does not allow.
"""

import itertools
import json
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from embedloom import storage
from embedloom.storage import uncached

DTYPE_CODES = {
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
DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_ALIGNMENT = 64


@dataclass(frozen=True)
class TensorSpec:
    """The dtype and shape of a tensor, or of what a column holds for one key."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def empty(self, length: int) -> Tensor:
        """Return an uninitialized CPU tensor with `length` rows of this spec."""
        return torch.empty(length, *self.shape, dtype=self.dtype, device="cpu")

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.") + (str([*self.shape]) if self.shape else "")


@dataclass(frozen=True)
class StreamedTensor:
    """A tensor that is produced while it is written. A piece may reuse the last one's memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    produce: Callable[[], Iterable[Tensor]]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """Wrap a tensor that is already in memory."""
        return cls(tensor.dtype, tuple(tensor.shape), lambda: [tensor])

    @classmethod
    def joined(cls, pieces: list[Tensor]) -> Self:
        """Concatenate tensors along their first dimension, without copying them."""
        return cls(pieces[0].dtype, (sum(map(len, pieces)), *pieces[0].shape[1:]), lambda: pieces)


class SafetensorsHeader:
    """Lays out a safetensors file so that every tensor is aligned for a reader that maps it.

    An export's header is checked by building it again, so these bytes must never change.

    Attributes:
        encoded: The bytes that the file starts with.
        offsets: Where each tensor starts in the file, in rising order.
        file_size: The size of the whole file.
    """

    def __init__(
        self, specs: Mapping[str, TensorSpec], metadata: Mapping[str, str] | None = None
    ) -> None:
        # The format allows no gaps, so it is the order that aligns each tensor.
        order = sorted(specs, key=lambda name: -math.gcd(specs[name].nbytes, _ALIGNMENT))
        bounds = [0, *itertools.accumulate(specs[name].nbytes for name in order)]
        spans = dict(zip(order, itertools.pairwise(bounds), strict=True))
        fields: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        for name, spec in specs.items():
            code = DTYPE_CODES[spec.dtype]
            fields[name] = {"dtype": code, "shape": spec.shape, "data_offsets": spans[name]}
        text = json.dumps(fields, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        self.encoded = struct.pack("<Q", len(text)) + text
        self.offsets = {name: len(self.encoded) + start for name, (start, _) in spans.items()}
        self.file_size = len(self.encoded) + bounds[-1]


def can_store(tensor: Tensor) -> bool:
    """Whether a safetensors file can hold the tensor."""
    return tensor.dtype in DTYPE_CODES and tensor.layout == torch.strided and not tensor.is_meta


def write_tensors(
    root: Path, path: str, tensors: Mapping[str, StreamedTensor], *, sync: bool = True
) -> storage.File:
    """Stream tensors to the new file `root / path`, as `storage.write_file` does buffers."""
    header = SafetensorsHeader({name: TensorSpec(t.dtype, t.shape) for name, t in tensors.items()})

    def chunks() -> Iterator[Any]:
        yield header.encoded
        for name in header.offsets:
            for piece in tensors[name].produce():
                if piece.numel():
                    yield _bytes_of(piece.detach().cpu().contiguous())

    cached = header.file_size < uncached.LARGE_BYTES
    return storage.write_file(root, path, chunks(), sync=sync, cached=cached)


class TensorFile:
    """Reads ranges of rows from a safetensors file that has been verified. Threads may share it."""

    def __init__(self, source: Path | storage.VerifyingReader) -> None:
        self._file = storage.FileReader(source) if isinstance(source, Path) else source
        (length,) = struct.unpack("<Q", self._file.read(0, 8))
        self._header = json.loads(self._file.read(8, length))
        self._data_start = 8 + length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def names(self) -> list[str]:
        """Return the tensors' names, in the order of their bytes."""
        return sorted(self._header, key=lambda name: self._header[name]["data_offsets"])

    def specs(self) -> dict[str, TensorSpec]:
        """Return the dtype and the whole shape of each tensor."""
        return {name: self._spec(name) for name in self._header}

    def read(self, name: str) -> Tensor:
        """Return a copy of a whole tensor."""
        whole = self._spec(name).empty(1)
        self.read_into(name, 0, whole)
        return whole[0]

    def read_into(self, name: str, start: int, out: Tensor) -> None:
        """Fill `out`, a contiguous CPU tensor, with a tensor's rows from `start` on."""
        if out.numel():
            offset = self._data_start + self._header[name]["data_offsets"][0]
            self._file.read_into(offset + start * (out.nbytes // len(out)), _bytes_of(out).data)

    def views_in(self, contents: Tensor) -> dict[str, Tensor]:
        """Return each tensor as a view of `contents`, the bytes of the whole file."""
        data = contents[self._data_start :]
        return {
            name: data[slice(*self._header[name]["data_offsets"])].view(s.dtype).view(s.shape)
            for name, s in self.specs().items()
        }

    def _spec(self, name: str) -> TensorSpec:
        return TensorSpec(DTYPES[self._header[name]["dtype"]], tuple(self._header[name]["shape"]))


def map_tensors(root: Path, file: storage.File) -> dict[str, Tensor]:
    """Verify a file, and return its tensors as views of the page cache."""
    memory = storage.map_verified(root, file)
    with TensorFile(root / file.path) as opened:
        return opened.views_in(torch.frombuffer(memory, dtype=torch.uint8))


def _bytes_of(tensor: Tensor) -> np.ndarray:
    # A tensor of one element counts as contiguous whatever its stride, which `view` refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
