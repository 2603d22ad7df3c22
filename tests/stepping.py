"""Trainers of every kind whose steps are divided, and what a run of each shows. For one process or as a rank."""

import random
import string
from typing import NamedTuple

import models
import torch
import trl
from accelerate import PartialState
from datasets import Dataset
from helpers import word_tokenizer
from models import ONE_SGD_STEP, examples, tiny, trained_once
from peft import LoraConfig
from transformers import (
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

#: 22 rows in batches of 3 end an epoch on a short batch and a short step.
ARGUMENTS = ONE_SGD_STEP | {"max_steps": 3, "learning_rate": 0.02, "lr_scheduler_type": "constant"}
ARGUMENTS |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "activation_checkpointing": False}
ARGUMENTS |= {"include_num_input_tokens_seen": "all"}
LORA = {"target_modules": "all-linear", "init_lora_weights": False}
OURS = ("tokens_per_second", "fill", "tokens_saved")


def tokenizer(side="right"):
    made = word_tokenizer(string.ascii_lowercase)
    made.padding_side, made.pad_token = side, made.convert_ids_to_tokens(1)  # as RoBERTa pads
    return made


def words(rng, low, high):
    return "".join(f" {letter}" for letter in rng.choices(string.ascii_lowercase, k=rng.randint(low, high)))


def pairs(count=22):
    """Several pairs have the same prompt."""
    rng = random.Random(0)
    prompts = [words(rng, 4, 14) for _ in range(5)]
    return Dataset.from_list(
        [
            {"prompt": rng.choice(prompts), "chosen": words(rng, 1, 4), "rejected": words(rng, 1, 7)}
            for _ in range(count)
        ]
    )


def reference(name="llama", **overrides):
    model = models.tiny(name, **overrides)
    for weight in model.parameters():
        weight.data *= 0.95
    return model


def plain(folder, name="llama", rows=None, collator=None, model=None, kind=Trainer, **changes):
    labels = "target" if name in ("t5", "bart") else "masked" if name in ("bert", "roberta") else "tokens"
    rows, model = examples(22, labels) if rows is None else rows, model or tiny(name)
    collator = collator or DataCollatorForSeq2Seq(tokenizer(), model if labels == "target" else None)
    return kind(model, TrainingArguments(folder, **ARGUMENTS | changes), collator, rows)


def averaging(folder, **changes):
    """As Qwen's vision classes: the step's loss is the mean of its batches' means."""
    trainer = plain(folder, **changes)
    trainer.model_accepts_loss_kwargs = False
    return trainer


def classifier(folder, name, num_labels=2, count=22, **changes):
    model = tiny(name, head="SequenceClassification", num_labels=num_labels, pad_token_id=tokenizer().pad_token_id)
    labels = [n % 2 if num_labels > 1 else n / count for n in range(count)]
    rows = examples(count).remove_columns("labels").add_column("labels", labels)
    return plain(folder, rows=rows, collator=DataCollatorWithPadding(tokenizer()), model=model, **changes)


def sft(folder, name="llama", rows=None, averages=False, **changes):
    arguments, rows = trl.SFTConfig(folder, **ARGUMENTS | changes), examples(22) if rows is None else rows
    trainer = trl.SFTTrainer(tiny(name), arguments, train_dataset=rows, processing_class=tokenizer())
    trainer.model_accepts_loss_kwargs &= not averages
    return trainer


def dpo(folder, name="llama", peft=None, other=None, **changes):
    arguments, other = trl.DPOConfig(folder, **ARGUMENTS | changes), None if peft else other or reference(name)
    return trl.DPOTrainer(
        tiny(name), other, arguments, train_dataset=pairs(), processing_class=tokenizer(), peft_config=peft
    )


def kto(folder, **changes):
    arguments, rows = trl.KTOConfig(folder, **ARGUMENTS | changes), trl.unpair_preference_dataset(pairs(11))
    return trl.KTOTrainer(tiny("llama"), reference(), arguments, train_dataset=rows, processing_class=tokenizer())


def reward(folder, **changes):
    model = tiny("llama", head="SequenceClassification", num_labels=1)
    rows = pairs().add_column("margin", [n / 10 for n in range(22)])
    arguments = trl.RewardConfig(folder, **ARGUMENTS | {"center_rewards_coefficient": 0.1} | changes)
    return trl.RewardTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer())


