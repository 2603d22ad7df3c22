"""Reading a stream in chunks, with an exact place after each."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import pyarrow as pa

from hf_packing.compat.nodes import forgets_rows, started
from hf_packing.compat.stage import Node
from hf_packing.core.errors import DataError, SetupError
from hf_packing.executors.stream.convert import Chunk, joined
from hf_packing.executors.stream.origin import check_origin, origin_of
from hf_packing.stored.migrations import Stored

logger = logging.getLogger(__name__)

_ROWS_SKIPPED_AT_A_TIME = 1000
#: The node's ``state``, the rows to ``skip`` from there, the number of the next ``row``, and the stream's ``origin``.
Place = Stored


class Reader:
    """Reads a copy of one node, from its start or from an earlier reader's ``place``.

    Raises ``SetupError`` if the place belongs to another stream.

    Args:
        by_row: Read Python rows, even from a node that has tables.
        needs_same_rows: The caller reads rows again when it resumes, so a random ``map`` would make that inexact.
    """

    def __init__(
        self, node: Node, place: Place | None = None, *, by_row: bool = False, needs_same_rows: bool = False
    ) -> None:
        place = place or {"state": None, "skip": 0, "row": 0}
        self._origin: Stored | None = place.get("origin")
        if self._origin is not None:
            check_origin(self._origin, node, _first_rows_by_row if by_row else first_rows, needs_same_rows)
        # A shuffle buffer is not in its own state, but it fills the same way when the stream is read from its start.
        self._replays = forgets_rows(node)
        if self._replays and place["row"]:
            logger.warning(
                "Resuming behind .shuffle() reads its first %d rows again; hp.shuffle does not.", place["row"]
            )
        try:
            self._node = started(node, place["state"])
        except (KeyError, IndexError) as error:
            raise SetupError("this state was saved from a stream with other steps") from error
        self._is_arrow = bool(self._node.iter_arrow) and not by_row
        self._items: Iterator[Any] = self._node.iter_arrow() if self._is_arrow else iter(self._node)
        #: The node's state before the current table, and the rows used since.
        self._state, self._used = place["state"], 0
        self._rest: pa.Table | None = None
        self._to_skip = place["skip"]
        self._before = self._after = place
        self.row: int = place["row"]

    def read(self, count: int) -> Chunk:
        """``count`` rows, or fewer where the stream ends."""
        while self._to_skip:
            skipped = len(self._take(min(self._to_skip, _ROWS_SKIPPED_AT_A_TIME)))
            if not skipped:
                raise DataError("the stream ends before the place at which its state was saved: the data has changed")
            self._to_skip -= skipped
        chunk = self._take(count)
        if not self.row and self._origin is None:
            self._origin = origin_of(self._node, chunk)
        self.row += len(chunk)
        state, skip = (None, self.row) if self._replays else (self._state, self._used)
        self._before, self._after = self._after, {"state": state, "skip": skip, "row": self.row}
        return chunk

    def place(self) -> Place:
        return {**self._after, "origin": self._origin}

    def place_before_read(self) -> Place:
        """From there, the latest ``read`` gives the same chunk again."""
        return {**self._before, "origin": self._origin}

    def close(self) -> None:
        getattr(self._items, "close", lambda: None)()

    def _take(self, count: int) -> Chunk:
        if not self._is_arrow:
            rows = [row for _, row in islice(self._items, count)]
            self._state, self._used = self._node.state_dict(), 0
            return rows
        parts = []
        while count:
            if self._rest is None or not len(self._rest):
                before = self._node.state_dict()
                item = next(self._items, None)
                if item is None:
                    break
                self._rest, self._state, self._used = item[1], before, 0
            parts.append(self._rest.slice(0, count))
            self._rest = self._rest.slice(len(parts[-1]))
            self._used += len(parts[-1])
            count -= len(parts[-1])
        return joined(parts)


def as_text(places: object) -> str:
    """As JSON. The states of ``datasets`` may hold NumPy values."""
    return json.dumps(places, default=lambda value: value.tolist())


def changes_from(new: Any, old: Any) -> Any:
    """``new`` with ``...`` for each text that ``old`` has too. A place holds a whole window, which seldom changes."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {name: changes_from(value, old.get(name)) for name, value in new.items()}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(changes_from, new, old))
    return ... if isinstance(new, str) and new == old else new


def with_changes(changes: Any, old: Any) -> Any:
    if isinstance(changes, dict) and isinstance(old, dict):
        return {name: with_changes(value, old.get(name)) for name, value in changes.items()}
    if isinstance(changes, list) and isinstance(old, list) and len(changes) == len(old):
        return list(map(with_changes, changes, old))
    return old if changes is ... else changes


def first_rows(node: Node, count: int, by_row: bool = False) -> Chunk:
    with closing(Reader(node, by_row=by_row)) as reader:
        return reader.read(count)


def _first_rows_by_row(node: Node, count: int) -> Chunk:
    return first_rows(node, count, by_row=True)
