"""``Feed``: what a trainer is given in place of a ``DataLoader``."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState

from hf_packing.stored.migrations import Stored
from hf_packing.training.batches.layout import Batch
from hf_packing.training.feeds.collate import Collate, Loaded
from hf_packing.training.feeds.ranks import Ranks
from hf_packing.training.feeds.workers import LoaderWorkers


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

    @property
    def loader_workers(self) -> LoaderWorkers:
        return LoaderWorkers(self.workers, self.seed, self.pin_memory, self.for_workers)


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
    def resume(self, positions: Iterable[tuple[int, Stored]], saved_ranks: int) -> None:
        """Go on from the positions of the ranks that saved them. It goes through all of them."""

    @abstractmethod
    def skip(self, batches: int) -> None:
        """The trainer has taken so many batches of the epoch that it resumes."""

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