def online(folder, kind="GRPO", name="llama", peft=None, **changes):
    def score(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6, "max_steps": 2}
    arguments = getattr(trl, f"{kind}Config")(folder, **ARGUMENTS | sizes | changes)
    model = tiny(name, vocab_size=len(tokenizer()))
    if arguments.beta and peft is None:  # TRL loads the reference by the model's name
        model.save_pretrained(saved := f"{folder}/start")
        PartialState().wait_for_everyone()
        model = type(model).from_pretrained(saved)
    prompts = Dataset.from_dict({"prompt": [words(random.Random(n), 5, 16) for n in range(18)]})
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        reward_funcs=score,
        args=arguments,
        train_dataset=prompts,
        processing_class=tokenizer("left"),
        peft_config=peft,
    )


def all_trained(row):
    return {"labels": row["input_ids"]}


def left(name):
    rows = examples(22).map(lambda row: {"labels": [-100, *row["labels"][1:]]})
    return {"name": name, "rows": rows, "collator": DataCollatorForSeq2Seq(tokenizer("left"))}


CASES = {
    "padded": plain,
    "padded on the left": lambda folder, **more: plain(folder, **left("gpt2"), **more),
    "every token": lambda folder, **more: plain(folder, "gpt2", examples(22).map(all_trained), **more),
    "flattened": lambda folder, **more: plain(folder, collator=DataCollatorWithFlattening(), **more),
    "means of batches": averaging,
    "ranks' own means": lambda folder, **more: plain(folder, average_tokens_across_devices=False, **more),
    "label smoothing": lambda folder, **more: plain(folder, label_smoothing_factor=0.1, **more),
    "hybrid": lambda folder, **more: plain(folder, "qwen3_5_text", **more),
    "alibi": lambda folder, **more: plain(folder, "bloom", **more),
    "masked": lambda folder, **more: plain(folder, "roberta", **more),
    "t5": lambda folder, **more: plain(folder, "t5", **more),
    "bart": lambda folder, **more: plain(folder, "bart", **more),
    "classes": lambda folder, **more: classifier(folder, "bert", **more),
    "scores": lambda folder, **more: classifier(folder, "llama", 1, **more),
    "sft": sft,
    "sft, means of batches": lambda folder, **more: sft(folder, averages=True, loss_type="dft", **more),
    "sft, packing": lambda folder, **more: sft(folder, packing=True, max_length=24, **more),
    "dpo": dpo,
    "dpo, lora": lambda folder, **more: dpo(folder, peft=LoraConfig("CAUSAL_LM", **LORA), use_weighting=True, **more),
    "dpo, precomputed": lambda folder, **more: dpo(folder, precompute_ref_log_probs=True, ld_alpha=0.5, **more),
    "kto": lambda folder, **more: kto(folder, loss_type="apo_zero_unpaired", undesirable_weight=2.0, **more),
    "reward": reward,
    "grpo": online,
    "grpo, off policy": lambda folder, **more: online(folder, num_iterations=2, beta=0.1, loss_type="grpo", **more),
    "grpo, in parts": lambda folder, **more: online(folder, name="gpt2", steps_per_generation=2, **more),
    "rloo": lambda folder, **more: online(folder, "RLOO", num_iterations=2, **more),
}


class Run(NamedTuple):
    change: torch.Tensor
    logs: list
    #: For each step, the tokens of each pass with gradients.
    passes: list


def run(trainer):
    passes = {}

    def count(module, ids):
        if torch.is_grad_enabled():
            passes.setdefault(trainer.state.global_step, []).append(ids[0].numel())

    first = trainer.model.get_encoder() if trainer.model.config.is_encoder_decoder else trainer.model
    first.get_input_embeddings().register_forward_pre_hook(count)
    change = trained_once(trainer)
    return Run(change, [entry for entry in trainer.state.log_history if "loss" in entry], list(passes.values()))


def differences(found, expected):
    """Empty if the two runs have the same weights and the same logs."""
    error = float((found.change - expected.change).norm() / expected.change.norm())
    differs = {} if error < 2e-3 and len(found.logs) == len(expected.logs) else {"weights": error}
    for mine, theirs in zip(found.logs, expected.logs, strict=True):
        for name in (
            name for name in mine | theirs if name not in OURS and "time" not in name and "second" not in name
        ):
            values = [torch.tensor(float(each.get(name, torch.inf))) for each in (mine, theirs)]
            differs |= {} if torch.isclose(*values, 1e-3, 1e-4, equal_nan=True) else {name: list(map(float, values))}
    return differs
