"""``even_steps``: idle batches for a rank of your own loop that has run out of data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import distributed

from hf_packing.core import columns as c
from hf_packing.core.errors import SetupError
from hf_packing.training.batches.layout import Row
from hf_packing.training.feeds.collate import without_labels
from hf_packing.training.feeds.ranks import Ranks


def even_steps(loader: Iterable[Row], *, group: "distributed.ProcessGroup | None" = None) -> Iterable[Row]:
    """The loader's batches, then idle ones for as long as any rank still has data.

    An idle batch repeats the last one with every label -100. Its loss and gradients are zero, not NaN.
    Every rank of ``group`` must iterate it. Without a process group, it changes nothing.
    """
    return _EvenSteps(loader, group)


@dataclass
class _EvenSteps:
    """An iterable, so that it can be gone through once for each epoch."""

    loader: Iterable[Row]
    group: "distributed.ProcessGroup | None"

    def __iter__(self) -> Iterator[Row]:
        if not (distributed.is_available() and distributed.is_initialized()):
            yield from self.loader
            return
        ranks = Ranks(distributed.get_rank(self.group), distributed.get_world_size(self.group), group=self.group)
        batches, last, is_first = iter(self.loader), None, True
        while True:
            batch = next(batches, None)
            if batch is not None and (not isinstance(batch, Mapping) or not torch.is_tensor(batch.get(c.LABELS))):
                raise SetupError(
                    "even_steps needs batches that are dicts with a `labels` tensor, as the collators give"
                )
            has_batch = ranks.poll(batch is not None)
            if not any(has_batch):
                return
            if is_first and not all(has_batch):  # a rank with no data at all needs a batch to idle on
                is_donor = ranks.rank == has_batch.index(True)
                lent = {k: v.cpu() if torch.is_tensor(v) else v for k, v in (batch or {}).items() if is_donor}
                last = ranks.gather(lent)[has_batch.index(True)]
            is_first = False
            last = last if batch is None else dict(batch)  # a copy, since the caller may pop from the batch
            yield without_labels(last or {}) if batch is None else batch
