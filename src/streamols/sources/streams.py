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
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import StreamolsError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 8 << 20
PIPE_PATIENCE = 0.05  # seconds to gather a chunk from a pipe before passing on what there is
_PIPE_READ = 1 << 16

_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[Any], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ",): lzma.open,
    (b"\x28\xb5\x2f\xfd",): zstd.open,
}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def is_pipe(path: str) -> bool:
    return path == "-" or not os.path.isfile(path)


class Stream:
    """One input. `chunks` gives b"" whenever a pipe has nothing more for now."""

    def __init__(self, path: str) -> None:
        self.path, self.is_pipe = path, is_pipe(path)
        self.name = "standard input" if path == "-" else path
        self._raw = open(0 if path == "-" else path, "rb", closefd=path != "-")  # noqa: SIM115
        self._file: Any = self._raw
        self._closed = threading.Event()
        magic = self._raw.peek(8)
        for prefixes, decompressor in _DECOMPRESSORS.items():
            if magic.startswith(prefixes):
                self._file = decompressor(self._raw)
        self.is_plain_file = not self.is_pipe and self._file is self._raw
        self.magic: bytes = self._guarded(self._file.peek, 8)[:8]

    def close(self) -> None:
        self._closed.set()
        if not self.is_pipe:  # a pipe's thread may be blocked in a read, and closes the pipe itself
            self._raw.close()

    def bytes_read(self) -> int:
        return 0 if self.is_pipe else self._raw.tell()

    def chunks(self) -> Iterator[bytes]:
        if self.is_pipe:
            return self._pipe_chunks()
        return iter(self._whole_lines if self.is_plain_file else self._next_chunk, b"")

    def text_chunks(self, encoding: str, offset: int = 0) -> Iterator[bytes]:
        """The content as UTF-8. A file starts again at `offset` of that; a pipe can be read only once."""
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
        if not self.is_pipe:
            self._guarded(self._file.seek, offset if is_utf8 else 0)
        return self.chunks() if is_utf8 else self._recoded(encoding, offset)

    def _recoded(self, encoding: str, skip: int) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(encoding)()
        try:
            for chunk in self.chunks():
                recoded = decoder.decode(chunk).encode()
                yield recoded[skip:]
                skip = max(0, skip - len(recoded))
            decoder.decode(b"", final=True)
        except UnicodeError:
            raise StreamolsError(f"{self.name} is not {encoding} text") from None

    def _guarded(self, read: Callable[[int], Any], size: int) -> Any:
        try:
            return read(size)
        except _DAMAGE as error:
            raise StreamolsError(f"{self.name} is damaged or cut short: {error}") from None

    def _next_chunk(self) -> bytes:
        return self._guarded(self._file.read, CHUNK_BYTES)

    def _whole_lines(self) -> bytes:
        # Finding the line end first spares two copies of the chunk, a fifth of the time to parse it.
        start = self._raw.tell()
        self._raw.seek(CHUNK_BYTES, io.SEEK_CUR)
        rest = len(self._raw.readline(CHUNK_BYTES))
        self._raw.seek(start)
        return self._guarded(self._raw.read, CHUNK_BYTES + rest)

    def _pipe_chunks(self) -> Iterator[bytes]:
        arrived: queue.Queue[bytes | StreamolsError] = queue.Queue(CHUNK_BYTES // _PIPE_READ + 1)
        threading.Thread(target=self._pump, args=(arrived,), daemon=True).start()
        while True:
            pieces: list[bytes] = []
            size, deadline = 0, time.monotonic() + PIPE_PATIENCE
            try:
                while size < CHUNK_BYTES and (patience := deadline - time.monotonic()) > 0:
                    piece = arrived.get(timeout=patience)
                    if isinstance(piece, StreamolsError):
                        raise piece
                    if not piece:
                        yield b"".join(pieces)
                        return
                    pieces.append(piece)
                    size += len(piece)
            except queue.Empty:
                pass
            if pieces:
                yield b"".join(pieces)
            if arrived.empty():
                yield b""

    def _pump(self, arrived: "queue.Queue[bytes | StreamolsError]") -> None:
        with self._raw:
            try:
                while not self._closed.is_set() and (piece := self._guarded(self._file.read1, _PIPE_READ)):
                    arrived.put(piece)
                arrived.put(b"")
            except StreamolsError as error:
                arrived.put(error)
