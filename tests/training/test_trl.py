"""A prepared trainer takes the step that it took before, on fewer tokens."""

import random
import re
import string
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import trl
from datasets import Dataset
from helpers import word_tokenizer
from models import ONE_SGD_STEP, examples, tiny, trained_once
from peft import LoraConfig
from transformers import Trainer, TrainingArguments

import hf_packing as hp
from hf_packing.training.isolation.patching import losses
from hf_packing.training.trainers.adapter import TrainerAdapter

# A trainer that falls back has saved nothing.
pytestmark = pytest.mark.filterwarnings("error:hf_packing has switched")

DPO_LOSSES = ["sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "sft"]
DPO_LOSSES += ["aot_unpaired", "apo_zero", "apo_down", "discopop", "sigmoid_norm", "udpo"]
LORA = {"target_modules": "all-linear", "init_lora_weights": False}


def words(rng, low, high):
    return "".join(f" {letter}" for letter in rng.choices(string.ascii_lowercase, k=rng.randint(low, high)))


def pairs():
    rng = random.Random(0)
    return Dataset.from_list(
        [{"prompt": words(rng, 6, 20), "chosen": words(rng, 1, 5), "rejected": words(rng, 1, 9)} for _ in range(4)]
    )


def reference(name):
    model = tiny(name)
    for weight in model.parameters():
        weight.data *= 0.95
    return model


@contextmanager
def counting_the_check(tokens):
    """Moves the tokens of the trainer's check of itself from these lists to one of their own."""
    check, moved = TrainerAdapter._check, []

    def counted(*arguments):
        before = list(map(len, tokens))
        difference = check(*arguments)
        for counts, known in zip(tokens, before, strict=True):
            moved.extend(counts[known:])
            del counts[known:]
        return difference

    with mock.patch.object(TrainerAdapter, "_check", counted):
        yield moved


def compare(make, most=0.8):
    """The same step and the same logs, with at most this share of the tokens in each model."""
    runs = []
    for change in (lambda trainer: trainer, hp.prepare):
        torch.manual_seed(0)
        trainer = change(make())
        models = [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]
        tokens = [[] for _ in models]
        for model, counts in zip(models, tokens, strict=True):
            model.get_input_embeddings().register_forward_hook(lambda _, ids, out, to=counts: to.append(ids[0].numel()))
        with counting_the_check(tokens) as of_check:
            step = trained_once(trainer)
        logs = {name: value for name, value in trainer.state.log_history[0].items() if "time" not in name}
        runs.append((step, logs, list(map(sum, tokens))))
    assert 0 < sum(of_check) <= sum(runs[0][2])
    (expected, expected_logs, everything), (found, logs, tokens) = runs
    assert expected.abs().max() > 1e-4 and (found - expected).norm() <= 1e-3 * expected.norm()
    logs = {name: value for name, value in logs.items() if name not in ("tokens_per_second", "fill", "tokens_saved")}
    assert logs == pytest.approx(expected_logs, rel=1e-3, abs=1e-4, nan_ok=True)
    assert all(0 < count <= most * before for count, before in zip(tokens, everything, strict=True)), runs


def dpo(folder, name="llama", peft=None, **settings):
    arguments = trl.DPOConfig(folder, **ONE_SGD_STEP, per_device_train_batch_size=4, **settings)
    return trl.DPOTrainer(
        tiny(name),
        None if peft else reference(name),
        arguments,
        train_dataset=pairs(),
        processing_class=word_tokenizer(string.ascii_lowercase),
        peft_config=peft,
    )


@pytest.mark.parametrize("loss", DPO_LOSSES)
def test_every_dpo_loss(tmp_path, loss):
    compare(lambda: dpo(tmp_path, loss_type=[loss], label_smoothing=0.1, gradient_checkpointing=False), most=0.55)


def test_those_are_all_the_dpo_losses(tmp_path):
    with pytest.raises(ValueError, match="Unknown loss type") as error:
        dpo(tmp_path, loss_type=["none"]).train()
    assert set(re.findall(r"'(\w+)'", str(error.value).split("one of")[1])) == set(DPO_LOSSES)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_dpo_with_gradient_checkpointing(tmp_path, name, reentrant):
    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    compare(lambda: dpo(tmp_path, name, **checkpointing))


@pytest.mark.parametrize("settings", [{"use_weighting": True}, {"ld_alpha": 0.5}], ids=str)
def test_dpo_options_that_read_more_of_the_outputs(tmp_path, settings):
    compare(lambda: dpo(tmp_path, **settings))


def test_dpo_with_lora_and_no_reference_model(tmp_path):
    compare(lambda: dpo(tmp_path, peft=LoraConfig("CAUSAL_LM", **LORA)))


def test_kto(tmp_path):
    arguments = trl.KTOConfig(tmp_path, **ONE_SGD_STEP, per_device_train_batch_size=8)
    tokenizer, rows = word_tokenizer(string.ascii_lowercase), trl.unpair_preference_dataset(pairs())
    compare(
        lambda: trl.KTOTrainer(
            tiny("llama"), reference("llama"), arguments, train_dataset=rows, processing_class=tokenizer
        )
    )


def test_reward(tmp_path):
    def make():
        model = tiny("llama", head="SequenceClassification", num_labels=1)
        arguments = trl.RewardConfig(tmp_path, **ONE_SGD_STEP, per_device_train_batch_size=4)
        tokenizer = word_tokenizer(string.ascii_lowercase)
        return trl.RewardTrainer(model, arguments, train_dataset=pairs(), processing_class=tokenizer)

    compare(make, most=0.55)


def test_grpo_generates_the_same_and_takes_the_same_step(tmp_path):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    def make():
        sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 4}
        tokenizer = word_tokenizer(string.ascii_lowercase)
        arguments, rows = trl.GRPOConfig(tmp_path, **ONE_SGD_STEP, **sizes), pairs().select_columns("prompt")
        return trl.GRPOTrainer(
            tiny("llama", vocab_size=len(tokenizer)), reward, arguments, rows, processing_class=tokenizer
        )

    compare(make)


