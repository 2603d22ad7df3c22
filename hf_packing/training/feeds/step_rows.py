"""The rows that each rank reads for each step of a ``StepLoader``."""

import json
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, IterableDataset

from hf_packing.compat.datasets import digest_of, row_selection
from hf_packing.compat.nodes import tree_of
from hf_packing.core import columns as c
from hf_packing.core.digests import RowDigest
from hf_packing.core.ledger import Ledger
from hf_packing.core.ragged import Ints
from hf_packing.executors.stream.origin import identity_of
from hf_packing.executors.stream.reader import as_text, changes_from, first_rows, with_changes
from hf_packing.planning.arrays import Shuffler
from hf_packing.stored.checkpoint import ALL_ROWS, FIRST_ROWS
from hf_packing.stored.loader_state import Place
from hf_packing.stored.migrations import Stored
from hf_packing.tables.lists import Lists
from hf_packing.training.batches.layout import Row
from hf_packing.training.collators.examples import has_tokens
from hf_packing.training.feeds.ranks import Ranks
from hf_packing.training.feeds.stream_reader import StreamReader
from hf_packing.transforms.repack import Repacker

#: For the digest of rows that are no ``Dataset``, and may be costly to make.
_ROWS_SAMPLED = 1000


class StepRows(NamedTuple):
    #: This rank's part.
    rows: Sequence[Row]
    after: Place


class IndexedRows:
    """Those of a ``Dataset``, or of any sequence. Each epoch has an order of its own, and later ones have new packs.

    ``columns`` are those that the collator reads, if that is known.
    """

    def __init__(self, dataset: Any, batch_size: int, seed: int, columns: Collection[str] | None) -> None:
        self.dataset, self.batch_size, self.seed, self.columns = dataset, batch_size, seed, columns
        self._usable = np.flatnonzero(_has_tokens(dataset))
        failed = np.setdiff1d(np.arange(len(dataset)), self._usable)
        ledger = Ledger(rows=len(dataset))
        for number, row in zip(failed, read_rows(dataset, failed), strict=True):
            ledger.drop(drop_reason(row), np.array([number]))
        if ledger.dropped and not len(self._usable):
            raise ledger.nothing_left()
        ledger.warn()

    def __len__(self) -> int:
        return -(-len(self._usable) // self.batch_size)

    @cached_property
    def settings(self) -> Stored:
        return {"streaming": False, "rows": len(self.dataset), ALL_ROWS: rows_digest(self.dataset)}

    def steps(self, start: Place, ranks: Ranks) -> Iterator[StepRows]:
        order = self._usable[Shuffler((self.seed, start.epoch)).permutation(len(self._usable))]
        repacker = self._repacker if start.epoch else None
        packs = repacker.plan((self.seed, start.epoch)) if repacker else None
        for step in range(start.step, len(self)):
            of_all_ranks = order[step * self.batch_size : (step + 1) * self.batch_size]
            own = np.array_split(of_all_ranks, ranks.count)[ranks.rank]
            rows = repacker.rows(packs[own]) if repacker and packs and len(own) else read_rows(self._formatted, own)
            yield StepRows(rows, Place(start.epoch, step + 1))

    @cached_property
    def _formatted(self) -> Any:
        """Our collators take arrays, which are read many times faster than lists."""
        if self.columns is None or not isinstance(self.dataset, Dataset) or self.dataset.format["type"]:
            return self.dataset
        shown = self.dataset.format["columns"]
        lists = [name for name in (*c.ALWAYS_PER_TOKEN, c.POSITION_IDS, c.ATTENTION_MASK) if name in shown]
        return self.dataset.select_columns(shown).with_format("numpy", lists, output_all_columns=True)

    @cached_property
    def _repacker(self) -> Repacker | None:
        if not isinstance(self.dataset, Dataset):
            return None
        return Repacker.of(self.dataset, self.dataset.column_names if self.columns is None else self.columns)


class StreamedRows:
    """Those of a stream. Each rank keeps the positions of all, so that one alone can save them."""

    def __init__(self, stream: IterableDataset, batch_size: int) -> None:
        self.stream, self.batch_size = stream, batch_size

    @cached_property
    def settings(self) -> Stored:
        identity = json.loads(as_text(identity_of(tree_of(self.stream), first_rows)))
        seeds = {"shuffling seeds": identity["seeds"]}
        return {"streaming": True, "shards": identity["shards"], **seeds, FIRST_ROWS: identity["rows"]}

    def steps(self, start: Place, ranks: Ranks) -> Iterator[StepRows]:
        reader = StreamReader(self.stream, ranks)
        if start.positions is not None:
            reader.resume(enumerate(start.positions), len(start.positions))
        positions: list[Any] = [None] * ranks.count
        for step, rows in enumerate(reader.steps(start.epoch, self.batch_size), start.step + 1):
            changes = ranks.gather(changes_from(reader.position, positions[ranks.rank]))
            positions = list(map(with_changes, changes, positions))
            yield StepRows(rows, Place(start.epoch, step, positions))


def drop_reason(row: Row) -> str:
    return str(row.get(c.DROP_REASON) or c.EMPTY)


def read_rows(dataset: Any, numbers: Ints) -> list[Row]:
    if hasattr(dataset, "__getitems__") and len(numbers):
        return list(dataset.__getitems__(numbers.tolist()))
    return [dataset[number] for number in numbers.tolist()]


def _has_tokens(dataset: Any) -> Sequence[bool] | Ints:
    """For each row. Rows that are made as they are read are taken to have some, and looked at then."""
    if isinstance(dataset, list | tuple):
        return list(map(has_tokens, dataset))
    if len(dataset):
        has_tokens(dataset[0])
    if not isinstance(dataset, Dataset) or dataset.format["type"] == "custom" or not len(dataset):
        return [True] * len(dataset)
    lengths: Ints = np.concatenate([Lists.of(chunk).lengths for chunk in dataset.data[c.INPUT_IDS].chunks])
    selection = row_selection(dataset)
    return lengths if selection is None else lengths[selection]


def rows_digest(dataset: Any) -> int:
    if isinstance(dataset, Dataset):
        return digest_of(dataset)
    digest, is_in_memory = RowDigest(), isinstance(dataset, list | tuple)
    for row in range(0, len(dataset), 1 if is_in_memory else 1 + len(dataset) // _ROWS_SAMPLED):
        digest.add_row(dataset[row])
    return sum(digest.by_column().values())
