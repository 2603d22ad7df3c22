"""``example_logprobs``: what a preference loss needs from a batch of packs."""

import torch

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.training.collators.rows import Row
from hf_packing.training.isolation.layout import segments_of, text_positions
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


def real_tokens(batch: Row) -> torch.Tensor:
    """Which tokens of a batch of packs are not padding. That is one token over and over, with no label."""
    if batch.get(IS_REAL) is not None:
        return batch[IS_REAL]
    ids, begins = plain(batch[c.INPUT_IDS]), _begins(segments_of(text_positions(batch[c.POSITION_IDS])))
    runs = begins.cumsum(0) - 1
    is_telling = ids.flatten() != ids.flatten()[begins][runs]
    if batch.get(c.LABELS) is not None:
        is_telling |= plain(batch[c.LABELS]).flatten() != c.IGNORE
    return (torch.bincount(runs[is_telling], minlength=int(runs[-1]) + 1)[runs] > 0).view(ids.shape)


def _example_numbers(batch: Row) -> tuple[torch.Tensor, int]:
    """For each token, the number of its example in the batch; and how many there are."""
    shape = batch[c.LABELS].shape
    if TARGET_SEGMENTS in batch:
        segments, real = batch[TARGET_SEGMENTS], batch[TARGET_SEGMENTS] >= 0
    elif batch.get(c.POSITION_IDS) is None or getattr(batch.get(c.ATTENTION_MASK), "ndim", 0) == 2:
        return torch.arange(shape[0])[:, None].expand(shape), shape[0]
    else:
        segments, real = segments_of(text_positions(batch[c.POSITION_IDS])), real_tokens(batch)
    begins = _begins(segments) & real.flatten()
    return (begins.cumsum(0) - 1).view(shape), int(begins.sum())


def _begins(segments: torch.Tensor) -> torch.Tensor:
    return torch.diff(segments, prepend=segments[:, :1] - 1).flatten() != 0
