"""Runs that are killed on two ranks and resumed on other numbers. Each function runs on every rank."""

import itertools
import json
import os
import random
import shutil
import signal
import string
from pathlib import Path

import torch
from datasets import Dataset, concatenate_datasets
from helpers import word_tokenizer
from models import tiny
from runs import ARGUMENTS
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments

import hf_packing as hp

#: Batch size and accumulation, by the number of ranks: 6 rows in a step.
SAME_BATCHES, OTHER_BATCHES = {1: (1, 6), 2: (1, 3), 3: (1, 2)}, {1: (2, 3), 2: (3, 1), 3: (2, 1)}
TOKENIZER = word_tokenizer(string.ascii_lowercase, pad_token="<s>", mask_token="z")
SAVED, KILLED, STEPS = 4, 5, 9
ENCODED = []


def rows(count):
    """The first three tokens of a row are its number."""
    rng = random.Random(0)
    ids = [
        [*(30 + int(digit) for digit in f"{n:03}"), *rng.choices(range(40, 99), k=rng.randint(1, 7))]
        for n in range(count)
    ]
    return Dataset.from_dict({"input_ids": ids, "labels": ids})


def shards(source, *edges):
    parts = [source.select(range(a, b)).to_iterable_dataset() for a, b in itertools.pairwise(edges)]
    return concatenate_datasets(parts)


def counted(row):
    ENCODED.append(1)
    return row


def mixture():
    sources = {"a": shards(rows(120), 0, 3, 40).map(counted), "b": shards(rows(120), 40, 120).map(counted)}
    return hp.mix(sources, {"a": 1, "b": 2}, max_passes=1).pack(20, buffer_size=16)


def pairs():
    rng = random.Random(0)
    texts = ([" " + " ".join(rng.choices("abcdefgh", k=rng.randint(2, 6))) for _ in range(3)] for _ in range(15))
    return Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in texts])


#: Each epoch has three steps, of which the last is not full.
DATASETS = {
    "packs": (lambda: rows(40).pack(20), SAME_BATCHES, {}),
    "packs in other batches": (lambda: rows(40).pack(20), OTHER_BATCHES, {"dataloader_num_workers": 1}),
    "drop_last": (lambda: rows(40).pack(20), {1: (6, 1), 2: (1, 3), 3: (2, 1)}, {"dataloader_drop_last": True}),
    "buckets": (lambda: rows(40).bucket(batch_size=3), SAME_BATCHES, {}),
    "masked": (lambda: rows(40).pack(20), OTHER_BATCHES, {}),
    "rows": (lambda: rows(13), SAME_BATCHES, {}),
    "rows by length": (lambda: rows(14), OTHER_BATCHES, {"train_sampling_strategy": "group_by_length"}),
    "sft": (lambda: rows(13), {1: (3, 2), 2: (1, 3), 3: (2, 1)}, {}),
    "reward": (pairs, SAME_BATCHES, {}),
    "dpo": (pairs, {1: (6, 1), 2: (1, 3), 3: (2, 1)}, {}),
}
STREAMS = {
    "stream": (lambda: shards(rows(120), 0, 7, 70, 80, 90, 120).pack(20, buffer_size=16), SAME_BATCHES, {}),
    "uploaded": (
        lambda: shards(rows(120), 0, 50, 120).pack(20, buffer_size=16).repeat(None).with_format("torch"),
        OTHER_BATCHES,
        {"hub_strategy": "checkpoint"},
    ),
    "mixture": (mixture, SAME_BATCHES, {}),
    "uploaded mixture": (lambda: mixture().with_format("torch"), OTHER_BATCHES, {"hub_strategy": "checkpoint"}),
}


