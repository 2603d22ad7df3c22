"""All ranks read and encode the sources of a mixture, and the first one mixes them.

One mixer sees every row, so shares, schedules and passes hold as they do in one process. It asks for a source's rows
a round at a time. The source's shards are divided into lanes, and one rank reads each lane's block of raw rows. All
ranks then encode equal slices of those blocks. The rows depend on the number of lanes, and not on that of the ranks.
"""

import itertools
import json
from collections.abc import Sequence
from contextlib import closing
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from hf_packing.compat.nodes import runs_functions, with_nodes
from hf_packing.compat.source_log import SourceLog
from hf_packing.compat.stage import Node, Stage, Traits
from hf_packing.compat.stand_ins import Changes, Cut, Elsewhere, with_changes_made, with_inputs_of
from hf_packing.executors.stream.bounded import holds_files
from hf_packing.executors.stream.chunks import ChunkJob
from hf_packing.executors.stream.convert import Chunk, joined
from hf_packing.executors.stream.mixing import MixJob
from hf_packing.executors.stream.reader import Place, Reader, as_text
from hf_packing.executors.stream.stage import Checkpoint, Context, Job, JobRunner, Steps, position_in
from hf_packing.executors.workers import Convert, Workers

#: A round has about so many rows. Saved places depend on these.
_ROWS, _ROWS_WITH_FILES = 1024, 64


class Peers(Protocol):
    """The ranks, and their one way to talk."""

    @property
    def rank(self) -> int: ...
    @property
    def count(self) -> int: ...
    def exchange(self, parcels: Sequence[Any]) -> list[Any]: ...


class _Request(NamedTuple):
    """For a round of one source. ``reading`` tells one pass over it from another."""

    source: int
    reading: int
    changes: Changes
    #: Of the lanes that this rank is to read.
    places: dict[int, Place | None]


def has_mixture(node: Node) -> bool:
    """Whether it has sources that ranks can share."""
    return with_inputs_of(node, _is_mixture, lambda source: source) is not None


