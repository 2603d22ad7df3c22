"""One step of each trainer, with each collator, on each kind of data: for one process, or as one of several ranks."""

import itertools
import math
import random

import torch
import transformers
from helpers import word_tokenizer
from models import ONE_SGD_STEP, examples, tiny, trained_once
from training.test_loss_weights import by_hand, with_weights
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import hf_packing as hp

TOKENIZER = word_tokenizer("ab", pad_token="</s>")
ROWS = examples(13)
WEIGHTED = with_weights(ROWS)


class OwnLoss(Trainer):
    """It reads the logits, and applies the weights itself."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, weights = inputs.pop("labels")[:, 1:], inputs.pop("loss_weights", None)
        losses = torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].mT, labels, reduction="none")
        losses = losses if weights is None else losses * weights[:, 1:]
        return losses.sum() / num_items_in_batch * self.args.world_size


class OwnPadding(transformers.DataCollatorForSeq2Seq):
    """A subclass may do anything, so it is run and not replaced."""


def ours(model, data):
    return hp.PackedCollator(model) if "packs" in data else hp.PaddingCollator(TOKENIZER)


TRAINERS = {"Trainer": Trainer, "SFTTrainer": SFTTrainer, "own loss": OwnLoss}
COLLATORS = {
    "none": lambda model, data: None,
    "ours": ours,
    "wrapped": lambda model, data: (lambda collate: lambda rows: collate(rows))(ours(model, data)),
    "seq2seq": lambda model, data: transformers.DataCollatorForSeq2Seq(TOKENIZER),
    "flattening": lambda model, data: transformers.DataCollatorWithFlattening(),
    "language modelling": lambda model, data: transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False),
    "subclass": lambda model, data: OwnPadding(TOKENIZER),
}
DATA = {
    "packs": lambda: ROWS.pack(36),
    "packs without positions": lambda: ROWS.pack(36, position_ids=False),
    "streamed packs": lambda: ROWS.to_iterable_dataset(2).pack(36),
    "weighted packs": lambda: WEIGHTED.pack(36),
    "buckets": lambda: ROWS.bucket(batch_size=3, fill_batch=True),
    "weighted rows": lambda: WEIGHTED,
}
CELLS = list(itertools.product(TRAINERS, COLLATORS, DATA, (1, 2)))


def outcome(folder, ranks, trainer, collator, data, accumulation):
    """How far the step is from that of the examples alone, or "refused". The step holds all the rows."""
    model, rows = tiny("llama"), DATA[data]()
    expected = by_hand(tiny("llama"), WEIGHTED if "weighted" in data else ROWS)[1]
    count = len(list(rows)) + ("streamed" in data)  # each shard ends in a pack of its own
    size = count if "streamed" in data and accumulation == 1 else math.ceil(count / ranks / accumulation)
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    if "streamed" in data and ranks > 1:
        sizes["per_device_train_batch_size"] = count
    arguments = (SFTConfig if trainer == "SFTTrainer" else TrainingArguments)(str(folder), **ONE_SGD_STEP, **sizes)
    try:
        made = TRAINERS[trainer](model, arguments, COLLATORS[collator](model, data), rows, processing_class=TOKENIZER)
        return float((trained_once(made) - expected).norm() / expected.norm())
    except hp.PackingError:
        return "refused"


def outcomes(folder, ranks, share=1.0):
    """A refusal on one rank would stop the others, so only one process tries the collator that may be refused."""
    cells = [cell for cell in CELLS if ranks == 1 or cell[1] != "subclass"]
    cells = random.Random(ranks).sample(cells, round(share * len(cells)))
    return {" / ".join(map(str, cell)): outcome(folder, ranks, *cell) for cell in cells}
