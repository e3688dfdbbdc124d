"""Files and pipes as chunks of UTF-8 bytes, decompressed, in bounded memory."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import queue
import sys
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...data.values import Data
from ...errors import StreamolsError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 8 << 20
PIPE_PATIENCE = 0.05  # seconds to gather a chunk from a pipe before passing on what there is
_SMALL_READ = 1 << 16


class _Decompressed(io.RawIOBase):
    """Compressed streams, end to end. `bz2.open` and `lzma.open` take a damaged later one for the end."""

    def __init__(self, new: Callable[[], Data], file: io.BufferedReader) -> None:
        self._new, self._file, self._stream = new, file, new()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Data) -> int:
        while True:
            if self._stream.eof:
                rest = self._stream.unused_data
                while not (data := rest.lstrip(b"\0")):  # padding
                    if not (rest := self._file.read1(_SMALL_READ)):
                        return 0
                self._stream = self._new()
            elif not self._stream.needs_input:
                data = b""
            elif not (data := self._file.read1(_SMALL_READ)):
                raise EOFError("it ends inside a compressed stream")
            if plain := self._stream.decompress(data, len(buffer)):
                buffer[: len(plain)] = plain
                return len(plain)


_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[io.BufferedReader], Data]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): partial(_Decompressed, bz2.BZ2Decompressor),
    (b"\xfd7zXZ",): partial(_Decompressed, lzma.LZMADecompressor),
    (b"\x28\xb5\x2f\xfd",): zstd.open,
}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)


class Place(NamedTuple):
    """A file, a pipe, or a member of a zip archive."""

    path: str
    member: str | None = None

    def __str__(self) -> str:
        return self.path if self.member is None else f"{self.path}/{self.member.lstrip('/')}"


def is_pipe(path: str) -> bool:
    return path == "-" or not os.path.isfile(path)


class Stream:
    """One input, read once. Its chunks are b"" whenever a pipe has nothing more for now."""

    def __init__(self, name: str, raw: Data, size: int | None, path: str | None = None) -> None:
        """A pipe has no size, and only a file on disk has a path."""
        self.name, self._raw, self._size = name, raw, size
        self._file, self._is_closed, self._is_pumping = raw, False, False
        start = self._guarded(raw.peek, 8)
        for prefixes, decompressor in _DECOMPRESSORS.items():
            if start.startswith(prefixes):
                self._file = decompressor(self._raw)
        if isinstance(self._file, _Decompressed):
            self._file = io.BufferedReader(self._file)
        self.plain_path = path if self._file is raw else None
        self.magic: bytes = self._guarded(self._file.peek, 512)[:512]

    def close(self) -> None:
        self._is_closed = True
        if not self._is_pumping:  # a pipe's thread may be blocked in a read, and closes the pipe itself
            self._raw.close()

    def share_read(self) -> float:
        return min(self._raw.tell() / self._size, 1.0) if self._size else 0.0

    def seek(self, offset: int) -> None:
        """For a plain file alone."""
        self._raw.seek(offset)

    def chunks(self) -> Iterator[bytes]:
        if self._size is None:
            return self._pipe_chunks()
        read = self._whole_lines if self.plain_path else self._file.read
        return iter(partial(self._guarded, read, CHUNK_BYTES), b"")

    def recoded_chunks(self, encoding: str) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(encoding)()
        try:
            yield from (decoder.decode(chunk).encode() for chunk in self.chunks())
            decoder.decode(b"", final=True)
        except UnicodeError:
            raise StreamolsError(f"{self.name} is not {encoding} text") from None

    def _guarded(self, read: Callable[[int], bytes], size: int) -> bytes:
        try:
            return read(size)
        except _DAMAGE as error:
            raise StreamolsError(f"{self.name} is damaged or cut short: {error}") from None

    def _whole_lines(self, size: int) -> bytes:
        # Finding the line end first spares two copies of the chunk, a fifth of the time to parse it.
        start = self._raw.tell()
        self._raw.seek(size, io.SEEK_CUR)
        size += len(self._raw.readline(size))
        self._raw.seek(start)
        return self._raw.read(size)

    def _pipe_chunks(self) -> Iterator[bytes]:
        arrived: queue.Queue[bytes | StreamolsError] = queue.Queue(CHUNK_BYTES // _SMALL_READ + 1)
        self._is_pumping = True
        threading.Thread(target=self._pump, args=(arrived,), daemon=True).start()
        while True:
            pieces: list[bytes] = []
            size, deadline = 0, time.monotonic() + PIPE_PATIENCE
            with suppress(queue.Empty):
                while size < CHUNK_BYTES and (patience := deadline - time.monotonic()) > 0:
                    if isinstance(piece := arrived.get(timeout=patience), StreamolsError):
                        raise piece
                    if not piece:
                        yield b"".join(pieces)
                        return
                    pieces.append(piece)
                    size += len(piece)
            if pieces:
                yield b"".join(pieces)
            if arrived.empty():
                yield b""

    def _pump(self, arrived: "queue.Queue[bytes | StreamolsError]") -> None:
        with self._raw:
            try:
                while not self._is_closed and (piece := self._guarded(self._file.read1, _SMALL_READ)):
                    arrived.put(piece)
                arrived.put(b"")
            except StreamolsError as error:
                arrived.put(error)


def open_stream(place: Place) -> Stream:
    (path, member), name = place, str(place)
    if member is None:
        raw = open(0 if path == "-" else path, "rb", closefd=path != "-")  # noqa: SIM115
        if is_pipe(path):
            return Stream("standard input" if path == "-" else name, raw, None)
        return Stream(name, raw, os.path.getsize(path), path)
    try:
        with zipfile.ZipFile(path) as archive:
            return Stream(name, archive.open(member), archive.getinfo(member).file_size)
    except (RuntimeError, zipfile.BadZipFile) as error:  # such as for a password
        raise StreamolsError(f"{path} cannot be unpacked: {error}") from None
