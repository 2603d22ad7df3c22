"""What ``Trainer`` must do differently on the batches of this library's collators."""

from collections.abc import Sequence

import torch
from transformers import Trainer

from hf_packing.compat.trainer import Loading, TrainerHooks
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.training.collators.rows import Batch, Row
from hf_packing.training.isolation.architecture import Architecture, refuse_virtual_tokens
from hf_packing.training.isolation.losses import TOKENS_PER_EXAMPLE
from hf_packing.training.isolation.seq2seq import SOURCE_SEGMENTS
from hf_packing.training.logprobs import real_tokens


class PaddingHooks(TrainerHooks):
    """For ``PaddingCollator``. Without its boundaries, a pack would pass for one example."""

    def __init__(self) -> None:
        super().__init__([c.SEQ_LENGTHS, c.POSITION_IDS, c.LOSS_WEIGHTS, c.IMAGES])

    def loader(self, trainer: Trainer, loading: Loading) -> object:
        """A bucket has more results than the loader has rows, and ``Trainer`` would cut them off."""
        has_buckets = c.IS_FILLER in (getattr(loading.dataset, "column_names", None) or ())
        return _feed_for(trainer, loading) if has_buckets and not loading.is_training else None


class PackedHooks(TrainerHooks):
    """For one collator."""

    def __init__(self, architecture: Architecture, columns: Sequence[str]) -> None:
        boundaries = [c.SEQ_LENGTHS, c.TARGET_SEQ_LENGTHS, c.POSITION_IDS]
        super().__init__([*boundaries, *c.LOSS_MASKS, c.LOSS_WEIGHTS, c.IMAGES, *columns])
        self.architecture = architecture

    def before_loading(self, trainer: Trainer, is_training: bool) -> None:
        refuse_virtual_tokens(trainer.model)
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        if parallelism is not None and (parallelism.cp_enabled or parallelism.sp_enabled):
            raise IsolationError(
                "context parallelism cuts a pack across its examples and drops what keeps them apart; "
                "use data parallelism or FSDP"
            )
        if trainer.args.n_gpu > 1:
            refuse_data_parallel(self.architecture)

    def loader(self, trainer: Trainer, loading: Loading) -> object:
        """A classifier's batch has more results than the loader has rows, and ``Trainer`` would cut them off."""
        is_classifier = self.architecture.isolation == "rows"
        return _feed_for(trainer, loading) if is_classifier and not loading.is_training else None

    def with_real_tokens(self, batch: Row) -> Row:
        if SOURCE_SEGMENTS in batch:
            return {**batch, c.ATTENTION_MASK: batch[SOURCE_SEGMENTS] >= 0}
        if c.POSITION_IDS in batch:
            return {**batch, c.ATTENTION_MASK: real_tokens(batch)}
        return batch

    def items_of(self, batch: Row) -> Row:
        """Trained tokens, or examples if each is to weigh the same."""
        if TOKENS_PER_EXAMPLE not in batch:
            return batch
        examples = round(int((batch[c.LABELS] != c.IGNORE).sum()) / float(batch[TOKENS_PER_EXAMPLE][0]))
        return {c.LABELS: torch.tensor([[c.IGNORE] + [0] * examples])}

    def weigh_by_items(self, batch: Batch) -> None:
        if TOKENS_PER_EXAMPLE in batch:  # then each example's weights must add up to 1
            batch[c.LOSS_WEIGHTS] = batch[c.LOSS_WEIGHTS] / batch.pop(TOKENS_PER_EXAMPLE)[:, None]


def _feed_for(trainer: Trainer, loading: Loading) -> object:
    from hf_packing.training.trainers.loaders import feed_for  # it needs accelerate, which a collator alone does not

    return feed_for(trainer, loading)


def refuse_data_parallel(architecture: Architecture) -> None:
    if architecture.isolation == "flash":
        raise IsolationError("DataParallel cuts up the boundaries that FlashAttention is given; use DDP, or sdpa")
