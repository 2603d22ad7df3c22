"""On our rows, a step's loss is the mean over its items, however they fall into batches and ranks."""

import torch
from transformers import Trainer

from hf_packing.compat.trainer import shifts_labels
from hf_packing.core import columns as c
from hf_packing.training.batches.layout import Batch
from hf_packing.training.batches.loss import LOSS_ITEMS, count_trained, weight_entries
from hf_packing.training.feeds.collate import IdleBatch


def weigh_step(trainer: Trainer, batches: list[Batch]) -> tuple[list[float], int]:
    """For each batch, its trained labels over those of the mean batch; and those of the step. Every rank must call it.

    Where examples weigh the same, their weights are scaled in place, so that this holds over the whole step.
    """
    counts = torch.zeros(len(batches), 3, dtype=torch.long)
    for row, batch in zip(counts, batches, strict=True):
        own = [count_trained(batch, shifts_labels(trainer)), int(sum(batch.get(LOSS_ITEMS, ()))), 1]
        row[:] = torch.tensor([0, 0, 1] if isinstance(batch, IdleBatch) else own)
    totals = counts.sum(dim=0, keepdim=True)
    if trainer.args.average_tokens_across_devices and trainer.args.world_size > 1:
        totals = trainer.accelerator.gather(totals.to(trainer.args.device))[:: trainer.get_tp_size()]
    step_labels, step_examples, step_batches = totals.sum(dim=0).tolist()
    for batch, (labels, examples, _) in zip(batches, counts.tolist(), strict=True):
        if examples and c.LOSS_WEIGHTS in batch:
            batch.update(weight_entries(batch[c.LOSS_WEIGHTS] * (examples / step_examples) / (labels / step_labels)))
    return [labels * step_batches / max(step_labels, 1) for labels in counts[:, 0].tolist()], step_labels
