"""The collator and the loader that a prepared trainer gets for each dataset."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel, Trainer

from hf_packing.compat.collators import (
    harms_labels,
    is_default_collator,
    is_stock_collator,
    makes_labels,
    masks_as_bert,
)
from hf_packing.compat.trainer import KEPT_COLUMNS, Loading, kept_columns
from hf_packing.core import columns as c
from hf_packing.core.attributes import setting
from hf_packing.core.errors import IsolationError
from hf_packing.executors.contents import Contents, contents_of
from hf_packing.templates.tokenizing.tokenizer import takes_images
from hf_packing.training.collators.packed import CUTS_FLASH_BOUNDARIES, PackedCollator
from hf_packing.training.collators.padding import PaddingCollator
from hf_packing.training.collators.rows import COLUMNS_READ, LOST_COLUMNS
from hf_packing.training.feeds.collate import Collate
from hf_packing.training.feeds.dataset_feed import DatasetFeed
from hf_packing.training.feeds.feed import FeedOptions
from hf_packing.training.feeds.ranks import Ranks
from hf_packing.training.feeds.stream_feed import StreamFeed
from hf_packing.training.isolation.model_parts import config_of, is_masked_lm, unwrap
from hf_packing.training.isolation.patching.install import installation_of
from hf_packing.training.isolation.prepare import prepare_model

logger = logging.getLogger(__name__)

#: ``PaddingCollator`` passes on no other arguments of a model.
_PLAIN_COLUMNS = {c.INPUT_IDS, c.ATTENTION_MASK, c.TOKEN_TYPE_IDS, c.LABELS, "label"}
_FOR_WORKERS = ("prefetch_factor", "multiprocessing_context")


def is_our_collator(collator: object) -> bool:
    return isinstance(collator, PackedCollator | PaddingCollator)


def uses_packed_collator(trainer: Trainer) -> bool:
    """Whether it has one, or may have the one that was made for its model inside a function or a loader of its own."""
    if is_our_collator(trainer.data_collator):
        return isinstance(trainer.data_collator, PackedCollator)
    installation, own_loader = installation_of(trainer.model), type(trainer).get_train_dataloader
    may_hide_it = not is_stock_collator(trainer.data_collator) or own_loader is not Trainer.get_train_dataloader
    return installation is not None and bool(installation.columns) and may_hide_it


def contents_for(trainer: Trainer, dataset: Any) -> Contents:
    """A ``Dataset`` that TRL has packed keeps TRL's collator and loader, and so its steps."""
    contents = contents_of(dataset)
    is_trls = isinstance(dataset, Dataset) and getattr(trainer.args, "packing", False) and not contents.is_marked
    is_trls = is_trls and is_stock_collator(trainer.data_collator) and c.LOSS_WEIGHTS not in contents.columns
    return Contents(contents.columns - {c.SEQ_LENGTHS}) if is_trls else contents


def _on_examples(collator: Callable[[list[Any]], Any], buckets: list[Any]) -> Any:
    return collator([{c.INPUT_IDS: ids} for bucket in buckets for ids in bucket[c.INPUT_IDS]])