class SharedSources:
    """The first rank reads ``node`` in place of the given one, and calls ``deal``. The others wait in ``serve``.

    As a ``SourceLog`` does, it raises ``SetupError`` if the data does not fit ``saved``.
    """

    def __init__(self, node: Node, saved: str | None, lanes: int, peers: Peers) -> None:
        self._lanes, self._peers = lanes, peers
        self._sources: list[_Source] = []
        self._readings = itertools.count()
        self.node = with_inputs_of(node, _is_mixture, self._shared)
        self._text: str | None = peers.exchange([saved] * peers.count)[0]
        for source, logs in zip(self._sources, json.loads(self._text or "[]"), strict=False):
            source.saved_logs = logs

    def saved(self) -> str:
        self._text = self._text or json.dumps([source.saved_logs for source in self._sources])
        return self._text

    def deal(self, parcels: Sequence[Any]) -> Any:
        """Send each rank its parcel, which ends its ``serve``. Returns the first one."""
        return self._peers.exchange(parcels)[0]

    def serve(self) -> Any:
        """Read and encode what the first rank asks for, until it sends a parcel."""
        while isinstance(message := self.deal([None] * self._peers.count), _Request):
            self._answer(message)
        return message

    def close(self) -> None:
        for source in self._sources:
            source.close()

    def _shared(self, node: Node) -> Node:
        self._sources.append(_Source(node, self._lanes))
        job = _RoundsJob(self._sources[-1], partial(self._rounds, len(self._sources) - 1))
        traits = Traits(runs_function=runs_functions(node), is_divisible=False, gives_tables=bool(node.iter_arrow))
        return Stage([Elsewhere(node)], JobRunner(job, traits))

    def _rounds(self, number: int, changes: Changes, saved: list[tuple[int, Place | None]] | None) -> Steps:
        source, count, reading = self._sources[number], self._peers.count, next(self._readings)
        places = dict.fromkeys(range(source.lanes)) if saved is None else dict(saved)
        while places:
            position, requests = as_text(list(places.items())), []
            for rank in range(count):
                own = {lane: place for lane, place in places.items() if (number + lane) % count == rank}
                requests.append(_Request(number, reading, changes, own))
            encoded, reports = zip(*self._answer(self.deal(requests)), strict=True)
            for lane, place, log in itertools.chain(*reports):
                places[lane], source.saved_logs[lane], self._text = place, log, None
            places = {lane: place for lane, place in places.items() if place is not None}
            if len(chunk := joined(list(encoded))):
                yield chunk, {"position": position}

    def _answer(self, request: _Request) -> list[Any]:
        """Only the first rank gets them: each rank's slice of the round, and its reports of the lanes that it read."""
        peers, source = self._peers, self._sources[request.source]
        blocks, reports = source.read(request)
        own = {lane: (len(blocks[lane]), place["row"] if place else 0) for lane, place in request.places.items()}
        starts, total, rows_before = {}, 0, 0
        for lane, (size, row) in sorted(item for each in peers.exchange([own] * peers.count) for item in each.items()):
            starts[lane], total, rows_before = total, total + size, rows_before + row
        bounds = [total * rank // peers.count for rank in range(peers.count + 1)]
        parcels = [
            {lane: _copied(block, first - starts[lane], stop - starts[lane]) for lane, block in blocks.items()}
            for first, stop in itertools.pairwise(bounds)
        ]
        pieces = {lane: piece for each in peers.exchange(parcels) for lane, piece in each.items()}
        encoded = source.encoded(joined([pieces[lane] for lane in sorted(pieces)]), rows_before + bounds[peers.rank])
        return peers.exchange([(encoded, reports), *[None] * (peers.count - 1)])


class _Source:
    """What one rank does for one source."""

    def __init__(self, node: Node, lanes: int) -> None:
        self.node, self.cut = node, Cut.of(node)
        self.lanes = min(lanes, self.cut.most_parts)
        self.saved_logs: list[str | None] = [None] * self.lanes
        runners = [step.runner for step in self.cut.steps if isinstance(step, Stage)]
        self.jobs = [runner.job for runner in runners if isinstance(runner, JobRunner)]
        fields = [field for each in (node, self.cut.raw) if each.features for field in each.features.arrow_schema]
        self._block_rows = -(-(_ROWS_WITH_FILES if any(holds_files(x.type) for x in fields) else _ROWS) // self.lanes)
        self._logs: dict[int, SourceLog] = {}
        self._readers: dict[int, tuple[int, Reader]] = {}
        asked = max((job.num_proc or 1 for job in self.jobs if isinstance(job, ChunkJob)), default=1)
        self._workers = Workers(partial(_encoded, self.cut), asked if node.iter_arrow else 1)

    def read(self, request: _Request) -> tuple[dict[int, Chunk], list[tuple[int, Place | None, str]]]:
        """Each lane's block; and its next place, which is None if it has ended, with its log."""
        blocks, reports = {}, []
        for lane, place in request.places.items():
            reader = self._reader(request, lane, place)
            blocks[lane] = reader.read(self._block_rows)
            has_ended = len(blocks[lane]) < self._block_rows
            reports.append((lane, None if has_ended else reader.place(), self._logs[lane].saved()))
        return blocks, reports

    def encoded(self, raw: Chunk, first_row: int) -> Chunk:
        size = max(1, -(-len(raw) // self._workers.count))
        tasks = ((raw[start : start + size], first_row + start) for start in range(0, len(raw), size))
        return joined(list(self._workers.map(tasks)))

    def close(self) -> None:
        self._workers.close()
        for _, reader in self._readers.values():
            reader.close()

    def _reader(self, request: _Request, lane: int, place: Place | None) -> Reader:
        reading, reader = self._readers.get(lane, (None, None))
        if reader is None or reading != request.reading:
            if reader is not None:
                reader.close()
            if lane not in self._logs:
                self._logs[lane] = SourceLog(self.cut.raw, self.saved_logs[lane], may_grow=False)
            node = with_changes_made(self._logs[lane].node, request.changes)
            node = node if self.lanes == 1 else node.shard_data_sources(self.lanes, lane, contiguous=False)
            reader = Reader(node, place, by_row=self.cut.by_row, needs_same_rows=True)
            self._readers[lane] = request.reading, reader
        return reader


class _RoundsJob(Job):
    """The checkpoint is the lanes' places before a round. The steps that encode have no state, but have options."""

    def __init__(self, source: _Source, rounds: "partial[Steps]") -> None:
        options = {name: value for job in source.jobs for name, value in job.options.items()}
        super().__init__(source.node.features, {**options, "transform": "lanes", "lanes": source.lanes})
        self.rounds = rounds

    def steps(self, context: Context, checkpoint: Checkpoint | None) -> Steps:
        return self.rounds(context.inputs[0].changes, position_in(checkpoint))


def _is_mixture(stage: Stage) -> bool:
    return isinstance(stage.runner, JobRunner) and isinstance(stage.runner.job, MixJob)


def _copied(chunk: Chunk, first: int, stop: int) -> Chunk:
    """Those of the rows that it has. A slice of a table would be sent with all of the table's buffers."""
    rows = chunk[max(0, first) : max(0, stop)]
    return (rows.take(np.arange(len(rows))) if isinstance(rows, pa.Table) else rows) if len(rows) else []


def _encoded(cut: Cut, raw: Chunk, first_row: int) -> Chunk:
    """In this process. ``first_row`` is for the numbers in an error."""

    def in_place(node: Node) -> Node:
        if isinstance(node, Stage) and isinstance(node.runner, JobRunner) and isinstance(node.runner.job, ChunkJob):
            job = copy(node.runner.job)
            job.convert, job.num_proc = partial(_numbered_from, first_row, job.convert), None
            node.runner = JobRunner(job, node.runner.traits)
        return node

    chunks = []
    with closing(Reader(with_nodes(cut.on(raw), in_place))) as reader:
        while len(chunk := reader.read(_ROWS)):
            chunks.append(chunk)
    return joined(chunks) if chunks else pa.table({})  # a worker can only send a table


def _numbered_from(offset: int, convert: Convert, chunk: Chunk, first_row: int) -> pa.Table:
    return convert(chunk, offset + first_row)
