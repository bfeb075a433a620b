"""Files that are read from start to end, whatever their compression and encoding."""

import codecs
import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from embedloom.data.formats.reader import Reader
from embedloom.data.limits import BLOCK_BYTES, MAX_LINE_BYTES
from embedloom.errors import InputError

HEAD_BYTES = 256 << 10

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def compression_of(start: bytes) -> str | None:
    if start.startswith(b"\x1f\x8b"):
        return "gzip"
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":
        return "zstd"
    if start.startswith(b"\x04\x22\x4d\x18"):
        return "lz4"
    if start[:3] == b"BZh" and start[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bz2"
    if start[:2] in (b"x\x01", b"x\x9c", b"x\xda", b"x^"):
        with contextlib.suppress(zlib.error):  # Text may begin so, too.
            zlib.decompressobj().decompress(start, 1024)
            return "gzip"  # Arrow's gzip reads ZLIB as well.
    return None


def decompressed(source: pa.NativeFile, compression: str | None) -> pa.NativeFile:
    return pa.CompressedInputStream(source, compression) if compression else source


@dataclass
class StreamReader(Reader):
    compression: str | None
    start: bytes
    """The first few bytes, decompressed."""

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with self.file.open() as self._source:
            yield decompressed(self._source, self.compression)

    def _extend(self, stream: Any, rest: bytes | bytearray, size: int) -> tuple[bytearray, bool]:
        """`rest` with up to `size` further bytes, and whether the stream has ended."""
        block = bytearray(len(rest) + size)
        block[: len(rest)] = rest
        filled = self._fill(stream, block, len(rest))
        return (block, False) if filled == len(block) else (block[:filled], True)

    def _fill(self, stream: Any, block: Any, filled: int) -> int:
        """Read into a block that holds `filled` bytes, and give how many it holds then."""
        while filled < len(block) and (count := stream.readinto(memoryview(block)[filled:])):
            filled += count
        self.bytes_read = self._source.tell()
        return filled


class TextReader(StreamReader):
    """Gives UTF-8 without a byte order mark."""

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if self.start.startswith(mark))
        encoding = next(marked, self.hints.config.encoding or "utf-8")
        with super()._open() as stream:
            if encoding == "utf-8-sig":
                stream.read(len(codecs.BOM_UTF8))
                yield stream
            else:
                yield pa.transcoding_input_stream(stream, encoding, "utf-8")

    def _head(self) -> bytes:
        """The first lines, whole: a few at least, however long."""
        with self.file.blamed("line 1 or later"), self._open() as stream:
            head, ended = self._extend(stream, b"", HEAD_BYTES)
            while not ended and head.count(b"\n") + head.count(b"\r") < 16:
                if len(head) > MAX_LINE_BYTES:
                    break
                head, ended = self._extend(stream, head, len(head))
        end = len(head) if ended else (head.rfind(b"\n") + 1 or head.rfind(b"\r") + 1)
        if not end and not ended:
            raise self._too_long(1)
        return bytes(head[:end])

    def _next_block(self, stream: Any, rest: bytearray, line: int) -> tuple[bytearray, bool]:
        """Read on from the unfinished line `rest`, but never far beyond the limit."""
        if len(rest) > MAX_LINE_BYTES:
            raise self._too_long(line)
        with self.file.blamed(f"line {line} or later"):
            return self._extend(stream, rest, min(BLOCK_BYTES, MAX_LINE_BYTES + 1 - len(rest)))

    def _too_long(self, line: int) -> InputError:
        return InputError(
            f"{self.file.name}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB,"
            " or a quote is never closed"
        )


NOT_UTF8 = "the text is not UTF-8; set data.encoding (Windows often uses cp1252)"
