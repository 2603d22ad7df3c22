"""``SourceLog``: what a stream has read from its sources, so that a resume can tell whether the data has changed.

The state of ``datasets`` is a shard's number and a count of rows, which fit any data. To resume, it reads that shard
again from its start, and so a digest of those rows is checked at no further cost. The digests are taken beneath every
``map``, which may be random. Shards that are not read again are known by a digest that needs little reading.
"""

import json
import os
import threading
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from datasets import Dataset

from hf_packing.compat.datasets import digest_of
from hf_packing.compat.nodes import with_leaves
from hf_packing.compat.stage import Node
from hf_packing.core.digests import RowDigest, as_bytes
from hf_packing.core.errors import SetupError

#: Rows or tables, each with a key.
Items = Iterator[tuple[Any, Any]]
Generate = Callable[..., Items]

#: A further list among a source's arguments, so that it follows the shards when they are shuffled or shared out.
_NUMBER = "hf_packing_shard"
#: A resume may read a batch or a shuffle's round again, and with it so many shards that had ended.
_ENDED_SHARDS_KEPT = 256
_FILE_END_BYTES = 4096
#: The ``Dataset``s behind a stream get this part of the work that ``digest_of`` allows.
_EFFORT = 1 / 64


class _Mark(NamedTuple):
    """How much of one shard has been read."""

    rows: int
    has_ended: bool
    digests: dict[str, int]


class SourceLog:
    """Iterate ``node`` in place of the given one. It raises ``SetupError`` if the data does not fit ``saved``.

    Without ``may_grow``, shards that were added after the place are refused too.
    """

    def __init__(self, node: Node, saved: str | None, may_grow: bool = True) -> None:
        #: For each shard, its own arguments.
        self._shards: list[tuple[Any, ...]] = []
        self._sources = 0
        self.node = with_leaves(node, self._watched)
        self._text = self._unchecked = saved
        stored: dict[str, Any] = json.loads(saved) if saved else {"marks": {}, "ended": 0}
        self._marks = {int(number): _Mark(*mark) for number, mark in stored["marks"].items()}
        self._expected = dict(self._marks)
        self._reading: dict[int, RowDigest] = {}
        #: While one source is read in its order: the shards that have ended. What follows them is free to change.
        self._ended: int | None = stored["ended"] if may_grow and self._sources == 1 else None
        #: Of the first shards, for each number of them.
        self._digests = [0]
        self._lock = threading.RLock()  # `interleave_datasets` reads ahead in threads

    def saved(self) -> str:
        with self._lock:
            if self._text is None:
                for number, digest in self._reading.items():
                    self._mark(number, digest, has_ended=False)
                stored = {"ended": self._ended, "digest": self._digest_of(self._ended), "marks": self._marks}
                self._text = json.dumps(stored)
            return self._text

    def _watched(self, leaf: Node) -> Node:
        name = next((name for name in ("generate_examples_fn", "generate_tables_fn") if hasattr(leaf, name)), None)
        lists = [value for value in leaf.kwargs.values() if isinstance(value, list)] if name else []
        if name and all(lists):
            first = len(self._shards)
            self._shards += zip(*lists, strict=True) if lists else [()]
            self._sources += 1
            leaf.kwargs = {**leaf.kwargs, _NUMBER: list(range(first, len(self._shards)))}
            setattr(leaf, name, partial(self._read, getattr(leaf, name), name == "generate_tables_fn"))
        return leaf

    def _read(self, generate: Generate, gives_tables: bool, /, **arguments: Any) -> Items:
        (number,), digest = arguments.pop(_NUMBER), RowDigest()
        self._open(number, digest)
        read, expected = partial(generate, **arguments), self._expected.get(number)
        add = digest.add_table if gives_tables else digest.add_row
        for key, item in _checked(read, expected) if expected else read():
            with self._lock:
                add(item)
                self._text = None
            yield key, item
        self._end(number, digest)

    def _open(self, number: int, digest: RowDigest) -> None:
        with self._lock:
            if self._unchecked:
                stored, count = json.loads(self._unchecked), len(self._shards)
                is_short = max(self._marks, default=-1) >= count or (stored["ended"] or 0) > count
                if is_short or stored["digest"] != self._digest_of(stored["ended"]):
                    raise _changed("a file or shard was added, removed, moved or edited")
            if number in self._reading:  # an earlier reading has stopped midway
                self._mark(number, self._reading[number], has_ended=False)
            if self._ended is not None and number > self._ended:
                self._ended = None
            self._reading[number], self._unchecked, self._text = digest, None, None

    def _end(self, number: int, digest: RowDigest) -> None:
        with self._lock:
            self._reading.pop(number, None), self._expected.pop(number, None)
            self._mark(number, digest, has_ended=True)
            self._ended, self._text = number + 1 if number == self._ended else self._ended, None
            if len(self._marks) > len(self._reading) + _ENDED_SHARDS_KEPT:
                self._marks.pop(next(number for number, mark in self._marks.items() if mark.has_ended))

    def _mark(self, number: int, digest: RowDigest, has_ended: bool) -> None:
        """Of several readings of a shard, the longest counts."""
        before = self._marks.pop(number, None)
        mark = _Mark(digest.rows, has_ended, digest.by_column())
        self._marks[number] = mark if before is None or has_ended or mark.rows > before.rows else before

    def _digest_of(self, count: int | None) -> int:
        """Of the first shards, or of all."""
        count, effort = len(self._shards) if count is None else count, _EFFORT / max(1, len(self._shards))
        for shard in self._shards[len(self._digests) - 1 : count]:
            self._digests.append(zlib.crc32(as_bytes([_outline(value, effort) for value in shard]), self._digests[-1]))
        return self._digests[count]


