"""The loss weights of a batch's examples."""

from collections.abc import Sequence

import numpy as np

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.training.collators.rows import Arrays

WEIGHTINGS = ("token", "example")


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


def weigh_examples_equally(examples: Sequence[Arrays]) -> float:
    """Scale the weights, in place, so that the mean over tokens is the mean over examples of each one's mean.

    Returns the trained tokens for each example that has any.
    """
    if any(c.LABELS not in example for example in examples):
        raise DataError('weighting="example" needs labels')
    counts = np.array([np.count_nonzero(example[c.LABELS] != c.IGNORE) for example in examples])
    mean = float(counts[counts > 0].mean()) if counts.any() else 1.0
    for example, count in zip(examples, counts, strict=True):
        weights = example.get(c.LOSS_WEIGHTS, np.ones(len(example[c.LABELS])))
        example[c.LOSS_WEIGHTS] = (weights * mean / max(count, 1)).astype(np.float32)
    return mean