def test_sft(tmp_path):
    def make():
        arguments = trl.SFTConfig(tmp_path, **ONE_SGD_STEP, per_device_train_batch_size=8)
        return trl.SFTTrainer(
            tiny("llama"), arguments, train_dataset=examples(8), processing_class=word_tokenizer("ab")
        )

    compare(make, most=0.9)


def test_a_plain_trainer_skips_padding_and_logits_but_still_predicts(tmp_path):
    def make():
        arguments = TrainingArguments(tmp_path, **ONE_SGD_STEP, per_device_train_batch_size=8)
        return Trainer(tiny("llama"), arguments, hp.PaddingCollator(word_tokenizer("ab")), examples(8))

    compare(make, most=0.9)
    trainer, rows = hp.prepare(make()), []
    trainer.model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(len(logits)))
    trainer.train()
    assert trainer.predict(examples(8)).predictions.shape[0] == 8 and rows[-2:] == [1, 8]
    assert "compute_loss" not in vars(hp.unprepare(trainer)) and "forward" not in vars(trainer.model)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_trainer_that_trains_on_its_padding_is_left_to(tmp_path, smoothing):
    def collate(rows):
        batch = hp.PaddingCollator(word_tokenizer("ab"))(rows)
        return batch | {"labels": batch["input_ids"]}

    def make():
        arguments = TrainingArguments(tmp_path, **ONE_SGD_STEP, label_smoothing_factor=smoothing)
        return Trainer(tiny("llama"), arguments, collate, examples(8))

    with pytest.warns(UserWarning, match="savings off") if smoothing else nullcontext():
        compare(make, most=1)


def test_a_release_that_reads_our_outputs_differently_falls_back(tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "_in_the_batch", lambda outputs, places, shape: outputs)
    with pytest.warns(UserWarning, match="savings off"):
        compare(lambda: dpo(tmp_path), most=1)
