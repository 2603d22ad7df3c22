"""Small runs of real trainers, for one process or as a rank of two."""

from contextlib import contextmanager

import numpy as np
import torch
from datasets import concatenate_datasets
from helpers import word_tokenizer
from models import examples, one_by_one, tiny
from transformers import Trainer, TrainingArguments

import hf_packing as hp

ROWS = examples(48)
ARGUMENTS = {
    "max_steps": 1,
    "logging_steps": 1,
    "report_to": "none",
    "use_cpu": not torch.cuda.is_available(),
    "disable_tqdm": True,
    "bf16": False,
}


def uneven_shards():
    parts = [ROWS.select(range(start, stop)) for start, stop in [(0, 3), (3, 30), (30, 34), (34, 36), (36, 48)]]
    return concatenate_datasets([part.to_iterable_dataset() for part in parts])


def mixture():
    sources = {
        "a": ROWS.select(range(12)).to_iterable_dataset(2),
        "b": ROWS.select(range(12, 48)).to_iterable_dataset(),
    }
    return hp.mix(sources, {"a": 1, "b": 1})


DATA = {
    "dataset": lambda: ROWS.pack(40),
    "stream": lambda: uneven_shards().pack(40, buffer_size=16),
    "repeated": lambda: uneven_shards().shuffle(seed=0, buffer_size=4).pack(40, buffer_size=16).repeat(None),
    "mixture": lambda: mixture().pack(40, buffer_size=16),
}


def trainer_for(name, folder, sft=False, **changes):
    """With dropout, so that the losses show whether the random numbers are resumed too."""
    model = tiny("llama")
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.1
    sizes = {"max_steps": 16, "save_steps": 4, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    arguments = ARGUMENTS | sizes | {"learning_rate": 1e-2, "lr_scheduler_type": "constant"} | changes
    if not sft:
        return hp.prepare(
            Trainer(model, TrainingArguments(folder, **arguments), hp.PackedCollator(model), DATA[name]())
        )
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(str(folder), max_length=None, **arguments)
    return hp.prepare(SFTTrainer(model, config, train_dataset=DATA[name](), processing_class=word_tokenizer("ab")))


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@contextmanager
def trained_examples(trainer):
    """For each batch, the examples that carry loss."""
    steps, get_batches = [], trainer.get_batch_samples

    def watched(*arguments):
        batches, items = get_batches(*arguments)
        for batch in batches:
            edges = (batch["position_ids"][0] == 0).nonzero()[1:, 0].cpu()
            ids, labels = (batch[name][0].tensor_split(edges) for name in ("input_ids", "labels"))
            steps.append([each.tolist() for each, own in zip(ids, labels, strict=True) if (own != -100).any()])
        return batches, items

    trainer.get_batch_samples = watched
    yield steps
    del trainer.get_batch_samples


def evaluations(folder):
    """How the predictions on 37 examples differ from those of each alone, for several models and kinds of data."""
    results, padding = {}, hp.PaddingCollator(word_tokenizer("ab"), paired=False)
    arguments = ARGUMENTS | {"per_device_eval_batch_size": 2}
    classes = examples(37).remove_columns("labels").add_column("label", [n % 2 for n in range(37)])

    def classifier():
        return tiny("bert", head="SequenceClassification", pad_token_id=0)

    def evaluate(name, trainer, data, alone, expected_loss):
        predicted = trainer.predict(data)
        found = predicted.predictions[0] if isinstance(predicted.predictions, tuple) else predicted.predictions
        errors = [np.abs(mine[: len(theirs)] - theirs.numpy()).max() for mine, theirs in zip(found, alone, strict=True)]
        metrics = trainer.evaluate(data)
        samples = round(metrics["eval_samples_per_second"] * metrics["eval_runtime"])
        results[name] = {"error": float(max(errors)), "count": len(predicted.label_ids), "samples": samples}
        results[name] |= {"loss": metrics["eval_loss"], "expected_loss": expected_loss}

    for streamed in (False, True):

        def kind(rows, streamed=streamed):
            return rows.to_iterable_dataset(3) if streamed else rows

        for name, labels, limit in [("llama", "tokens", None), ("t5", "target", 60)]:
            model, packed = tiny(name), kind(examples(37, labels)).pack(60, max_target_length=limit)
            rows = list(hp.unpack(packed))
            trainer = Trainer(model, TrainingArguments(folder, **arguments), hp.PackedCollator(model))
            alone, loss, _ = one_by_one(tiny(name), rows, name == "llama")
            evaluate(f"{name} {streamed}", hp.prepare(trainer), packed, alone, loss)
            if name == "llama":
                from trl import SFTConfig, SFTTrainer

                config = SFTConfig(str(folder), max_length=None, **arguments)
                trainer = SFTTrainer(tiny(name), config, train_dataset=packed, processing_class=word_tokenizer("ab"))
                evaluate(f"sft {streamed}", hp.prepare(trainer), packed, alone, loss)

        # These need no `prepare`: the collator sees to it.
        buckets, packed = (
            kind(classes).bucket(batch_size=8, fill_batch=True),
            kind(classes).pack(60, keep_columns="label"),
        )
        in_buckets = [
            {"input_ids": ids, "label": label}
            for row in buckets
            for ids, label, is_filler in zip(row["input_ids"], row["label"], row["is_filler"], strict=True)
            if not is_filler
        ]
        for name, data, rows in [("buckets", buckets, in_buckets), ("classes", packed, list(hp.unpack(packed)))]:
            model, reference = classifier(), classifier().requires_grad_(False)
            alone = [reference(torch.tensor([row["input_ids"]])).logits[0] for row in rows]
            loss = torch.nn.functional.cross_entropy(torch.stack(alone), torch.tensor([row["label"] for row in rows]))
            collator = padding if name == "buckets" else hp.PackedCollator(model)
            trainer = Trainer(model, TrainingArguments(folder, **arguments), collator)
            evaluate(f"{name} {streamed}", trainer, data, alone, loss.item())
    return results
