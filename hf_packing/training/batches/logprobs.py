"""``example_logprobs``: what a preference loss needs from a batch of packs."""

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.training.batches.layout import TARGET_SEGMENT_IDS, Layout, Row, segments_of


def example_logprobs(logits: torch.Tensor, batch: Row) -> torch.Tensor:
    """The summed log-probability of each example's trained tokens, in the order of the batch, in float32.

    ``batch`` is from ``PackedCollator``. For a causal model it may also be a padded batch, with a row for each example.
    """
    if batch.get(c.LABELS) is None or batch[c.LABELS].shape != logits.shape[:2]:
        raise DataError(
            f"example_logprobs needs labels for each position of the logits, which are {tuple(logits.shape)}"
        )
    labels, layout = (
        batch[c.LABELS].as_subclass(torch.Tensor).to(logits.device),
        Layout.of(segments_of(batch, c.LABELS)),
    )
    numbers = layout.per_token(np.repeat(np.arange(len(layout.lengths)), layout.lengths), -1).to(logits.device)
    if TARGET_SEGMENT_IDS not in batch:  # each position predicts the next label
        logits, labels, numbers = logits[:, :-1], labels[:, 1:], numbers[:, 1:]
    is_trained = (labels != c.IGNORE) & (numbers >= 0)
    losses = torch.nn.functional.cross_entropy(logits[is_trained].float(), labels[is_trained], reduction="none")
    return losses.new_zeros(len(layout.lengths)).index_add(0, numbers[is_trained], -losses)
