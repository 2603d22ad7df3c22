"""Which data gets a feed in place of the trainer's own loader."""

from datasets import Dataset, IterableDataset
from torch import distributed
from transformers import Trainer

from hf_packing.compat.trainer import Loading, hooks_of
from hf_packing.core import columns as c
from hf_packing.executors.stream.grouping import grouping_runners
from hf_packing.stored.description import records_in
from hf_packing.training.feeds.batches import Collate
from hf_packing.training.feeds.dataset_feed import DatasetFeed
from hf_packing.training.feeds.feed import Feed, FeedOptions
from hf_packing.training.feeds.ranks import Ranks
from hf_packing.training.feeds.stream_feed import StreamFeed
from hf_packing.training.trainers.evaluation import evaluate_by_example
from hf_packing.transforms.mix import warn_of_lost_schedule


def feed_for(trainer: Trainer, loading: Loading) -> Feed | None:
    """For any stream, and for a ``Dataset`` of packs or buckets or with a collator of ours. Else None."""
    dataset, arguments = loading.dataset, trainer.args
    # Sequence parallelism cuts the batches up in the loader, and XLA's ranks cannot talk through `torch.distributed`.
    is_cut = trainer.get_cp_size() * trainer.get_sp_size() > 1
    if is_cut or (arguments.world_size > 1 and not distributed.is_initialized()):
        return None
    if isinstance(dataset, IterableDataset):
        feed: Feed = StreamFeed(dataset, _options(trainer, loading))
    elif isinstance(dataset, Dataset) and len(dataset) and _is_ours(trainer, dataset, loading.is_training):
        if loading.is_training and arguments.train_sampling_strategy != "sequential":
            warn_of_lost_schedule(dataset, "the trainer", 'pass train_sampling_strategy="sequential"')
        feed = DatasetFeed(dataset, _options(trainer, loading), loading.make_sampler if loading.is_training else None)
    else:
        return None
    if not loading.is_training:
        evaluate_by_example(trainer)
    return feed


def _is_ours(trainer: Trainer, dataset: Dataset, is_training: bool) -> bool:
    if is_training and trainer.args.train_sampling_strategy == "batch_rebalance":  # it makes the batches itself
        return False
    return hooks_of(trainer) is not None or bool({c.SEQ_LENGTHS, c.IS_FILLER} & set(dataset.column_names))


def _options(trainer: Trainer, loading: Loading) -> FeedOptions:
    arguments = trainer.args
    return FeedOptions(
        Collate(trainer.data_collator, loading.columns, loading.is_training, _pack_length(loading.dataset)),
        Ranks(arguments.process_index, arguments.world_size, trainer.get_tp_size()),
        loading.batch_size,
        drop_last=arguments.dataloader_drop_last and loading.is_training,
        seed=arguments.seed if arguments.data_seed is None else arguments.data_seed,
        workers=arguments.dataloader_num_workers,
        pin_memory=arguments.dataloader_pin_memory and arguments.device.type not in ("cpu", "mps"),
        prefetch_factor=arguments.dataloader_prefetch_factor,
        start_method=arguments.dataloader_multiprocessing_context,
    )


def _pack_length(dataset: Dataset | IterableDataset) -> int | None:
    made_with = [record.options for record in records_in(dataset.info.description)]
    if isinstance(dataset, IterableDataset):
        made_with += [runner.job.options for runner in grouping_runners(dataset)]
    return made_with[0].get("max_length") if len(made_with) == 1 else None
