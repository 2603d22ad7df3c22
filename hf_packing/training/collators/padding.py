"""``PaddingCollator``: rows or buckets to a padded batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from transformers import PreTrainedConfig

from hf_packing.core import columns as c
from hf_packing.core.errors import MAX_PACK_TOKENS, DataError, check_choice, check_optional_int
from hf_packing.core.ragged import Ints, Numbers
from hf_packing.core.schema import TARGET, pad_value
from hf_packing.core.types import TokenizerLike
from hf_packing.templates.tokenizing.tokenizer import load_tokenizer, takes_images
from hf_packing.training.batches.layout import Row
from hf_packing.training.batches.loss import Arrays, settle_weights, weight_entries
from hf_packing.training.batches.marks import marked
from hf_packing.training.collators.images import ImageInputs, images_in, take_images
from hf_packing.training.collators.rows import (
    as_declared,
    count_examples,
    declared_in,
    padded,
    padded_width,
    refuse_lost_boundaries,
    target_array,
    token_arrays,
)


class PaddingCollator:
    """Pads examples, or the rows of ``bucket``, to the longest, for ``model(**batch)``.

    Padding that is already there is trimmed. Labels are padded with -100 by position, so an EOS that is
    also the pad token is still trained. Fillers carry no loss.

    Args:
        tokenizer: A tokenizer, its name, or a model's config. For rows with images, the model's processor.
        padding_side: By default the tokenizer's. A decoder's target is always padded on the right.
        paired: Whether ``labels`` are a decoder's target. By default they are if they do not line up with the tokens.
    """

    def __init__(
        self,
        tokenizer: TokenizerLike,
        *,
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
        paired: bool | None = None,
    ) -> None:
        self._images = ImageInputs(tokenizer) if takes_images(tokenizer) else None
        if isinstance(tokenizer, PreTrainedConfig):
            pad_id = getattr(tokenizer.get_text_config(), "pad_token_id", None)
            usual_side, self._pad_id, self._pad_is_only_padding = "right", pad_id or 0, False
        else:
            tokenizer = load_tokenizer(tokenizer)
            usual_side, pad_id = tokenizer.padding_side, tokenizer.pad_token_id
            self._pad_id = next((i for i in (pad_id, tokenizer.eos_token_id) if i is not None), 0)
            self._pad_is_only_padding = pad_id not in (None, tokenizer.eos_token_id, tokenizer.unk_token_id)
        self.padding_side = padding_side or usual_side
        check_choice("padding_side", self.padding_side, ("left", "right"))
        self.pad_to_multiple_of = check_optional_int("pad_to_multiple_of", pad_to_multiple_of, MAX_PACK_TOKENS)
        self.paired = paired

    @property
    def blank_image_tokens(self) -> int:
        return self._images.blank_tokens if self._images else 0

    def __call__(self, rows: Sequence[Row] | Row) -> dict[str, torch.Tensor]:
        given = [rows] if isinstance(rows, Mapping) else rows
        examples = [example for row in as_declared(given) for example in _examples_in(row)]
        if not examples:
            raise DataError("there are no rows to collate")
        refuse_lost_boundaries(examples)
        label = next((name for name in (c.LABELS, "label") if examples[0].get(name) is not None), None)
        per_example = label is not None and _is_per_example(examples[0][label], label)
        has_target = False
        if label is not None and not per_example:
            has_target = any(map(is_pair, examples)) if self.paired is None else self.paired
        arrays = [self._tokens(example, aligned_labels=not has_target and not per_example) for example in examples]
        is_weighted = settle_weights(arrays)
        if is_weighted and (has_target or per_example):
            raise DataError("loss_weights are for labels that line up with the tokens")

        files = take_images([{c.IMAGES: images_in(example, 1)[0]} for example in examples], self._images)
        # A blank image at the end would change what a classifier or an encoder sees.
        is_causal = label == c.LABELS and not has_target and not per_example
        pixels = self._images.inputs(arrays, files) if self._images and (any(files) or is_causal) else {}
        ids = [example[c.INPUT_IDS] for example in arrays]
        width = self._width(ids, given, c.BUCKET_LENGTH)
        batch = {
            name: padded([a[name] for a in arrays], width, pad_value(name, self._pad_id), self.padding_side)
            for name in arrays[0]
        }
        batch[c.ATTENTION_MASK] = padded([np.ones(len(row), int) for row in ids], width, 0, self.padding_side)
        if has_target:
            targets = [self._target(example[c.LABELS]) for example in examples]
            batch[c.LABELS] = padded(targets, self._width(targets, given, c.BUCKET_TARGET_LENGTH), c.IGNORE)
        elif label is not None and per_example:
            batch[c.LABELS] = torch.tensor([np.asarray(example[label]).tolist() for example in examples])
        fillers = torch.tensor([bool(example.get(c.IS_FILLER)) for example in examples])
        batch = _without_filler_loss(batch, fillers) | pixels
        if is_weighted:
            batch |= weight_entries(batch[c.LOSS_WEIGHTS])
            batch[c.INPUT_IDS] = marked(batch[c.INPUT_IDS], needs_preparing=True)
        return batch

    def _width(self, rows: Sequence[Numbers], given: Sequence[Row], column: str) -> int:
        longest = max(*map(len, rows), *(int(row.get(column, 0)) for row in given))
        return padded_width(longest, None, self.pad_to_multiple_of)

    def _tokens(self, example: Row, aligned_labels: bool) -> Arrays:
        arrays = token_arrays(example, [c.TOKEN_TYPE_IDS], aligned_labels)
        if not len(arrays[c.INPUT_IDS]):
            reason = example.get(c.DROP_REASON) or c.EMPTY
            raise DataError(f"a row has no tokens ({reason}); bucket and BucketSampler drop and count such rows")
        if example.get(c.ATTENTION_MASK) is not None or not self._pad_is_only_padding:
            return arrays
        real = arrays[c.INPUT_IDS] != self._pad_id
        if c.LABELS in arrays:
            real |= arrays[c.LABELS].astype(np.int64) != c.IGNORE
        places = np.flatnonzero(real)
        return {name: values[places[0] : places[-1] + 1] for name, values in arrays.items()} if len(places) else arrays

    def _target(self, labels: ArrayLike) -> Ints:
        if self._pad_is_only_padding:
            labels = np.where(np.asarray(labels) == self._pad_id, c.IGNORE, np.asarray(labels).astype(np.int64))
        return target_array(labels)


def _examples_in(row: Row) -> list[Row]:
    ids = row.get(c.INPUT_IDS)
    if ids is not None and len(ids) and np.ndim(ids[0]):
        columns = {name: values for name, values in row.items() if name not in c.BUCKET_SHAPES}
        return [{name: values[index] for name, values in columns.items()} for index in range(len(ids))]
    if ids is not None and count_examples(row) > 1:
        raise DataError("a row holds several examples, which would see each other: use PackedCollator, or hp.unpack")
    return [row]


def _is_per_example(labels: ArrayLike, name: str) -> bool:
    values = np.asarray(labels)
    return name != c.LABELS or not values.ndim or (values.dtype.kind == "f" and bool(values.size))


def is_pair(example: Row) -> bool:
    if example.get(c.ENCODED_WITH):
        return TARGET in declared_in(example).sequences
    ids, labels = np.asarray(example[c.INPUT_IDS]), np.asarray(example[c.LABELS]).astype(np.int64)
    if ids.shape != labels.shape or example.get(c.ATTENTION_MASK) is None:
        return ids.shape != labels.shape
    # Both sides were padded to one length: a target shows by going on where the source has ended.
    return bool(((np.asarray(example[c.ATTENTION_MASK]) == 0) & (labels != c.IGNORE) & (labels != ids)).any())


def _without_filler_loss(batch: dict[str, torch.Tensor], fillers: torch.Tensor) -> dict[str, torch.Tensor]:
    if c.LABELS not in batch or not fillers.any():
        return batch
    if batch[c.LABELS].is_floating_point():  # no score means "ignore", so the fillers themselves go
        return {name: values[~fillers] for name, values in batch.items()}
    batch[c.LABELS][fillers] = c.IGNORE
    return batch
