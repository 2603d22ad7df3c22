"""Files with one row on each line: reading them in blocks, and in parts that can be read apart."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import IO

import numpy as np
import pyarrow as pa

from hf_packing.core import columns as c
from hf_packing.core.errors import MAX_ROW_TOKENS, DataError
from hf_packing.io.rows.files import DataFile, ReadOptions, wrong_encoding

#: About how many characters are turned into rows at a time.
BLOCK_SIZE = 2**20
#: A stream reads a larger file as several shards, which workers share out and a resume skips.
SHARD_BYTES = 2**25


@dataclass(frozen=True)
class Shard:
    """A whole file, or the lines that start within one stretch of it."""

    file: DataFile
    #: Which bytes, or for Parquet which row groups.
    part: range | None = None


def can_be_cut(file: DataFile, options: ReadOptions) -> bool:
    # In other encodings, the byte of a line feed may be half of another character.
    return file.is_plain and _is_utf8(options.encoding)


def line_shards(file: DataFile, options: ReadOptions) -> list[Shard]:
    if not can_be_cut(file, options) or file.size <= SHARD_BYTES:
        return [Shard(file)]
    return [Shard(file, range(start, start + SHARD_BYTES)) for start in range(0, file.size, SHARD_BYTES)]


def line_blocks(shard: Shard, encoding: str) -> Iterator[bytes]:
    """Whole lines in UTF-8, each ending in a line feed. What could not be decoded is invalid UTF-8 here."""
    with _byte_reader(shard, encoding) as read:
        waiting = read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        # Reading as much again as waits keeps a long line from being copied many times.
        while more := read(max(BLOCK_SIZE, len(waiting))):
            # A carriage return at the very end may be half of a CRLF.
            stop = more.rfind(b"\n") + 1 or more.rfind(b"\r", 0, -1) + 1
            if stop:
                yield _with_line_feeds(waiting + memoryview(more)[:stop])
            waiting = more[stop:] if stop else waiting + more
            if len(waiting) > MAX_ROW_TOKENS:
                raise DataError(f"{shard.file.name} has a line of more than {MAX_ROW_TOKENS:,} bytes")
        if waiting:
            yield _with_line_feeds(waiting.removesuffix(b"\n") + b"\n")


def count_lines(block: bytes) -> int:
    """Several times quicker than ``bytes.count``."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def lines_before(shard: Shard) -> int:
    """The lines of the file before this shard. They are counted only when a message needs a line's number."""
    if shard.part is None:
        return 0
    before = range(shard.part.start)
    return sum(_line_count(Shard(shard.file, before[start : start + SHARD_BYTES])) for start in before[::SHARD_BYTES])


def unreadable(file: DataFile, line: int, problem: str) -> str:
    """The reason under which a line is dropped."""
    return f"{c.UNREADABLE}: {file.name}, line {line}: {problem}"


def text_tables(shard: Shard, options: ReadOptions) -> Iterator[pa.Table]:
    """One document for each line that is not blank."""
    for block in line_blocks(shard, options.encoding):
        try:
            lines = block.decode().split("\n")
        except UnicodeError as error:
            raise DataError(f"{shard.file.name} is {wrong_encoding(options.encoding)} ({error})") from error
        yield pa.table({"text": pa.array([line for line in lines if line.strip()], pa.string())})


def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith("utf-8")


def _with_line_feeds(block: bytes) -> bytes:
    return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


@lru_cache(maxsize=2**16)
def _line_count(shard: Shard) -> int:
    return sum(map(count_lines, line_blocks(shard, "utf-8")))


@contextmanager
def _byte_reader(shard: Shard, encoding: str) -> Iterator[Callable[[int], bytes]]:
    """A function that reads on in the shard. UTF-8 is not decoded, which would take longer than parsing it."""
    if not _is_utf8(encoding):
        with shard.file.open_text(encoding, errors="surrogateescape") as text:
            yield lambda size: text.read(size).encode(errors="surrogatepass")
        return
    with shard.file.open() as file:
        if shard.part is None:
            yield file.read
            return
        start, stop = (_line_start(file, offset) for offset in (shard.part.start, shard.part.stop))
        file.seek(start)
        yield lambda size: file.read(min(size, stop - file.tell()))


def _line_start(file: IO[bytes], offset: int) -> int:
    """The first place at or after ``offset`` where a line starts."""
    if not offset:
        return 0
    file.seek(offset - 1)
    return offset - 1 + len(file.readline())