def trainer_for(name, folder, ranks, **changes):
    make, shapes, options = (DATASETS | STREAMS)[name]
    sizes = dict(zip(("per_device_train_batch_size", "gradient_accumulation_steps"), shapes[ranks], strict=True))
    steps = {"max_steps": STEPS, "save_steps": SAVED, "optim": "sgd", "learning_rate": 0.1}
    arguments = ARGUMENTS | steps | sizes | options | changes
    if name in ("dpo", "sft", "reward"):
        import trl

        data, arguments = (
            {"train_dataset": make(), "processing_class": TOKENIZER},
            arguments | {"output_dir": str(folder)},
        )
        if name == "sft":
            return hp.prepare(trl.SFTTrainer(tiny("llama"), trl.SFTConfig(**arguments), **data))
        if name == "reward":
            model = tiny("llama", head="SequenceClassification", num_labels=1, pad_token_id=1)
            return hp.prepare(trl.RewardTrainer(model, trl.RewardConfig(**arguments), **data))
        return hp.prepare(trl.DPOTrainer(tiny("llama"), tiny("llama"), trl.DPOConfig(**arguments), **data))
    model = tiny("bert" if name == "masked" else "llama")
    collator = DataCollatorForSeq2Seq(TOKENIZER) if name.startswith("rows") else None
    collator = hp.PackedCollator(model, TOKENIZER, mlm_probability=0.5) if name == "masked" else collator
    return hp.prepare(Trainer(model, TrainingArguments(str(folder), **arguments), collator, make()))


def train(trainer, checkpoint=None):
    """What the run has logged and trained. The examples are the numbers of those in each step."""
    steps, get_batches = [], trainer.get_batch_samples

    def watched(*arguments):
        batches, items = get_batches(*arguments)
        real = [batch for batch in batches if "position_ids" in batch and (batch["labels"] != -100).any()]
        starts = [(batch["input_ids"], at) for batch in real for at in (batch["position_ids"] == 0).nonzero().tolist()]
        firsts = [ids[row, at : at + 3].tolist() for ids, (row, at) in starts if 30 <= ids[row, at] < 40]
        steps.extend([[100 * a + 10 * b + c - 111 * 30 for a, b, c in firsts]] if batches else [])
        return batches, items

    trainer.get_batch_samples = watched
    ENCODED.clear()
    trainer.train(checkpoint and str(checkpoint))
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    weights = torch.cat([weight.detach().flatten()[:40] for weight in trainer.model.parameters()]).tolist()
    return {"logs": logs, "weights": weights, "steps": steps, "encoded": len(ENCODED)}


class Kill(TrainerCallback):
    """Goes on with the next run within this one, so that one signal ends them all."""

    def __init__(self, then):
        self.then = then

    def on_step_end(self, args, state, control, **more):
        if state.global_step == KILLED:
            self.then()


def unbroken_and_killed(folder, rank):
    folder, names = Path(folder), list(DATASETS | STREAMS)
    workers = {name: {"dataloader_num_workers": 2} if name in ("stream", "mixture") else {} for name in names}
    results = {name: train(trainer_for(name, folder / "unbroken" / name, 2, **workers[name])) for name in names}
    (folder / f"unbroken_{rank}.json").write_text(json.dumps(results))

    def start_next():
        if not names:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        trainer = trainer_for(names[-1], folder / "killed" / names[-1], 2, **workers[names.pop()])
        trainer.add_callback(Kill(start_next))
        trainer.train()

    start_next()


def on_own_disk(checkpoint, rank, processes):
    """A copy with only these processes' states of the data, and without the rows that were set aside."""
    kept = [f"hf_packing_data_{process}.json" for process in processes]
    others = [path.name for path in checkpoint.glob("hf_packing_data_*") if path.name not in kept]
    target = checkpoint.parent / f"node {rank} with {processes}" / checkpoint.name
    return shutil.copytree(checkpoint, target, ignore=shutil.ignore_patterns(*others))


def resumed_on_three(folder, rank):
    results = {}
    for name in DATASETS | STREAMS:
        checkpoint = Path(folder, "killed", name, f"checkpoint-{SAVED}")
        if name.startswith("uploaded") or name == "packs":
            checkpoint = on_own_disk(checkpoint, rank, [[1], [], [0]][rank])
        trainer = trainer_for(name, Path(folder, "three", name), 3, dataloader_num_workers=int(name == "mixture"))
        trainer.add_callback(SaveAt(SAVED + 1))
        results[name] = train(trainer, checkpoint)
    # The three pairs of an epoch's last step fall to the ranks as two, one and none.
    results["from one"] = train(trainer_for("dpo", Path(folder, "uneven"), 3), Path(folder, f"one/checkpoint-{SAVED}"))
    return results


class SaveAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **more):
        control.should_save |= state.global_step == self.step
