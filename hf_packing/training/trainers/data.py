"""What a trainer's dataset holds, and which collator that needs."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel, Trainer

from hf_packing.compat.nodes import has_our_steps, tree_of, walk
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.executors.stream.grouping import grouping_runners
from hf_packing.executors.stream.reader import first_rows
from hf_packing.stored.description import records_in, stored_schemas_in
from hf_packing.stored.migrations import Stored
from hf_packing.templates.tokenizing.tokenizer import takes_images
from hf_packing.training.collators.packed import PackedCollator
from hf_packing.training.collators.padding import PaddingCollator
from hf_packing.training.isolation.model_parts import config_of, is_masked_lm, unwrap

logger = logging.getLogger(__name__)

#: No other library writes columns of these names.
_OUR_NAMES = {c.IS_FILLER, c.IMAGES, c.TARGET_SEQ_LENGTHS, c.BUNDLE_SIZES, c.MIXED_FROM, c.ENCODED_WITH}
#: What a trainer takes when it is given none.
_DEFAULT_COLLATORS = {"default_data_collator", "DefaultDataCollator", "DataCollatorWithPadding"}
#: These only pad or join rows, so ours can do their job.
_STOCK_COLLATORS = {"DataCollatorForSeq2Seq", "DataCollatorWithFlattening", "DataCollatorForLanguageModeling"}
_STOCK_COLLATORS |= _DEFAULT_COLLATORS


@dataclass(frozen=True)
class Contents:
    """What the rows of a dataset are."""

    columns: frozenset[str] = frozenset()
    #: Something other than the names ``seq_lengths`` and ``loss_weights`` shows that they are from this library.
    is_marked: bool = False
    is_our_stream: bool = False
    #: The options of the ``pack`` or ``bucket`` that made them, if known.
    made_with: Stored = field(default_factory=dict)

    @property
    def has_buckets(self) -> bool:
        return c.IS_FILLER in self.columns

    @property
    def has_packs(self) -> bool:
        has_boundaries = c.SEQ_LENGTHS in self.columns or self.made_with.get("transform") == "pack"
        return has_boundaries and c.INPUT_IDS in self.columns and not self.has_buckets

    @property
    def needs_our_collator(self) -> bool:
        has_more = self.has_packs or self.has_buckets or not self.columns.isdisjoint((c.LOSS_WEIGHTS, c.IMAGES))
        return has_more and c.INPUT_IDS in self.columns

    @property
    def is_ours(self) -> bool:
        """Whether a trainer's own loader would harm them."""
        return self.needs_our_collator or self.has_buckets or self.is_our_stream


def contents_of(dataset: Any, depth: int = 3) -> Contents:
    """It reads no row of other people's data, unless that has a column which we would read."""
    if isinstance(dataset, Dataset | IterableDataset):
        return _contents_of_datasets(dataset)
    if isinstance(dataset, list | tuple) and dataset and isinstance(dataset[0], Mapping):
        return _described(dataset[0], is_marked=False)
    # torch's Subset and ConcatDataset, or a class of the user's around our data.
    held = dataset[:1] if isinstance(dataset, list) else ()
    held = vars(dataset).values() if hasattr(dataset, "__dict__") and _gives_rows(dataset) else held
    for inner in (contents_of(each, depth - 1) for each in held if depth and _gives_rows(each)):
        if inner.needs_our_collator:
            is_iterable = isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__")
            row = next(iter(dataset)) if is_iterable else dataset[0]
            return inner if isinstance(dataset, list) else _described(row, inner.is_marked, inner.made_with)
    return Contents()


def _gives_rows(value: object) -> bool:
    is_sequence = hasattr(value, "__getitem__") and hasattr(value, "__len__") and not isinstance(value, Mapping | str)
    return is_sequence or isinstance(value, torch.utils.data.IterableDataset)


def _contents_of_datasets(dataset: Dataset | IterableDataset) -> Contents:
    description, is_stream = dataset.info.description or "", isinstance(dataset, IterableDataset)
    made_with = [record.options for record in records_in(description)]
    made_with += [runner.job.options for runner in grouping_runners(dataset)] if is_stream else []
    is_our_stream = is_stream and (has_our_steps(tree_of(dataset)) or bool(made_with))
    is_marked = is_our_stream or bool(made_with or stored_schemas_in(description))
    names: Iterable[str] = dataset.column_names or ()
    if is_stream and not names:  # a `map` has lost them
        earlier = {name for node in walk(tree_of(dataset)) for name in node.features or ()}
        is_worth_a_read = is_marked or not earlier.isdisjoint((c.SEQ_LENGTHS, c.LOSS_WEIGHTS, *_OUR_NAMES))
        rows = first_rows(tree_of(dataset), 1, by_row=True) if is_worth_a_read else []
        row = rows[0] if rows else {}
    else:
        row = dict.fromkeys(names)
        if not is_marked and not row.keys().isdisjoint((c.SEQ_LENGTHS, c.LOSS_WEIGHTS)):
            row |= next(iter(dataset.with_format(None)), {})
    return _described(row, is_marked, made_with[0] if len(made_with) == 1 else {}, is_our_stream)


def _described(row: Any, is_marked: bool, made_with: Stored | None = None, is_our_stream: bool = False) -> Contents:
    names = set(row) if isinstance(row, Mapping) else set()
    is_marked = is_marked or bool(names & _OUR_NAMES) or names >= {c.SEQ_LENGTHS, c.POSITION_IDS}
    if not is_marked:  # such a name may mean something else
        names -= {name for name in names & {c.SEQ_LENGTHS, c.LOSS_WEIGHTS} if np.ndim(row[name]) != 1}
    return Contents(frozenset(names), is_marked, is_our_stream, made_with or {})


def is_our_collator(collator: object) -> bool:
    return isinstance(collator, PackedCollator | PaddingCollator)


def is_stock_collator(collator: object, names: set[str] = _STOCK_COLLATORS) -> bool:
    """A subclass is not. Nor is one that masks tokens."""
    kind = collator if collator is transformers.default_data_collator else type(collator)
    is_theirs = kind.__module__.startswith(("transformers.", "trl."))
    return is_theirs and getattr(kind, "__name__", "") in names and not getattr(collator, "mlm", False)


def is_default_collator(collator: object) -> bool:
    return is_stock_collator(collator, _DEFAULT_COLLATORS)


def our_collator(trainer: Trainer, contents: Contents, replaced: object) -> PackedCollator | PaddingCollator:
    """One that does the job of a stock collator, on these rows."""
    model, processor = trainer.model, trainer.processing_class
    if not isinstance(unwrap(model), PreTrainedModel):
        raise IsolationError("these rows need a collator of this library: pass hp.PackedCollator or hp.PaddingCollator")
    if not is_default_collator(replaced) and not type(replaced).__module__.startswith("trl."):
        logger.warning("%s cannot keep what these rows hold, so hf_packing collates them.", type(replaced).__name__)
    multiple = getattr(replaced, "pad_to_multiple_of", None)
    has_images = c.IMAGES in contents.columns and takes_images(processor)
    if contents.has_packs:
        can_mask = is_masked_lm(model) and getattr(processor, "mask_token_id", None) is not None
        return PackedCollator(model, processor if has_images or can_mask else None, pad_to_multiple_of=multiple)
    config = config_of(model)
    options: dict[str, Any] = {
        "padding_side": "right",
        "pad_to_multiple_of": multiple,
        "paired": bool(config.is_encoder_decoder),
    }
    return PaddingCollator(processor if has_images else config, **options)
