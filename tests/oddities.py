"""Padded batches that differ between two ranks, in the ways that decide how a prepared model runs them."""

from functools import partial

import torch
from models import examples
from stepping import tokenizer
from transformers import DataCollatorForSeq2Seq

PAD = 1


def pad_on_the_left(batch, first_label=-100):
    for name in (name for name in batch if batch[name].shape == batch["input_ids"].shape):
        batch[name][0] = batch[name][0].roll(2)
        batch[name][0, :2] = {"input_ids": PAD, "labels": -100}.get(name, 0)
        batch[name][0, 2] = first_label if name == "labels" else batch[name][0, 2]


#: What one rank's padded batch has, and the other's has not. The first meets the trainer's check of itself.
ODDITIES = {
    "a label that left padding predicts": partial(pad_on_the_left, first_label=7),
    "a shared prefix": lambda batch: batch["input_ids"][:, :4].fill_(9),
    "left padding": pad_on_the_left,
    "a gap": lambda batch: batch["attention_mask"][0, 1].fill_(0),
    "no padding": lambda batch: batch["attention_mask"].fill_(1),
    "other padding": lambda batch: batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, 9),
    "no labels": lambda batch: batch["labels"].fill_(-100),
}


def odd_on_one_rank(make, oddities, folder, **arguments):
    """Each step, and each batch of the evaluation, has one of the oddities on the second rank."""

    def collate(rows):
        number, batch = places[tuple(rows[0]["input_ids"])] // 3, dict(usual(rows))
        if number % 2:
            ODDITIES[oddities[number // 2]](batch)
        return batch

    sizes = {"max_steps": len(oddities), "gradient_accumulation_steps": 1, "per_device_eval_batch_size": 3}
    sizes["learning_rate"] = 0.002  # over so many steps, a hybrid model would magnify the rounding
    trainer = make(folder, count=6 * len(oddities), train_sampling_strategy="sequential", **sizes | arguments)
    places = {tuple(ids): place for place, ids in enumerate(trainer.train_dataset["input_ids"])}
    usual, trainer.data_collator, trainer.eval_dataset = trainer.data_collator, collate, trainer.train_dataset
    return trainer


def odd_batches():
    """For a loop of one's own, whose mean over no labels would be NaN."""
    rows, rank = examples(6).to_list(), torch.distributed.get_rank()
    for change in list(ODDITIES.values())[:-1]:
        batch = dict(DataCollatorForSeq2Seq(tokenizer())(rows[3 * rank :][:3]))
        change(batch) if rank else None
        yield batch
