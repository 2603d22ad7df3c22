"""The batches of a ``Dataset``, or of any sequence of rows. Every rank works out the same order from the seed."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from datasets.formatting import get_formatter
from torch.utils.data import RandomSampler

from hf_packing.compat.datasets import digest_of
from hf_packing.core import columns as c
from hf_packing.core.digests import RowDigest
from hf_packing.core.ragged import Ints
from hf_packing.executors.stream.origin import digests_of
from hf_packing.stored.checkpoint import ALL_ROWS, FIRST_ROWS
from hf_packing.stored.migrations import Stored
from hf_packing.tables.examples import Groups
from hf_packing.training.batches.layout import Row
from hf_packing.training.feeds.collate import Loaded
from hf_packing.training.feeds.feed import Feed, FeedOptions
from hf_packing.transforms.repack import Repacker

_ROWS_COMPARED = 8
#: Of rows that are no ``Dataset``, and may be costly to make.
_ROWS_SAMPLED = 1000
#: The setting that names an epoch which a trainer that was not prepared has begun, and so has the stored packs.
STORED_EPOCH = "epoch on the stored packs"


class DatasetFeed(Feed):
    """The first epoch has the stored packs, in the order of the trainer's sampler. Later ones are packed afresh."""

    def __init__(self, dataset: Dataset, options: FeedOptions, make_sampler: Callable[[Dataset], Any] | None) -> None:
        super().__init__(dataset, options)
        self._sampler = make_sampler(dataset) if make_sampler else None
        self._skipped = 0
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
        rows = len(self.dataset if self._sampler is None else self._sampler)
        whole, rest = divmod(rows, self.batch_size * self.options.ranks.count)
        return whole + int(rest > 0 and not self.options.drop_last)

    def settings(self) -> Stored:
        data = {"rows": len(self.dataset), FIRST_ROWS: self._first_rows, ALL_ROWS: self._rows_digest}
        order = {"sampler's order": self._order_digest, STORED_EPOCH: self.stored_epoch}
        return {"seed": self.options.seed, **data, "drop_last": self.options.drop_last, **order}

    def position(self) -> None:
        return None

    def resume(self, position: Stored | None, batches: int) -> None:
        self._skipped = batches

    def steps(self) -> Iterator[Loaded]:
        torch.empty((), dtype=torch.int64).random_()  # as the trainer's own loader does, so that dropout draws the same
        repacker = self._repacker if self.epoch not in (0, self.stored_epoch) else None
        packs = repacker.plan((self.options.seed, self.epoch)) if repacker else None
        steps, self._skipped = range(self._skipped, len(self)), 0
        batches = _Batches(self._rows, repacker, packs, self._order(self.epoch), steps, self.options, self.epoch)
        return iter(self.options.loader_workers.load(batches, self.options.ranks, self.epoch))

    @cached_property
    def _repacker(self) -> Repacker | None:
        """Any other sampler than the usual one chooses among the stored packs."""
        may_repack = type(self._sampler) is RandomSampler and isinstance(self.dataset, Dataset)
        return Repacker.of(self.dataset, self._needed) if may_repack else None

    @cached_property
    def _rows_digest(self) -> int:
        if isinstance(self.dataset, Dataset):
            return digest_of(self.dataset)
        digest, is_in_memory = RowDigest(), isinstance(self.dataset, list | tuple)
        for row in range(0, len(self.dataset), 1 if is_in_memory else 1 + len(self.dataset) // _ROWS_SAMPLED):
            digest.add_row(self.dataset[row])
        return sum(digest.by_column().values())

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
    steps: range
    options: FeedOptions
    epoch: int

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> Loaded:
        step, ranks = self.steps[index], self.options.ranks
        size = self.options.batch_size * ranks.count
        of_all_ranks = self.order[step * size : (step + 1) * size]
        own = np.array_split(of_all_ranks, ranks.count)[ranks.rank]
        rows = self._rows(own if len(own) else of_all_ranks[:1])
        loaded = self.options.collate(rows, (self.options.seed, self.epoch, step, ranks.rank))
        return loaded if len(own) else loaded.idle()

    def _rows(self, numbers: Ints) -> list[Row]:
        if self.repacker is None or self.packs is None:
            read = getattr(self.dataset, "__getitems__", lambda some: [self.dataset[number] for number in some])
            return list(read(numbers.tolist()))
        table, style = self.repacker.build(self.packs[numbers]), self.dataset.format
        table = table.select([name for name in style["columns"] if name in table.column_names])
        formatter = get_formatter(style["type"], features=self.dataset.features, **style["format_kwargs"])
        return [formatter.format_row(table.slice(row, 1)) for row in range(len(table))]
