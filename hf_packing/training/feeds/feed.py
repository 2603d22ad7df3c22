"""``Feed``: what a trainer is given in place of a ``DataLoader``."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from torch.utils.data import DataLoader

from hf_packing.core.errors import SetupError
from hf_packing.stored.migrations import Stored
from hf_packing.training.batches.layout import Batch
from hf_packing.training.feeds.collate import Collate, Loaded
from hf_packing.training.feeds.ranks import Ranks


@dataclass(frozen=True)
class FeedOptions:
    collate: Collate
    ranks: Ranks
    batch_size: int
    drop_last: bool
    seed: int
    workers: int
    #: Further arguments of ``DataLoader``: ``pin_memory``, and those that need workers.
    pin_memory: bool
    for_workers: dict[str, Any]


class Feed(ABC, DataLoaderStateMixin):  # type: ignore[misc]
    """The batches of one rank. Every rank has as many, and together they hold each row once."""

    def __init__(self, dataset: Any, options: FeedOptions) -> None:
        self.dataset = dataset
        self.options = options
        self.batch_size = options.batch_size
        self.gradient_state = GradientState()
        self.epoch = 0
        #: The sum of the ``counts`` of all batches that were handed out.
        self.counts: Counter[str] = Counter()

    @abstractmethod
    def steps(self) -> Iterator[Loaded]:
        """The rest of the epoch."""

    @abstractmethod
    def settings(self) -> Stored:
        """What must be equal for a position to be resumed."""

    @abstractmethod
    def position(self) -> Stored | None:
        """After the batches that were handed out. It stays as it is when more are."""

    @abstractmethod
    def resume(self, position: Stored | None, batches: int) -> None:
        """Go on from a position, at which the trainer had taken so many batches of its epoch."""

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        for loaded in self.steps() if self.options.collate.is_training else self._with_end_marked():
            self.counts.update(loaded.counts)
            yield loaded.batch

    def _with_end_marked(self) -> Iterator[Loaded]:
        """With ``batch_eval_metrics``, the trainer asks accelerate whether a batch is the last."""
        self.begin()
        try:
            steps = self.steps()
            following = next(steps, None)
            while following is not None:
                loaded, following = following, next(steps, None)
                self.end_of_dataloader = following is None
                yield loaded
        finally:
            self.end()

    def _in_workers(self, items: torch.utils.data.Dataset, workers: int) -> Iterable[Any]:
        options, ranks = self.options, self.options.ranks
        # With the global generator, a resume would change what dropout draws.
        generator = torch.Generator().manual_seed(options.seed + ranks.count * self.epoch + ranks.rank)
        more = {"pin_memory": options.pin_memory, "generator": generator, **(options.for_workers if workers else {})}
        loader: Iterable[Any] = DataLoader(items, batch_size=None, collate_fn=_unchanged, num_workers=workers, **more)
        return loader

    def _check_ranks_agree(self, identity: object) -> None:
        if any(other != identity for other in self.options.ranks.gather(identity)):
            raise SetupError(
                "the ranks were given different data, so some examples would be lost and others repeated: give every "
                "rank the whole dataset, and every shuffle a seed. The prepared trainer shares the data out itself"
            )


def _unchanged(item: object) -> object:
    return item
