"""``example_logprobs``: what a preference loss needs from a batch of packs."""

import torch

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.training.collators.rows import Row
from hf_packing.training.isolation.layout import segments_of
from hf_packing.training.isolation.seq2seq import TARGET_SEGMENTS
from hf_packing.training.isolation.tensors import plain

#: Which tokens are not padding. ``PackedCollator`` adds it only if an example could be taken for padding.
IS_REAL = "is_real_token"


def example_logprobs(logits: torch.Tensor, batch: Row) -> torch.Tensor:
    """The summed log-probability of each example's trained tokens, in the order of the batch, in float32.

    ``batch`` is from ``PackedCollator``. For a causal model it may also be a padded batch, with a row for each example.
    """
    if batch.get(c.LABELS) is None or batch[c.LABELS].shape != logits.shape[:2]:
        raise DataError(
            f"example_logprobs needs labels for each position of the logits, which are {tuple(logits.shape)}"
        )
    labels = plain(batch[c.LABELS]).to(logits.device)
    numbers, count = _example_numbers(batch)
    if TARGET_SEGMENTS not in batch:  # each position predicts the next label
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=c.IGNORE)
    is_trained = labels != c.IGNORE
    losses = torch.nn.functional.cross_entropy(logits[is_trained].float(), labels[is_trained], reduction="none")
    return losses.new_zeros(count).index_add(0, numbers.to(logits.device)[is_trained], -losses)


def _example_numbers(batch: Row) -> tuple[torch.Tensor, int]:
    """For each token, the number of its example in the batch; and how many there are."""
    labels = plain(batch[c.LABELS])
    if TARGET_SEGMENTS in batch:
        segments, real = batch[TARGET_SEGMENTS], batch[TARGET_SEGMENTS] >= 0
    elif batch.get(c.POSITION_IDS) is None:
        return torch.arange(len(labels))[:, None].expand(labels.shape), len(labels)
    else:
        segments, real = segments_of(batch[c.POSITION_IDS]), batch.get(IS_REAL)
    begins = torch.diff(segments, prepend=segments[:, :1] - 1).flatten() != 0
    if real is None:  # padding is one token over and over, with no label
        ids, runs = plain(batch[c.INPUT_IDS]).flatten(), begins.cumsum(0) - 1
        is_telling = (ids != ids[begins][runs]) | (labels.flatten() != c.IGNORE)
        real = torch.bincount(runs[is_telling], minlength=int(runs[-1]) + 1)[runs] > 0
    begins = begins & real.flatten()
    return (begins.cumsum(0) - 1).view(labels.shape), int(begins.sum())
