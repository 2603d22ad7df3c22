"""The parts into which a pass over a stream is divided, and the reading of one rank's parts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hf_packing.compat.source_log import SourceLog
from hf_packing.compat.stage import Node
from hf_packing.executors.stream.reader import Place, Reader, changes_from
from hf_packing.executors.stream.shared_sources import SharedSources
from hf_packing.stored.checkpoint import REPLAYS, SOURCES
from hf_packing.training.batches.layout import Row

#: Makes a batch of some rows. It is also given numbers that tell them from all others, to seed what it draws.
Convert = Callable[[list[Row], tuple[int, ...]], Any]


class Part(NamedTuple):
    """The shards that one worker of one rank was given when the pass began. They stay together until it ends."""

    ranks: int
    rank: int
    workers: int
    worker: int

    def of(self, node: Node) -> Node:
        for count, index in ((self.ranks, self.rank), (self.workers, self.worker)):
            node = node if count == 1 else node.shard_data_sources(count, index, contiguous=False)
        return node


class PartReader:
    """Reads the node of a log, from its start or from a ``place``."""

    def __init__(self, log: SourceLog | SharedSources, place: Place | None) -> None:
        self._log = log
        self._reader = Reader(log.node, place, by_row=True, needs_same_rows=bool(place and place.get(REPLAYS)))

    @classmethod
    def of(cls, node: Node, place: Place | None) -> "PartReader":
        return cls(SourceLog(node, log_in(place)), place)

    @property
    def row(self) -> int:
        return self._reader.row

    def read(self, count: int) -> list[Row]:
        return list(self._reader.read(count))

    def place(self) -> Place:
        return {**self._reader.place(), SOURCES: self._log.saved()}

    def close(self) -> None:
        self._reader.close()


def log_in(place: Place | None) -> str | None:
    return place.get(SOURCES) if place else None


def without_views(rows: list[Row]) -> list[Row]:
    """For rows that are sent. A view of a window's tensor would take the whole window with it."""
    return [{name: value.clone() if torch.is_tensor(value) else value for name, value in row.items()} for row in rows]


@dataclass
class PartBatches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """A batch of each part in turn, from the one at ``first``, however many workers there are.

    It yields the part's number, the batch, and the changes to its place. None fills a turn that has no batch.
    """

    nodes: list[Node]
    places: list[Place | None]
    seeds: list[tuple[int, ...]]
    first: int
    size: int
    drop_last: bool
    convert: Convert

    def __iter__(self) -> Iterator[tuple[int, Any, Any] | None]:
        worker, count = torch.utils.data.get_worker_info(), len(self.nodes)
        index, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        with ExitStack() as stack:
            turns = [
                stack.enter_context(closing(self._batches((self.first + turn) % count) if turn < count else _nothing()))
                for turn in range(index, count + -count % workers, workers)
            ]
            has_more = True
            while has_more:
                has_more = False
                for batches in turns:
                    item = next(batches, None)
                    has_more = has_more or item is not None
                    yield item

    def _batches(self, number: int) -> Any:
        reported = self.places[number]
        with closing(PartReader.of(self.nodes[number], reported)) as reader:
            while len(rows := reader.read(self.size)) >= (self.size if self.drop_last else 1):
                place = reader.place()
                yield number, self.convert(rows, (*self.seeds[number], reader.row)), changes_from(place, reported)
                reported = place


def _nothing() -> Any:
    yield from ()


@dataclass
class Converted(torch.utils.data.Dataset):  # type: ignore[misc]
    """For rows that have been read already: they are the key of their batch."""

    convert: Convert

    def __getitem__(self, key: tuple[list[Row], tuple[int, ...]]) -> Any:
        return self.convert(*key)
