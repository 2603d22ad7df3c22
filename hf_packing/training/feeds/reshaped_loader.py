"""A trainer's own loader, for a run that is resumed with other ranks or batches than it began with.

accelerate fills an epoch's last batches up with its first rows, until every rank has a whole one. So the rows of the
last step, and their weights, depend on the ranks and the batch size. Here they stay as they were when the run began.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DataLoader

from hf_packing.core.ragged import Ints
from hf_packing.training.feeds.collate import Loaded
from hf_packing.training.feeds.ranks import Ranks
from hf_packing.training.feeds.step_shape import StepShape

_LOADER_OPTIONS = ("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "prefetch_factor")


class _Share(NamedTuple):
    """A batch: the places of its rows in the epoch's order, and its weight in the mean of its step."""

    places: Ints
    weight: float


class ReshapedLoader:
    """``batches`` is the sampler of ``loader``. ``first`` and ``shape`` have equally many rows."""

    def __init__(self, loader: Any, batches: BatchSampler, first: StepShape, shape: StepShape, ranks: Ranks) -> None:
        self.dataset, self.batch_size = loader.dataset, shape.batch_size
        self._loader, self._sampler, self._shape, self.ranks = loader, batches.sampler, shape, ranks
        first.apply_to(self._sampler)
        rows, of_all_ranks = len(self._sampler), first.ranks * first.batch_size
        if batches.drop_last or first.ranks > 1:
            rows = (rows if batches.drop_last else rows + of_all_ranks - 1) // of_all_ranks * of_all_ranks
        whole_rows = rows - rows % first.rows
        self._whole = whole_rows // (shape.ranks * shape.batch_size)
        self._last = _last_step(np.arange(whole_rows, rows), first, shape)
        self._skipped = 0
        #: Whether it has come to an epoch's last step, where the ranks' batches may differ in size.
        self.is_uneven = False
        #: For each batch that was handed out: what its loss is divided by, where the trainer averages the batches.
        self.divisors: deque[float] = deque()

    def __len__(self) -> int:
        return self._whole + -(-len(self._last) // self._shape.ranks)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def skip(self, batches: int) -> None:
        self._skipped = batches

    def __iter__(self) -> Iterator[Any]:
        numbers, self._skipped = range(self._skipped, len(self)), 0
        options = {name: getattr(self._loader, name) for name in (*_LOADER_OPTIONS, "multiprocessing_context")}
        batches = DataLoader(self.dataset, batch_sampler=self._rows(numbers), **options)
        self.divisors.clear()
        for number, batch in zip(numbers, batches, strict=True):
            weight, self.is_uneven = self._share(number).weight, number >= self._whole
            divisor = 1 / (weight * self._shape.ranks) if weight else 1
            self.divisors.append(round(divisor) if math.isclose(divisor, round(divisor)) else divisor)
            yield batch if weight else Loaded(batch, {}).idle().batch

    def _rows(self, numbers: range) -> Iterator[list[int]]:
        # A sampler may draw from the global generator, whose state a rank that has joined does not have.
        drawn = np.fromiter(self._sampler, np.int64)
        order = self.ranks.exchange([drawn[:0] if self.ranks.rank else drawn] * self.ranks.count)[0]
        for number in numbers:
            yield np.take(order, self._share(number).places, mode="wrap").tolist()

    def _share(self, number: int) -> _Share:
        ranks, size, accumulation = self._shape
        index = number * ranks + self.ranks.rank
        if number < self._whole:
            return _Share(np.arange(index * size, (index + 1) * size), 1 / (ranks * accumulation))
        index -= self._whole * ranks
        return self._last[index] if index < len(self._last) else _Share(self._last[0].places, 0)


def _last_step(places: Ints, first: StepShape, shape: StepShape) -> list[_Share]:
    """Each batch of the first shape weighed the same. Only the last may be short, and its rows then weighed more."""
    if not len(places):
        return []
    count, slots = -(-len(places) // first.batch_size), shape.ranks * shape.accumulation
    whole = len(places) - len(places) % first.batch_size
    short = _divided(places[whole:], 1 / count, shape.batch_size, max(1, slots - bool(whole)))
    if whole and len(short) == slots:
        return [_Share(places, 1)]
    return _divided(places[:whole], whole // first.batch_size / count, shape.batch_size, slots - len(short)) + short


def _divided(places: Ints, weight: float, size: int, most: int) -> list[_Share]:
    """Into batches of that size, or larger ones if they would be more than ``most``."""
    size = max(size, -(-len(places) // max(1, most)))
    edges = [*range(0, len(places), size), len(places)]
    return [_Share(places[a:b], weight * (b - a) / len(places)) for a, b in itertools.pairwise(edges)]
