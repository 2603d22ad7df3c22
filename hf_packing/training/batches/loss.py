"""A batch's loss: what it is a mean over, the weight of each token, and each example's part."""

from collections.abc import Sequence

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.core.ragged import Numbers
from hf_packing.training.batches.layout import TARGET_SEGMENT_IDS, Batch, Layout, Row, has_token_labels, segments_of
from hf_packing.training.batches.transfers import Indices, to_host

#: One example's columns.
Arrays = dict[str, Numbers]

#: For each row, the examples over which the loss is a mean. Without it, the loss is a mean over the trained labels.
LOSS_ITEMS = "loss_items"
#: The loss weights again, as the bits of a float32. FSDP and DeepSpeed round every float in a batch.
WEIGHT_BITS = "loss_weight_bits"
#: What ``Trainer`` calls the items of a whole step.
STEP_ITEMS = "num_items_in_batch"


def settle_weights(examples: Sequence[Arrays], always: bool = False) -> bool:
    """Whether a trained token has a weight other than 1. Then every example is given weights, and else none has any.

    With ``always``, weights of 1 stay too.
    """
    is_weighted = False
    for example in (example for example in examples if c.LOSS_WEIGHTS in example):
        weights = example[c.LOSS_WEIGHTS].astype(np.float32)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise DataError("loss_weights must be numbers from 0 up")
        is_trained = example.get(c.LABELS, example[c.INPUT_IDS]).astype(np.int64) != c.IGNORE
        is_weighted = is_weighted or bool((weights[is_trained] != 1).any())
    for example in examples:
        if is_weighted or (always and c.LOSS_WEIGHTS in example):
            ones = np.ones(len(example[c.INPUT_IDS]))
            example[c.LOSS_WEIGHTS] = example.get(c.LOSS_WEIGHTS, ones).astype(np.float32)
        else:
            example.pop(c.LOSS_WEIGHTS, None)
    return is_weighted


def weigh_examples_equally(examples: Sequence[Arrays]) -> None:
    """Scale the weights, in place, so that the mean over tokens is the mean over examples of each one's mean."""
    if any(c.LABELS not in example for example in examples):
        raise DataError('weighting="example" needs labels')
    counts = np.array([np.count_nonzero(example[c.LABELS] != c.IGNORE) for example in examples])
    mean = float(counts[counts > 0].mean()) if counts.any() else 1.0
    for example, count in zip(examples, counts, strict=True):
        weights = example.get(c.LOSS_WEIGHTS, np.ones(len(example[c.LABELS])))
        example[c.LOSS_WEIGHTS] = (weights * mean / max(count, 1)).astype(np.float32)


def weight_entries(weights: torch.Tensor) -> Batch:
    return {c.LOSS_WEIGHTS: weights, WEIGHT_BITS: weights.float().view(torch.int32).clone()}


def exact_weights(batch: Row) -> torch.Tensor:
    """The batch's weights in float32, with any rounding undone. One that the user has changed stays changed."""
    weights, bits = batch[c.LOSS_WEIGHTS], batch.get(WEIGHT_BITS)
    if bits is None or bits.shape != weights.shape:
        return weights.float()
    exact = bits.to(weights.device).view(torch.float32)
    return torch.where(exact.to(weights.dtype) == weights, exact, weights.float())


def count_trained(batch: Row, shifts_labels: bool) -> int:
    """The trained tokens, or the examples that have a class or a score."""
    labels = batch.get(c.LABELS)
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return next(len(value) for value in batch.values() if torch.is_tensor(value))
    return int(((labels[:, 1:] if shifts_labels and has_token_labels(batch) else labels) != c.IGNORE).sum())


def example_logprobs(logits: torch.Tensor, batch: Row) -> torch.Tensor:
    """The summed log-probability of each example's trained tokens, in the order of the batch, in float32.

    ``batch`` is from ``PackedCollator``. For a causal model it may also be a padded batch, with a row for each example.
    """
    if batch.get(c.LABELS) is None or batch[c.LABELS].shape != logits.shape[:2]:
        raise DataError(
            f"example_logprobs needs labels for each position of the logits, which are {tuple(logits.shape)}"
        )
    on_host, segments = to_host([batch[c.LABELS], segments_of(batch, c.LABELS)])
    labels, layout, shift = on_host.numpy(), Layout.of(segments), int(TARGET_SEGMENT_IDS not in batch)
    numbers = layout.per_token(np.repeat(np.arange(len(layout.lengths)), layout.lengths), -1).numpy()
    is_trained = (labels != c.IGNORE) & (numbers >= 0)
    is_trained[:, :shift] = False  # each position of a causal model predicts the next label
    indices = Indices(np.flatnonzero(is_trained) - shift, labels[is_trained], numbers[is_trained])
    places, targets, examples = indices.on(logits.device)
    chosen = logits.flatten(0, 1).index_select(0, places).float()
    losses = torch.nn.functional.cross_entropy(chosen, targets, reduction="none")
    return losses.new_zeros(len(layout.lengths)).index_add(0, examples, -losses)