class DataLoading:
    """For one trainer. ``prepare_models`` is told whether the rows cannot do without a prepared model."""

    def __init__(self, trainer: Trainer, prepare_models: Callable[[bool], None], takes_over: bool) -> None:
        self.trainer = trainer
        self.prepare_models = prepare_models
        #: False for a trainer whose rows are of a kind of its own.
        self.takes_over = takes_over
        #: The collator that the trainer came with, and those that stand in for it, by model and kind of rows.
        self.given: Any = trainer.data_collator
        self._made: dict[object, Any] = {}
        self.training_rows = contents_for(trainer, trainer.train_dataset)
        trainer.data_collator = self._collator_for(self.training_rows)

    def undo(self) -> None:
        if self.trainer.data_collator in self._made.values():
            self.trainer.data_collator = self.given

    def loader(self, loading: Loading, contents: Contents, make_theirs: Callable[[], Any]) -> Any:
        trainer, collator = self.trainer, self._collator_for(contents)
        if not self.takes_over:
            return make_theirs()
        if loading.is_training:
            self.training_rows, trainer.data_collator = contents, collator
        with setting(trainer, data_collator=collator):
            if contents.has_packs or isinstance(collator, PackedCollator):
                self._refuse_cutting(contents)
            needs_columns = contents.needs_our_collator or is_our_collator(collator)
            needs_columns = needs_columns or contents.has_buckets or uses_packed_collator(trainer)
            theirs = kept_columns(trainer)
            added = self._columns_read() - set(theirs) if needs_columns else set()
            if not self._can_feed(loading, needs_columns):
                with setting(trainer, **{KEPT_COLUMNS: [*theirs, *added]}):
                    return make_theirs()
        columns, added = ({*theirs, *added}, added) if trainer.args.remove_unused_columns else (None, set())
        is_foreign, pack_length = not is_our_collator(collator), contents.made_with.get("max_length")
        collate = Collate(collator, is_foreign, columns, added, loading.is_training, pack_length)
        options = self._options(loading, collate)
        if isinstance(loading.dataset, IterableDataset):
            return StreamFeed(loading.dataset, options)
        return DatasetFeed(loading.dataset, options, loading.make_sampler if loading.is_training else None)

    def _collator_for(self, contents: Contents) -> Any:
        trainer = self.trainer
        if trainer.data_collator not in self._made.values():  # the user may have set another
            self.given = trainer.data_collator
        has_weights, has_labels = c.LOSS_WEIGHTS in contents.columns, c.LABELS in contents.columns
        self.prepare_models(self.takes_over and (contents.has_packs or has_weights or uses_packed_collator(trainer)))
        masks = makes_labels(self.given) and getattr(self.given, "mlm", False)
        has_only_tokens = contents.has_buckets and not has_weights and c.IMAGES not in contents.columns
        if has_only_tokens and makes_labels(self.given) and (masks or not has_labels):
            return self._made.setdefault(id(self.given), partial(_on_examples, self.given))
        can_mask = masks and contents.has_packs and masks_as_bert(self.given) and is_masked_lm(trainer.model)
        is_needed = contents.needs_our_collator and is_stock_collator(self.given) and (can_mask or not masks)
        if not is_needed and (contents.is_marked or self._made) and harms_labels(self.given, has_labels):
            arguments = contents.columns.intersection(kept_columns(trainer))
            is_needed = c.INPUT_IDS in arguments and arguments <= _PLAIN_COLUMNS
        if not is_needed or not self.takes_over:
            return self.given
        key = (id(unwrap(trainer.model)), contents.has_packs, c.IMAGES in contents.columns)
        if key not in self._made:
            self._made[key] = self._our_collator(contents)
        return self._made[key]

    def _our_collator(self, contents: Contents) -> Any:
        model, processor, given = self.trainer.model, self.trainer.processing_class, self.given
        if not isinstance(unwrap(model), PreTrainedModel):
            raise IsolationError("these rows need a collator of ours: pass hp.PackedCollator or hp.PaddingCollator")
        if not is_default_collator(given) and not type(given).__module__.startswith("trl."):
            logger.warning("%s cannot keep what these rows hold, so hf_packing collates them.", type(given).__name__)
        options: dict[str, Any] = {"pad_to_multiple_of": getattr(given, "pad_to_multiple_of", None)}
        has_images, config = c.IMAGES in contents.columns and takes_images(processor), config_of(model)
        collator: Any
        if contents.has_packs:
            if getattr(given, "mlm", False):
                processor, options["mlm_probability"] = given.tokenizer, given.mlm_probability
            can_mask = is_masked_lm(model) and getattr(processor, "mask_token_id", None) is not None
            with setting(prepare_model(model), columns=set()):  # a later trainer must not take it for the user's
                collator = PackedCollator(model, processor if has_images or can_mask else None, **options)
        else:
            options |= {"padding_side": "right", "paired": bool(config.is_encoder_decoder)}
            collator = PaddingCollator(processor if has_images else config, **options)
        collator.tokenizer = getattr(given, "tokenizer", None)  # `Trainer` saves it with the model
        return collator

    def _columns_read(self) -> set[str]:
        installation = installation_of(self.trainer.model)
        if isinstance(self.trainer.data_collator, PackedCollator):
            return self.trainer.data_collator.columns
        return COLUMNS_READ | (installation.columns if installation else set())

    def _refuse_cutting(self, contents: Contents) -> None:
        trainer = self.trainer
        if contents.has_packs and contents.columns.isdisjoint((c.SEQ_LENGTHS, c.POSITION_IDS)):
            raise IsolationError(f"{LOST_COLUMNS}, also in a format or a transform")
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        if parallelism is not None and (parallelism.cp_enabled or parallelism.sp_enabled):
            raise IsolationError(
                "context parallelism cuts a pack across its examples and drops what keeps them apart; "
                "use data parallelism or FSDP"
            )
        if trainer.args.n_gpu > 1 and getattr(trainer.data_collator, "is_flat", False):
            raise IsolationError(CUTS_FLASH_BOUNDARIES)

    def _can_feed(self, loading: Loading, has_our_rows: bool) -> bool:
        trainer, dataset = self.trainer, loading.dataset
        # Sequence parallelism cuts batches up in the loader, and XLA's ranks cannot talk through `torch.distributed`.
        is_cut = trainer.get_cp_size() * trainer.get_sp_size() > 1
        if is_cut or (trainer.args.world_size > 1 and not torch.distributed.is_initialized()):
            return False
        if isinstance(dataset, IterableDataset | torch.utils.data.IterableDataset):
            return isinstance(dataset, IterableDataset)
        makes_own_batches = loading.is_training and trainer.args.train_sampling_strategy == "batch_rebalance"
        return has_our_rows and len(dataset) > 0 and not makes_own_batches

    def _options(self, loading: Loading, collate: Collate) -> FeedOptions:
        arguments = self.trainer.args
        return FeedOptions(
            collate,
            Ranks(arguments.process_index, arguments.world_size, self.trainer.get_tp_size()),
            loading.batch_size,
            drop_last=arguments.dataloader_drop_last and loading.is_training,
            seed=arguments.seed if arguments.data_seed is None else arguments.data_seed,
            workers=arguments.dataloader_num_workers,
            pin_memory=arguments.dataloader_pin_memory and arguments.device.type not in ("cpu", "mps"),
            for_workers={name: getattr(arguments, f"dataloader_{name}") for name in _FOR_WORKERS},
        )
