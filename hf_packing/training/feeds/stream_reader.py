"""``StreamReader``: all ranks read one stream, and go on from their places on any number of ranks and workers."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from datasets import IterableDataset

from hf_packing.compat.nodes import (
    can_be_divided,
    formatted,
    rank_of,
    reseeded,
    tree_of,
    with_shuffled_shards,
    without_repeat,
)
from hf_packing.compat.repeat import for_pass
from hf_packing.compat.stage import Node
from hf_packing.compat.stream_templates import check_templates, on_saved_day, saved_templates
from hf_packing.core.errors import SetupError
from hf_packing.executors.stream.origin import identity_of
from hf_packing.executors.stream.reader import Place, first_rows, with_changes
from hf_packing.executors.stream.shared_sources import SharedSources, has_mixture
from hf_packing.stored.migrations import Stored
from hf_packing.training.batches.layout import Row
from hf_packing.training.feeds.ranks import Ranks, rebalance_batches
from hf_packing.training.feeds.stream_parts import (
    Convert,
    Converted,
    Part,
    PartBatches,
    PartReader,
    log_in,
    without_views,
)
from hf_packing.training.feeds.workers import LoaderWorkers

_TEMPLATES = "templates"
#: A rank's rows, the number of rows read up to them, and the first rank's place once all ranks have theirs.
_Dealt = tuple[list[Row], int, Place | None]


class StreamReader:
    """Every rank makes one from the same, whole stream, and makes the same calls. Each row goes to one rank.

        reader = StreamReader(stream, ranks)
        reader.resume(enumerate(positions), len(positions))  # from any number of ranks
        for epoch in range(reader.epoch, epochs):
            for rows in reader.steps(epoch, 256):            # this rank's part of 256 rows
                positions = ranks.gather(reader.position)    # `as_text` makes JSON of them

    A pass is divided into parts by shards, one for each rank and worker. A resume deals the same parts out anew, and
    the next pass is divided afresh. A mixture is one part, whose sources all ranks read and encode. A stream that
    repeats is read a pass at a time, so that no shard starts again while another has not ended.

    Args:
        in_order: Have one reader, so that the rows keep the stream's order.
    """

    def __init__(
        self, stream: IterableDataset, ranks: Ranks, workers: LoaderWorkers | None = None, in_order: bool = False
    ) -> None:
        if rank_of(stream)[1] not in (1, ranks.count):
            raise SetupError(f"this stream is split among {rank_of(stream)[1]} ranks, but there are {ranks.count}")
        self._stream, self._ranks, self._workers = stream, ranks, workers or LoaderWorkers()
        self._node, self._passes = without_repeat(tree_of(stream))
        if ranks.processes > 1:
            ranks.check_same_data(identity_of(self._node, first_rows))
        self.shards: int = self._node.num_shards
        self._most_parts = self.shards if not in_order and can_be_divided(self._node) else 1
        self._lanes = ranks.count if not in_order and has_mixture(self._node) else 1
        #: This rank's, after the rows that were handed out. It is replaced, and never changed.
        self.position = self._start_of(0, 0)

    @property
    def epoch(self) -> int:
        return int(self.position["epoch"])

    def restart(self, epoch: int) -> None:
        self.position = self._start_of(epoch, 0)

    def steps(self, epoch: int, size: int) -> Iterator[list[Row]]:
        """What is left of the epoch, as this rank's part of each ``size`` rows. It may have none of them.

        The last step of a pass may have fewer. No workers are used.
        """
        return self._in_passes(epoch, partial(self._steps_of_pass, size))

    def batches(self, epoch: int, size: int, convert: Convert, drop_last: bool = False) -> Iterator[tuple[Any, bool]]:
        """What is left of the epoch, as equally many batches on each rank, each with whether it is idle."""
        return self._in_passes(epoch, partial(self._batches_of_pass, size, convert, drop_last))

    def resume(self, positions: Iterable[tuple[int, Stored]], saved_ranks: int) -> None:
        """Go on from the ``position`` of each rank, in their order. On as many ranks, this rank's own is enough."""
        ranks, numbers, own = self._ranks, itertools.count(), list[tuple[list[int], Place | None]]()
        saved: Stored = {}
        for rank, position in positions:
            readers, reading_ranks = len(position["places"]), min(saved_ranks, self._most_parts)
            parts = position.get("parts", [[reading_ranks, rank, readers, reader] for reader in range(readers)])
            if saved_ranks != ranks.count:
                saved = {**position, "next": 0}
                pairs = zip(parts, position["places"], strict=True)
                own += [pair for pair in pairs if next(numbers) % ranks.count == ranks.rank]
            elif rank == ranks.rank:
                saved, own = position, list(zip(parts, position["places"], strict=True))
        if saved.get("lanes", 1) > 1 and not has_mixture(self._node):
            raise SetupError("this state was saved from a stream with other steps")
        check_templates(self._node, saved.get(_TEMPLATES))
        self._node = on_saved_day(self._node, saved.get(_TEMPLATES))
        dealt = {"parts": [part for part, _ in own], "places": [place for _, place in own]}
        self.position = {"lanes": 1, **saved, **dealt, _TEMPLATES: saved_templates(self._node)}

    def _start_of(self, epoch: int, pass_number: int) -> Stored:
        rank, ranks = self._ranks.rank, self._ranks.count
        readers = min(max(1, self._workers.count), len(range(rank, self._most_parts, ranks)))
        parts = [[min(ranks, self._most_parts), rank, readers, reader] for reader in range(readers)]
        start = {"epoch": epoch, "pass": pass_number, "lanes": self._lanes, "next": 0}
        return {**start, "parts": parts, "places": [None] * readers, _TEMPLATES: saved_templates(self._node)}

    def _in_passes(self, epoch: int, read: Callable[[Node], Iterator[Any]]) -> Iterator[Any]:
        if self.epoch != epoch:
            self.restart(epoch)
        node = reseeded(with_shuffled_shards(self._node, [epoch]), epoch) if epoch else self._node
        first_pass = self.position["pass"]
        for number in itertools.count(first_pass) if self._passes is None else range(first_pass, self._passes):
            if number > first_pass:
                self.position = self._start_of(epoch, number)
            has_rows = False
            for item in read(for_pass(node, number)):
                has_rows = True
                yield item
            if not has_rows and number > first_pass:
                return

    def _own_nodes(self, node: Node) -> list[Node]:
        return [formatted(Part(*part).of(node), self._stream) for part in self.position["parts"]]

    def _advance(self, number: int, place: Place | None) -> None:
        places = list(self.position["places"])
        if places:
            places[number] = place
            self.position = {**self.position, "next": (number + 1) % len(places), "places": places}

    def _steps_of_pass(self, size: int, node: Node) -> Iterator[list[Row]]:
        ranks = self._ranks
        if self.position["lanes"] > 1:
            for rows, _, place in self._dealt(node, _equal_parts(size, ranks.count), fewest=1, fills=False):
                self._advance(0, place)
                yield rows
            return
        with ExitStack() as stack:
            pairs = zip(self._own_nodes(node), self.position["places"], strict=True)
            readers = [stack.enter_context(closing(PartReader.of(*pair))) for pair in pairs]
            while True:
                rows, missing, able = list[Row](), size, list(range(ranks.count))
                while missing and able:  # those that have rows left make up for those that have ended
                    asked = dict(zip(able, _equal_parts(missing, len(able)), strict=True))
                    more = self._read_own(readers, asked.get(ranks.rank, 0))
                    counts = ranks.poll(len(more)) if ranks.processes > 1 else [len(more)]
                    rows, missing = rows + more, missing - sum(counts)
                    able = [rank for rank in able if counts[rank] == asked[rank]]
                if missing == size:
                    return
                yield without_views(rows) if ranks.count > 1 else rows

    def _read_own(self, readers: list[PartReader], count: int) -> list[Row]:
        rows, first = list[Row](), self.position["next"]
        for number in ((first + turn) % len(readers) for turn in range(len(readers))):
            if len(rows) < count and (more := readers[number].read(count - len(rows))):
                rows += more
                self._advance(number, readers[number].place())
        return rows

    def _batches_of_pass(self, size: int, convert: Convert, drop_last: bool, node: Node) -> Iterator[tuple[Any, bool]]:
        ranks, seed = self._ranks, (self.epoch, self.position["pass"])
        if self.position["lanes"] == 1:
            yield from rebalance_batches(self._own_batches(size, convert, drop_last, node, seed), ranks)
            return
        waiting: deque[tuple[bool, Place | None]] = deque()

        def keys() -> Iterator[tuple[list[Row], tuple[int, ...]]]:
            for rows, row, place in self._dealt(node, [size] * ranks.count, size if drop_last else 1, fills=True):
                waiting.append((not row, place))
                yield rows, (*seed, 0, 0, row)

        for batch in self._workers.load(Converted(convert), ranks, self.epoch, keys()):
            is_idle, place = waiting.popleft()
            self._advance(0, place)
            yield batch, is_idle

    def _own_batches(self, size: int, convert: Convert, drop_last: bool, node: Node, seed: Any) -> Iterator[Any]:
        position = self.position
        if not position["parts"]:
            return
        seeds = [(*seed, rank, worker) for _, rank, _, worker in position["parts"]]
        parts = PartBatches(
            self._own_nodes(node), position["places"], seeds, position["next"], size, drop_last, convert
        )
        workers = replace(self._workers, count=min(self._workers.count, len(seeds)))
        for number, batch, changes in filter(None, workers.load(parts, self._ranks, self.epoch)):
            self._advance(number, with_changes(changes, self.position["places"][number]))
            yield batch

    def _dealt(self, node: Node, sizes: list[int], fewest: int, fills: bool) -> Iterator[_Dealt]:
        """A mixture's rows, so many for each rank. With ``fills``, a rank that has none gets the first's, as row 0."""
        place = next(iter(self.position["places"]), None)
        sources = SharedSources(formatted(node, self._stream), log_in(place), self.position["lanes"], self._ranks)
        with closing(sources), ExitStack() as stack:
            reader = None if self._ranks.rank else stack.enter_context(closing(PartReader(sources, place)))
            while reader is None and (parcel := sources.serve()):
                yield parcel[0], parcel[1], None
            while reader is not None:
                read = [(without_views(reader.read(size)), reader.row) for size in sizes]
                parcels = [each if len(each[0]) >= fewest else (read[0][0] if fills else [], 0) for each in read]
                if not sources.deal(parcels if parcels[0][1] else [None] * len(sizes)):
                    return
                yield *parcels[0], reader.place()


def _equal_parts(total: int, parts: int) -> list[int]:
    return [(total + parts - 1 - part) // parts for part in range(parts)]
