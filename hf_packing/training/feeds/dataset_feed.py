"""The batches of a ``Dataset``, or of any sequence of rows. Every rank works out the same order from the seed."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from torch.utils.data import RandomSampler

from hf_packing.core import columns as c
from hf_packing.core.ragged import Ints
from hf_packing.executors.stream.origin import digests_of
from hf_packing.stored.checkpoint import ALL_ROWS, FIRST_ROWS
from hf_packing.stored.migrations import Stored
from hf_packing.tables.examples import Groups
from hf_packing.training.batches.layout import Row
from hf_packing.training.collators.masking import same_masks
from hf_packing.training.feeds.collate import Loaded
from hf_packing.training.feeds.feed import Feed, FeedOptions
from hf_packing.training.feeds.step_rows import read_rows, rows_digest
from hf_packing.training.feeds.step_shape import StepShape
from hf_packing.transforms.repack import Repacker

_ROWS_COMPARED = 8
#: The setting that names an epoch which a trainer that was not prepared has begun, and so has the stored packs.
STORED_EPOCH = "epoch on the stored packs"


class _Cuts(NamedTuple):
    """An epoch's order, cut into one batch for each rank in turn. The last rows are spread over all ranks."""

    rows: int
    ranks: int
    batch_size: int

    @classmethod
    def of(cls, rows: int, ranks: int, batch_size: int, drop_last: bool) -> "_Cuts":
        return cls(rows - (rows % (ranks * batch_size) if drop_last else 0), ranks, batch_size)

    @property
    def batches(self) -> int:
        turns, rest = divmod(self.rows, self.ranks * self.batch_size)
        return turns * self.ranks + min(rest, self.ranks)

    def places(self, batch: int) -> Ints:
        (turn, rank), size = divmod(batch, self.ranks), self.ranks * self.batch_size
        each, more = divmod(min(size, self.rows - turn * size), self.ranks)
        return turn * size + rank * each + min(rank, more) + np.arange(each + (rank < more), dtype=np.int64)

    def batches_with(self, places: Ints) -> list[int]:
        first, last = (int(place) // (self.ranks * self.batch_size) for place in (places[0], places[-1]))
        near = range(first * self.ranks, (last + 1) * self.ranks)
        return [batch for batch in near if np.isin(self.places(batch), places).any()]


class DatasetFeed(Feed):
    """The first epoch has the stored packs, in the order of the trainer's sampler. Later ones are packed afresh."""

    def __init__(self, dataset: Dataset, options: FeedOptions, make_sampler: Callable[[Dataset], Any] | None) -> None:
        super().__init__(dataset, options)
        self._sampler = make_sampler(dataset) if make_sampler else None
        self._skipped = 0
        rows = len(dataset if self._sampler is None else self._sampler)
        self._cuts = self._first_cuts = _Cuts.of(rows, options.ranks.count, options.batch_size, options.drop_last)
        self.stored_epoch: int | None = None
        self._rows, self._needed = dataset, list[str]()
        if isinstance(dataset, Dataset):
            self._select_columns(dataset)
            self._first_rows = digests_of(dataset.with_format("arrow")[:_ROWS_COMPARED])
        else:
            self._first_rows = digests_of([dataset[row] for row in range(min(len(dataset), _ROWS_COMPARED))])
        options.ranks.check_same_data((len(dataset), self._first_rows))

    def _select_columns(self, dataset: Dataset) -> None:
        wanted = self.options.collate.columns
        self._needed = [name for name in dataset.column_names if wanted is None or name in wanted]
        counted = [name for name in (c.SEQ_LENGTHS, c.IS_FILLER, c.MIXED_FROM) if name in dataset.column_names]
        has_transform = dataset.format["type"] == "custom"
        self._rows = dataset if has_transform else dataset.select_columns(list(dict.fromkeys(self._needed + counted)))

    def __len__(self) -> int:
        return -(-self._cuts.batches // self.options.ranks.count)

    def keep_steps_of(self, first: StepShape) -> None:
        """Give each step the rows that it has in this shape, and with the same batch size the same batches."""
        first.apply_to(self._sampler)
        rows = len(self.dataset if self._sampler is None else self._sampler)
        self._cuts = self._first_cuts = _Cuts.of(rows, first.ranks, first.batch_size, self.options.drop_last)
        if first.batch_size != self.batch_size:
            self._cuts = _Cuts(self._cuts.rows, self.options.ranks.count, self.batch_size)

    def settings(self) -> Stored:
        data = {"rows": len(self.dataset), FIRST_ROWS: self._first_rows, ALL_ROWS: self._rows_digest}
        order = {"sampler's order": self._order_digest, STORED_EPOCH: self.stored_epoch}
        return {"seed": self.options.seed, **data, "drop_last": self.options.drop_last, **order}

    def position(self) -> None:
        return None

    def resume(self, positions: Iterable[tuple[int, Stored]], saved_ranks: int) -> None:
        deque(positions, maxlen=0)

    def skip(self, batches: int) -> None:
        self._skipped = batches

    def steps(self) -> Iterator[Loaded]:
        torch.empty((), dtype=torch.int64).random_()  # as the trainer's own loader does, so that dropout draws the same
        repacker = self._repacker if self.epoch not in (0, self.stored_epoch) else None
        packs = repacker.plan((self.options.seed, self.epoch)) if repacker else None
        steps, self._skipped = range(self._skipped, len(self)), 0
        order, cuts = self._order(self.epoch), (self._cuts, self._first_cuts)
        batches = _Batches(self._rows, repacker, packs, order, *cuts, steps, self.options, self.epoch)
        return iter(self.options.loader_workers.load(batches, self.options.ranks, self.epoch))

    @cached_property
    def _repacker(self) -> Repacker | None:
        """Any other sampler than the usual one chooses among the stored packs."""
        may_repack = type(self._sampler) is RandomSampler and isinstance(self.dataset, Dataset)
        return Repacker.of(self.dataset, self._needed) if may_repack else None

    @cached_property
    def _rows_digest(self) -> int:
        return rows_digest(self.dataset)

    @cached_property
    def _order_digest(self) -> int:
        return zlib.crc32(self._order(0).tobytes())

    def _order(self, epoch: int) -> Ints:
        if self._sampler is None:
            return np.arange(len(self.dataset))
        seed = self.options.seed + epoch
        if isinstance(self._sampler, RandomSampler):  # as accelerate seeds it, so that the order is the trainer's own
            self._sampler.generator = torch.Generator().manual_seed(seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return np.fromiter(self._sampler, np.int64)


@dataclass
class _Batches(torch.utils.data.Dataset):  # type: ignore[misc]
    """One rank's batches for some ``steps``. The rows are the dataset's, or those of ``packs``."""

    dataset: Dataset
    repacker: Repacker | None
    packs: Groups | None
    order: Ints
    cuts: _Cuts
    #: Those with which the run began.
    first_cuts: _Cuts
    steps: range
    options: FeedOptions
    epoch: int

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> Loaded:
        ranks = self.options.ranks
        number = self.steps[index] * ranks.count + ranks.rank
        if number >= self.cuts.batches:
            return self._collated(self.cuts, number - ranks.rank, most=1).idle()
        if self.cuts == self.first_cuts:
            return self._collated(self.cuts, number)
        numbers = self.first_cuts.batches_with(self.cuts.places(number))
        with same_masks(lambda: [self._collated(self.first_cuts, each) for each in numbers]):
            return self._collated(self.cuts, number)

    def _collated(self, cuts: _Cuts, number: int, most: int | None = None) -> Loaded:
        rows = self._rows(self.order[cuts.places(number)[:most]])
        return self.options.collate(rows, (self.options.seed, self.epoch, *divmod(number, cuts.ranks)))

    def _rows(self, numbers: Ints) -> Sequence[Row]:
        if self.repacker is None or self.packs is None:
            return read_rows(self.dataset, numbers)
        return self.repacker.rows(self.packs[numbers])