def _checked(read: Callable[[], Items], expected: _Mark) -> Items:
    """A shard's rows or tables. Until the check, one is held back: a table may reach past the stream's place."""
    items, digest = iter(read()), RowDigest()
    held: list[tuple[Any, Any]] = []
    has_more = False
    while digest.rows < expected.rows:
        following = next(items, None)
        if following is None:
            raise _changed(f"{expected.rows:,} rows were read from a shard that now has {digest.rows:,}")
        has_more = _add(digest, following[1], expected.rows - digest.rows)
        if digest.rows == expected.rows:
            _compare(digest, expected, read)
        yield from held
        held = [following]
    if expected.has_ended and (has_more or any(_add(digest, item, 0) for _, item in items)):
        raise _changed(f"a shard had {expected.rows:,} rows and now has more")
    yield from held
    yield from items


def _add(digest: RowDigest, item: Any, most: int) -> bool:
    """Whether it has more rows than those."""
    if isinstance(item, pa.Table):
        digest.add_table(item.slice(0, most))
        return bool(len(item) > most)
    digest.add_row(item)
    return not most


def _compare(digest: RowDigest, expected: _Mark, read: Callable[[], Items]) -> None:
    """A column that differs between any two readings, such as a random id, says nothing about the data."""
    found = digest.by_column()
    changed = [name for name, value in expected.digests.items() if found.get(name, value) != value]
    if changed:
        readings = RowDigest(), RowDigest()
        for reading in readings:
            _add(reading, next(iter(read()))[1], 1)
        once, again = (reading.by_column() for reading in readings)
        changed = [name for name in changed if once.get(name) == again.get(name)]
    if changed:
        raise _changed(f"{changed[0]!r} differs within the first {expected.rows:,} rows of a shard")


def _outline(value: Any, effort: float) -> object:
    """What a shard's argument shows of its rows. A local file is known by its size and its end, and not by its name."""
    if isinstance(value, Dataset):
        return digest_of(value, effort)
    file: Any = getattr(value, "file", None)  # a shard of `load_rows`
    if hasattr(file, "path"):
        return _outline(file.path, effort), getattr(file, "member", None), getattr(file, "size", None)
    if not isinstance(value, str | os.PathLike):
        return value
    if not os.path.isfile(value):
        return None if os.path.isdir(value) else os.path.basename(value)
    size = os.path.getsize(value)
    with open(value, "rb") as opened:
        opened.seek(max(size // 2, size - _FILE_END_BYTES))  # the head of a compressed file holds a time
        return size, zlib.crc32(opened.read())


def _changed(how: str) -> SetupError:
    return SetupError(
        f"this stream has other rows than when its state was saved: {how}. A resume would lose or repeat examples, "
        "so restore the data, its order and its seed, or start the stream anew. If the rows were encoded beforehand "
        "with a template that prints the date, give that the first run's date="
    )
