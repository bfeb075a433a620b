"""Large files that a run's checkpoints share, such as side tables.

Each is named after its contents and lies in the run's folder, so it is written once however many
checkpoints depend on it. A checkpoint lists its own in one of the texts that its state carries.
An export has the same list and the same files.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import xxhash
from torch import Tensor

from embedloom import storage
from embedloom.checkpoint.bundles import read_bundle
from embedloom.checkpoint.format import read_manifest
from embedloom.checkpoint.history import RunIndex
from embedloom.checkpoint.tensors import SafetensorsHeader, TensorSpec, map_tensors
from embedloom.errors import InputError
from embedloom.storage import File

LIST_FILE = "attachments.json"

_FILE_NAME = re.compile(r"[a-z]+-[0-9a-f]{16}\.safetensors")


@dataclass(frozen=True)
class Attachment:
    """Named tensors, and the safetensors file that holds them."""

    tensors: Mapping[str, Tensor]
    file: File

    @classmethod
    def of(cls, name: str, tensors: Mapping[str, Tensor]) -> Self:
        """Name the file that would hold these contiguous CPU tensors. Nothing is written."""
        digest, size = xxhash.xxh3_64(), 0
        for buffer in _buffers(tensors):
            digest.update(buffer)
            size += len(buffer)
        checksum = digest.hexdigest()
        return cls(tensors, File(f"{name}-{checksum}.safetensors", size, checksum))

    @classmethod
    def open(cls, root: Path, file: File) -> Self:
        """Verify a file and map it, so that processes share its memory.

        Raises:
            InputError: It is missing or damaged.
        """
        return cls(map_tensors(root, file), file)

    def buffers(self) -> Iterator[Any]:
        """Yield the file's contents."""
        return _buffers(self.tensors)

    def write(self, root: Path) -> None:
        """Put the file in a folder, unless it is there and whole."""
        if storage.find_damage(root, [self.file]):
            path = root / self.file.path
            with storage.explained(f"write {path}"), storage.atomic_file(path, wait=True) as staged:
                storage.write_file(staged.parent, staged.name, self.buffers())


def _buffers(tensors: Mapping[str, Tensor]) -> Iterator[Any]:
    specs = {name: TensorSpec(t.dtype, tuple(t.shape)) for name, t in sorted(tensors.items())}
    header = SafetensorsHeader(specs)
    yield header.encoded
    for name in header.offsets:
        yield tensors[name].numpy().reshape(-1).view("u1")


def to_list(attachments: Mapping[str, Attachment]) -> str:
    """Return the text of `LIST_FILE`."""
    files = {name: dataclasses.asdict(one.file) for name, one in attachments.items()}
    return msgspec.json.format(msgspec.json.encode(files), indent=1).decode()


def from_list(text: str | bytes, root: Path) -> dict[str, File]:
    """Read what `to_list` wrote for the folder `root`. Raises `InputError` if it is damaged."""
    try:
        files = msgspec.json.decode(text, type=dict[str, File])
    except msgspec.MsgspecError as error:
        raise InputError(f"{root / LIST_FILE} does not follow the format: {error}") from None
    if not all(_FILE_NAME.fullmatch(file.path) for file in files.values()):
        raise InputError(f"{root / LIST_FILE} names a file that is no attachment")
    return files


def attached_to(checkpoint: Path) -> list[File]:
    """Return the files in a run's folder that one of its checkpoints depends on."""
    state = read_manifest(checkpoint).state
    texts = state.value.get("files") if isinstance(state.value, dict) else None
    if not isinstance(texts, dict) or LIST_FILE not in texts:
        return []
    text = bytes(read_bundle(checkpoint, state)["files"][LIST_FILE])
    return list(from_list(text, checkpoint.parent.parent).values())


def remove_unused(run: Path) -> None:
    """Remove the attachments that nothing in a run refers to. The caller holds the run's lock."""
    if not (found := [path for path in run.iterdir() if _FILE_NAME.fullmatch(path.name)]):
        return
    index = RunIndex.read(run)
    used = list(from_list(index.texts.get(LIST_FILE, "{}"), run).values())
    try:
        used += [file for name in index.kept() for file in attached_to(index.path(name))]
    except InputError:  # What a damaged checkpoint needs is unknown.
        return
    with storage.explained(f"remove an unused file from {run}"):
        for path in found:
            if path.name not in (file.path for file in used):
                storage.remove(path)
