"""What ``Trainer`` must do differently on the batches of ``PackedCollator``."""

from collections.abc import Sequence

import torch
from transformers import Trainer

from hf_packing.compat.trainer import TrainerHooks
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError, SetupError
from hf_packing.training.collators.rows import Batch, Row
from hf_packing.training.isolation.architecture import Architecture, refuse_virtual_tokens
from hf_packing.training.isolation.losses import TOKENS_PER_EXAMPLE
from hf_packing.training.isolation.seq2seq import SOURCE_SEGMENTS
from hf_packing.training.logprobs import real_tokens


class PackedHooks(TrainerHooks):
    """For one collator."""

    def __init__(self, architecture: Architecture, columns: Sequence[str]) -> None:
        boundaries = [c.SEQ_LENGTHS, c.TARGET_SEQ_LENGTHS, c.POSITION_IDS]
        super().__init__([*boundaries, *c.LOSS_MASKS, c.LOSS_WEIGHTS, *columns])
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
        if self.architecture.isolation == "rows" and not is_training:
            if trainer.args.world_size > 1:
                raise SetupError(
                    "on several ranks, Trainer gathers one result for each pack and would lose examples: "
                    "evaluate a classifier on unpacked rows, with PaddingCollator"
                )
            # Its own function cuts the last batch to as many results as it has packs.
            trainer.gather_function = trainer.accelerator.gather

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


def refuse_data_parallel(architecture: Architecture) -> None:
    if architecture.isolation == "flash":
        raise IsolationError("DataParallel cuts up the boundaries that FlashAttention is given; use DDP, or sdpa")
