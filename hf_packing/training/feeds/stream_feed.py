"""The batches of a stream, for a trainer."""

from collections.abc import Iterable, Iterator
from functools import partial

from datasets import IterableDataset

from hf_packing.stored.migrations import Stored
from hf_packing.training.batches.layout import Row
from hf_packing.training.feeds.collate import Collate, Loaded
from hf_packing.training.feeds.feed import Feed, FeedOptions
from hf_packing.training.feeds.stream_reader import StreamReader


class StreamFeed(Feed):
    """In evaluation there is one reader, and so the results are in the stream's order."""

    def __init__(self, stream: IterableDataset, options: FeedOptions) -> None:
        super().__init__(stream, options)
        self.reader = StreamReader(stream, options.ranks, options.loader_workers, not options.collate.is_training)
        #: The trainer counts a stream's epochs from 0 again when it resumes.
        self.first_epoch = 0

    def settings(self) -> Stored:
        return {"shards": self.reader.shards}

    def position(self) -> Stored:
        return self.reader.position

    def resume(self, positions: Iterable[tuple[int, Stored]], saved_ranks: int) -> None:
        self.reader.resume(positions, saved_ranks)
        self.first_epoch = self.reader.epoch

    def skip(self, batches: int) -> None:
        """Its position is past them."""

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.first_epoch + epoch

    def steps(self) -> Iterator[Loaded]:
        options = self.options
        if not options.collate.is_training:
            self.reader.restart(self.epoch)
        convert = partial(_collated, options.collate, options.seed)
        for loaded, is_idle in self.reader.batches(self.epoch, options.batch_size, convert, options.drop_last):
            yield loaded.idle() if is_idle else loaded


def _collated(collate: Collate, seed: int, rows: list[Row], numbers: tuple[int, ...]) -> Loaded:
    return collate(rows, (seed, *numbers))
