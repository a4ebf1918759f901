"""Reading a file, a pipe or stdin, compressed or not, as lines of UTF-8."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

from rawa_accel._utils.messages import Message

STDIN = Path("-")
MAX_LINE_BYTES = 2**24
_MAX_BLANK_BYTES = 2**22
_BLANK = re.compile(rb"[ \r\n]*+")
_PREFIX_BYTES = 2**16
_BZIP2_BLOCK_BYTES = 2**20
_COMPRESSIONS: dict[str, tuple[bytes, Any]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9]1AY&SY", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
}
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|bgz|bz2|xz)$", re.IGNORECASE)
_DECOMPRESSION_ERRORS = (EOFError, OSError, lzma.LZMAError, zlib.error)


class StreamError(ValueError):
    """A file's bytes cannot be read as text. The message is to follow the file's name."""


class InputFile:
    """An open file or pipe. `prefix` has its first bytes, decompressed, and can be read again."""

    def __init__(self, path: Path, file: IO[bytes], encoding: str) -> None:
        self.path, self.encoding = path, encoding
        stored = file.read(_PREFIX_BYTES)
        is_exhausted = len(stored) < _PREFIX_BYTES
        matches = (name for name, (magic, _) in _COMPRESSIONS.items() if re.match(magic, stored))
        self.compression = next(matches, None)
        if self.compression and not is_exhausted:  # bzip2 yields nothing before a block's end.
            stored += file.read(_BZIP2_BLOCK_BYTES)
        self.prefix = _decompress_prefix(stored, self.compression) if self.compression else stored
        if is_stream(path):  # After the end of its input, a terminal would block again.
            file = io.BufferedReader(_ReplayReader(stored, io.BytesIO() if is_exhausted else file))
        else:
            file.seek(-len(stored), io.SEEK_CUR)  # On macOS, /dev/stdin has one shared offset.
        self._file = file

    def read_chunks(self, chunk_bytes: int = 2**15) -> Iterator[bytes]:
        """Yield the text in UTF-8, as chunks of whole lines that all end in a line feed."""
        if self.compression:
            pieces = _decompress_pieces(self._file, self.compression, chunk_bytes)
        else:
            pieces = _read_pieces(self._file, chunk_bytes, is_aligned=self._file.seekable())
        return _split_at_line_ends(_recode_as_utf8(pieces, self.encoding))

    def read_lines(self) -> Iterator[str]:
        """Yield each line, with its line feed."""
        return map(bytes.decode, chain.from_iterable(map(io.BytesIO, self.read_chunks())))


@contextmanager
def open_input(path: Path, encoding: str) -> Iterator[InputFile]:
    """Open `path`, or stdin for "-". A `UnicodeError` in the block becomes a `StreamError`."""
    with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
        try:
            yield InputFile(path, file, encoding)
        except UnicodeError as error:
            template = (
                "It is not {0} text. Save it as UTF-8, or name its encoding, as in "
                "{encoding='cp1252'} or {encoding=#1}."
            )
            name = encoding.removesuffix("-sig").upper()
            raise StreamError(Message(template, name, "utf-16")) from error


@contextmanager
def open_lines(path: Path, encoding: str) -> Iterator[Iterator[bytes]]:
    """Open `path`, and give the chunks of `InputFile.read_chunks`."""
    with open_input(path, encoding) as file:
        yield file.read_chunks()


def strip_compression_suffix(path: Path) -> Path:
    """Return the file's name without the suffix of a compression: "a.csv" for "data/a.csv.gz"."""
    return Path(_COMPRESSED_SUFFIX.sub("", path.name))


def is_stream(path: Path) -> bool:
    """Return whether the input can be read only once, from its start to its end."""
    return path == STDIN or path.is_fifo() or path.is_char_device() or path.is_socket()


class _ReplayReader(io.RawIOBase):
    """The bytes that were already read from a pipe, followed by the rest of it."""

    def __init__(self, prefix: bytes, rest: Any) -> None:
        self._prefix, self._rest = io.BytesIO(prefix), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._prefix.readinto(buffer) or self._rest.readinto(buffer)


def _decompress_prefix(stored: bytes, compression: str) -> bytes:
    """Decompress as much as `stored` allows. `read_chunks` reports any corruption."""
    content, open_compressed = bytearray(), _COMPRESSIONS[compression][1]
    with suppress(*_DECOMPRESSION_ERRORS), open_compressed(io.BytesIO(stored)) as file:
        while len(content) < _PREFIX_BYTES and (piece := file.read1(_PREFIX_BYTES)):
            content += piece
    return bytes(content)


def _decompress_pieces(file: IO[bytes], compression: str, size: int) -> Iterator[bytes]:
    try:
        with _COMPRESSIONS[compression][1](file) as decompressed:
            yield from _read_pieces(decompressed, size, is_aligned=False)
    except _DECOMPRESSION_ERRORS as error:
        raise StreamError(f"It is not a whole {compression} file ({error}).") from error


def _read_pieces(file: IO[bytes], size: int, is_aligned: bool) -> Iterator[bytes]:
    """Yield about `size` bytes at a time. If `is_aligned`, end at a line feed, to save a copy."""

    def get_aligned_size() -> int:
        file.seek(size, io.SEEK_CUR)
        aligned_size = size + len(file.readline(size))
        file.seek(-aligned_size, io.SEEK_CUR)
        return aligned_size

    return iter(lambda: file.read(get_aligned_size() if is_aligned else size), b"")


def _recode_as_utf8(pieces: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    if encoding == "utf-8-sig":
        return chain([next(pieces, b"").removeprefix(codecs.BOM_UTF8)], pieces)
    return (text.encode() for text in codecs.iterdecode(pieces, encoding))


def _split_at_line_ends(pieces: Iterator[bytes]) -> Iterator[bytes]:
    def join_lines(parts: list[bytes]) -> bytes:
        text = b"".join(parts)
        return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text

    pending: list[bytes] = []
    blank_bytes = 0
    for piece in pieces:
        for start in range(0, len(piece), _PREFIX_BYTES):
            blank = _BLANK.fullmatch(piece, start, start + _PREFIX_BYTES)
            blank_bytes = blank_bytes + blank.end() - start if blank else 0
            if blank_bytes > _MAX_BLANK_BYTES:
                raise StreamError(f"It has over {_MAX_BLANK_BYTES >> 20} MiB of blank lines.")
        # A carriage return at the very end may be half of a line end.
        if end := piece.rfind(b"\n") + 1 or piece.rfind(b"\r", 0, -1) + 1:
            yield join_lines([*pending, piece[:end]])
            pending = []
        if end < len(piece):
            pending.append(piece[end:])
        if sum(map(len, pending)) > MAX_LINE_BYTES:
            raise StreamError(f"It has a line longer than the limit, {MAX_LINE_BYTES >> 20} MiB.")
    if pending:
        yield join_lines([*pending, b"\n"])
