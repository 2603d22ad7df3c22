"""Making batches in a ``DataLoader``'s workers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from hf_packing.training.feeds.ranks import Ranks


@dataclass(frozen=True)
class LoaderWorkers:
    """With a ``count`` of 0, the caller's process does the work."""

    count: int = 0
    seed: int = 0
    pin_memory: bool = False
    #: Further arguments of ``DataLoader``, which need workers.
    options: dict[str, Any] = field(default_factory=dict)

    def load(
        self, items: torch.utils.data.Dataset, ranks: Ranks, epoch: int, keys: Iterable[Any] | None = None
    ) -> Iterable[Any]:
        """The items as they are: all of them, or those of ``keys``, which the caller's process goes through."""
        # With the global generator, a resume would change what dropout draws.
        generator = torch.Generator().manual_seed(self.seed + ranks.count * epoch + ranks.rank)
        more = {"pin_memory": self.pin_memory, "generator": generator, **(self.options if self.count else {})}
        loader: Iterable[Any] = DataLoader(items, None, None, keys, None, self.count, collate_fn=_unchanged, **more)
        return loader


def _unchanged(item: object) -> object:
    return item
