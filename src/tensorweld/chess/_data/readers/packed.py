"""Compressed files, read at any offset of what they hold without unpacking them to disk.

Reading on from about where a read ended is cheap. Going back means unpacking from the start.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from tensorweld._errors import MissingPackageError

from ..._errors import DataError

MAGICS = {
    b"\x1f\x8b\x08": "gzip",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # a skippable frame, with which pzstd starts
    b"BZh": "bzip2",
}
UNKNOWN = 1 << 62  # the size, until the end has been seen
HEAD = 1 << 16  # bytes that decide a file's format and its columns
BLOCK = 1 << 16  # bytes that go in or come out at a time
PROBE = 1 << 18  # stored bytes from which the whole is estimated
LOOK_BACK = 64  # bytes before a read that a following one may want
PASSES = 4  # kept under way, so that streams on the same data do not undo each other's work


def compression_of(start: bytes) -> str | None:
    return next((kind for magic, kind in MAGICS.items() if start.startswith(magic)), None)


def decompressor_for(path: str, kind: str) -> tuple[Callable[[], Any], type[Exception]]:
    """What makes a decompressor, and what that raises."""
    if kind == "gzip":
        return lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error
    if kind == "bzip2":
        return importlib.import_module("bz2").BZ2Decompressor, OSError
    if kind == "xz":
        lzma = importlib.import_module("lzma")
        return lzma.LZMADecompressor, lzma.LZMAError
    try:
        package = "compression" if sys.version_info >= (3, 14) else "backports"
        zstd = importlib.import_module(f"{package}.zstd")
    except ImportError:
        raise MissingPackageError(
            f"{path} is compressed with zstd, and reading that needs backports.zstd: "
            "install tensorweld's chess extra, or run `pip install backports.zstd`"
        ) from None
    widest = zstd.DecompressionParameter.window_log_max  # for files made with --long
    return lambda: zstd.ZstdDecompressor(options={widest: widest.bounds()[1]}), zstd.ZstdError


class Pass:
    """One reading from the start. `data` is what it holds from the offset `start`."""

    def __init__(self, blocks: Iterator[tuple[bytes, int]]) -> None:
        self.blocks, self.start, self.data = blocks, 0, bytearray()


class Packed:
    """Damage ends the data early, and is then in `fault`."""

    def __init__(self, path: str, kind: str, stored_size: int) -> None:
        self.path, self.kind, self.stored_size = path, kind, stored_size
        self._absolute_path = os.path.abspath(path)
        self.size, self._reached, self.head = UNKNOWN, 0, b""
        self.fault: str | None = None
        self._begin_afresh()
        made, spent = 0, 1  # what has come out, and the stored bytes that it came from
        for block, used in self._blocks():
            self.head += block[: HEAD + 1 - len(self.head)]
            if made > HEAD and (used > max(spent, PROBE) or made > 256 * PROBE):
                break
            made, spent = made + len(block), used
        self.length = made * stored_size // spent if self.size == UNKNOWN else self.size
        """About how many bytes it holds."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None, "_passes": [], "_process": None}

    def _begin_afresh(self) -> None:
        self._passes: list[Pass] = []
        self._lock, self._process = threading.Lock(), os.getpid()

    def _turn(self) -> threading.Lock:
        if self._process != os.getpid():  # a fork may have caught another thread inside the lock
            self._begin_afresh()
        return self._lock

    def has(self, offset: int) -> bool:
        return offset < self._reached or bool(self.bytes_at(offset, 1))

    def bytes_at(self, offset: int, count: int) -> bytes:
        """If they reach the end, `size` is known afterwards."""
        if offset + count <= HEAD or self.size <= max(offset, HEAD):
            return self.head[offset : offset + count]
        with self._turn():
            behind = [each for each in self._passes if each.start <= offset]
            own = max(behind, key=lambda each: each.start) if behind else Pass(self._blocks())
            # It is put back only if nothing is raised, since that would end its generator.
            self._passes = [each for each in self._passes if each is not own][1 - PASSES :]
            while True:
                passed = min(max(offset - LOOK_BACK - own.start, 0), len(own.data))
                del own.data[:passed]
                own.start += passed
                if own.start + len(own.data) > offset + count:
                    break
                if (following := next(own.blocks, None)) is None:
                    break
                own.data += following[0]
            self._passes.append(own)
            return bytes(memoryview(own.data)[offset - own.start : offset - own.start + count])

    def release(self) -> None:
        """Forget the pass that was read last, which has served its last piece."""
        with self._turn():
            if self._passes and self._passes[-1].start + len(self._passes[-1].data) == self.size:
                self._passes.pop()

    def _stored(self, offset: int) -> bytes:
        with open(self._absolute_path, "rb") as file:
            if os.fstat(file.fileno()).st_size < self.stored_size:
                raise DataError(self.path, "the file has shrunk since it was opened")
            file.seek(offset)
            return file.read(min(BLOCK, self.stored_size - offset))

    def _blocks(self) -> Iterator[tuple[bytes, int]]:
        """What the file holds, with the stored bytes used so far.

        The libraries' file objects would hold the file open, and some take a damaged stream that
        follows a whole one for harmless garbage.
        """
        new, failure = decompressor_for(self.path, self.kind)
        decoder, pending, block, used, made = new(), b"", b"", 0, 0
        while True:
            if not pending and (decoder.eof or not block):
                if used == self.stored_size:
                    break
                pending = self._stored(used)
                used += len(pending)
            if decoder.eof:
                if not (pending := pending.lstrip(b"\0")):  # padding may follow a stream
                    continue
                decoder = new()
            try:
                block = decoder.decompress(pending, BLOCK)
            except failure as error:
                self.fault = f"its {self.kind} data is damaged before stored byte {used}: {error}"
                break
            tail = getattr(decoder, "unconsumed_tail", b"")
            pending = decoder.unused_data if decoder.eof else tail
            made += len(block)
            self._reached = max(self._reached, made)
            yield block, used
        if not decoder.eof and not self.fault:
            self.fault = f"the file is cut: its {self.kind} data stops at stored byte {used}"
        self.size = made
