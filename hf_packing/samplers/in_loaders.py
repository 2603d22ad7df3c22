"""A sampler deals its batches to the ranks itself, so accelerate and Lightning must not do it again.

They also read ahead of the loop, so they tell the sampler how many of its batches were really taken. These are patches
of their methods, and leave every other sampler alone.
"""

from collections.abc import Callable, Iterator
from typing import Any

from hf_packing.compat.lightning import own_dealer, ranks_to_deal_to, without_distributed_sampler
from hf_packing.core.errors import SetupError
from hf_packing.samplers.batches import EpochSampler
from hf_packing.stored.migrations import Stored

Method = Callable[..., Any]


def init_shard(init: Method, shard: Any, /, *arguments: Any, **keywords: Any) -> None:
    """accelerate's ``BatchSamplerShard`` would keep one batch in so many, and repeat the first at the end."""
    init(shard, *arguments, **keywords)
    sampler = shard.batch_sampler
    if isinstance(sampler, EpochSampler):
        sampler._deal_to(shard.num_processes, shard.process_index)
        shard.num_processes, shard.process_index, shard.sampler = 1, 0, sampler
        shard.state_dict, shard.load_state_dict = sampler.state_dict, sampler.load_state_dict  # for a stateful loader


def init_dispatcher(init: Method, loader: Any, /, *arguments: Any, **keywords: Any) -> None:
    if isinstance(keywords.get("batch_sampler"), EpochSampler):
        raise SetupError(
            "accelerate would join this sampler's batches and cut them up again: leave out dispatch_batches=True"
        )
    init(loader, *arguments, **keywords)


def iterate_shard(iterate: Method, loader: Any) -> Iterator[Any]:
    """accelerate's ``DataLoaderShard`` would count the epochs from 0, whatever state the sampler has loaded."""
    sampler, skipped = loader.batch_sampler, 0
    while type(sampler).__name__ in ("BatchSamplerShard", "SkipBatchSampler"):
        sampler, skipped = sampler.batch_sampler, skipped + getattr(sampler, "skip_batches", 0)
    batches: Iterator[Any] = iterate(loader)
    return _epoch(batches, loader, sampler, skipped) if isinstance(sampler, EpochSampler) else batches


def _epoch(batches: Iterator[Any], loader: Any, sampler: EpochSampler, skipped: int) -> Iterator[Any]:
    loader.iteration, taken = sampler.epoch, 0
    for taken, batch in enumerate(batches, 1):
        if not loader.use_stateful_dataloader:  # which asks for the sampler's state as it reads, and keeps its own
            sampler._taken = sampler._start + skipped + taken
        yield batch
    sampler.set_epoch(sampler.epoch + 1)
    if loader.use_stateful_dataloader and len(sampler) and not taken + skipped:  # it has resumed at an epoch's end
        yield from loader


def prepare_for_lightning(prepare: Method, connector: Any, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
    """Lightning starts a loader before it names the epoch, and after an epoch's end it may load no state."""
    sampler, trainer = own_dealer(dataloader), connector.trainer
    if sampler is not None:
        epochs, batches = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop.batch_progress
        sampler.set_epoch(epochs.processed)
        if epochs.ready == epochs.processed and batches.is_last_batch:
            batches.reset_on_run()  # with `max_steps`, it would count the last epoch's batches against the next
    if not isinstance(sampler, EpochSampler):
        return prepare(connector, dataloader, *arguments, **keywords)
    if ranks := ranks_to_deal_to(connector, dataloader):
        sampler._deal_to(*ranks)
    if not hasattr(type(dataloader), "state_dict"):  # with these, Lightning's checkpoints hold the place
        place = _PlaceInLightning(sampler, trainer.fit_loop.epoch_loop.batch_progress)
        dataloader.state_dict, dataloader.load_state_dict = place.state_dict, place.load_state_dict
    with without_distributed_sampler(trainer):
        return prepare(connector, dataloader, *arguments, **keywords)


class _PlaceInLightning:
    """Lightning takes each epoch to be as long as the first, and ends it when its own count of batches gets there."""

    def __init__(self, sampler: EpochSampler, progress: Any) -> None:
        self.sampler, self.progress = sampler, progress

    def state_dict(self) -> Stored:
        sampler, counts = self.sampler, self.progress.current
        if self.progress.is_last_batch and counts.processed == counts.ready:
            return sampler._state(sampler.epoch + 1, [(sampler.num_replicas, 0)])
        taken = max(0, counts.processed - len(sampler) + len(sampler._batches()))
        return sampler._state(sampler.epoch, [*sampler._earlier, (sampler.num_replicas, taken)])

    def load_state_dict(self, state: Stored) -> None:
        sampler, counts = self.sampler, self.progress.current
        sampler._fixed_length = length = len(sampler)
        sampler.load_state_dict(state)
        if sampler._earlier:  # it ran on other ranks, so Lightning has counted other batches
            sampler._earlier = [part for part in sampler._earlier if part[1]]
            left = 0 if self.progress.is_last_batch else len(sampler._batches()) - sampler._start
            shift = length - left - counts.processed
            for name in ("ready", "started", "processed", "completed"):
                setattr(counts, name, getattr(counts, name) + shift)
