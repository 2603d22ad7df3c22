"""The loader that accelerate makes for a ``Trainer``, and where that trainer begins to use it."""

from typing import Any

#: A trainer's private method. It is given the checkpoint to resume from, before the loader is made.
TRAINING_LOOP = "_inner_training_loop"


def batch_sampler_of(loader: Any) -> Any:
    """torch's ``BatchSampler`` of all ranks. None unless the loader deals its batches to them in the usual way."""
    dealer = getattr(loader, "batch_sampler", None)
    sampler = getattr(dealer, "batch_sampler", dealer)
    is_usual = getattr(dealer, "even_batches", True) and not getattr(dealer, "split_batches", False)
    is_usual = is_usual and type(loader).__name__ == "DataLoaderShard" and type(sampler).__name__ == "BatchSampler"
    return sampler if is_usual else None
