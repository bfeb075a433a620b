"""The JSON of a manifest: its first line is the checksum of the rest, and it names its format."""

import json
from pathlib import Path
from typing import Any

import xxhash

from embedloom.checkpoint.files import explained
from embedloom.errors import InputError


class DamagedManifest(InputError):
    """The manifest is not as it was written, as opposed to being another format or version."""


def seal(body: bytes) -> bytes:
    """`body` is a JSON object without its opening brace."""
    return f'{{"xxh3": "{xxhash.xxh3_64_hexdigest(body)}",\n'.encode() + body


def read_sealed(path: Path, kind: str, newest_version: int) -> dict[str, Any]:
    """The fields of a manifest whose format is `embedloom-<kind>`."""
    with explained(f"read the {kind}"):
        text = path.read_bytes()
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise DamagedManifest(f"{path} is cut off or was altered: it is not valid JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != f"embedloom-{kind}":
        raise InputError(f"{path} is not the manifest of an Embedloom {kind}")
    refuse_newer(path, fields.get("version"), newest_version)
    if fields.get("xxh3") != xxhash.xxh3_64_hexdigest(text.partition(b"\n")[2]):
        raise DamagedManifest(f"{path} was altered: its checksum does not match its contents")
    return fields


def refuse_newer(path: Path, version: object, newest_version: int) -> None:
    if isinstance(version, int) and version > newest_version:
        raise InputError(
            f"{path} has format version {version}, and this Embedloom reads up to version "
            f"{newest_version}: upgrade Embedloom"
        )
