"""TRL's trainers that keep their batches: each of their models gains all the same."""

from functools import partial

import pytest
import torch
import trl
from datasets import Dataset
from helpers import CHATML, word_tokenizer
from models import tiny
from stepping import ARGUMENTS, differences, dpo, kto, online, pairs, reference, run, tokenizer
from trl.experimental import cpo, gkd, online_dpo, orpo

import hf_packing as hp

pytestmark = pytest.mark.filterwarnings("error:hf_packing has switched", "ignore:.*trl.experimental")
SHORT = ARGUMENTS | {"max_steps": 2, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
SIZE = {"vocab_size": len(tokenizer())}


def score(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def without_reference(module, name, folder):
    arguments = getattr(module, f"{name}Config")(folder, **SHORT, remove_unused_columns=False)
    kind = getattr(module, f"{name}Trainer")
    return kind(tiny("llama"), arguments, train_dataset=pairs(), processing_class=tokenizer())


def generalized_distillation(folder):
    words = word_tokenizer([*"abcdefghijklmnopqrstuvwxyz", "<|im_start|>", "<|im_end|>", "user", "assistant"])
    words.pad_token, words.chat_template, size = "<s>", CHATML, {"vocab_size": len(words)}
    roles = {"prompt": "user", "chosen": "assistant"}
    chats = Dataset.from_list([{"messages": [{"role": roles[n], "content": row[n]} for n in roles]} for row in pairs()])
    arguments = gkd.GKDConfig(folder, **SHORT, max_new_tokens=4)
    return gkd.GKDTrainer(
        tiny("llama", **size), reference(**size), arguments, train_dataset=chats, processing_class=words
    )


def distillation(folder):
    return trl.DistillationTrainer(
        tiny("llama", **SIZE),
        teacher_model=reference(**SIZE),
        args=trl.DistillationConfig(folder, **SHORT, max_completion_length=4),
        train_dataset=pairs().select_columns("prompt"),
        processing_class=tokenizer("left"),
    )


def online_preferences(folder):
    return online_dpo.OnlineDPOTrainer(
        tiny("llama", **SIZE),
        reference(**SIZE),
        reward_funcs=score,
        args=online_dpo.OnlineDPOConfig(folder, **SHORT, max_new_tokens=4),
        train_dataset=pairs().select_columns("prompt"),
        processing_class=tokenizer("left"),
    )


def with_reward_model(folder):
    trainer = online(folder)
    model = tiny("llama", head="SequenceClassification", num_labels=1, pad_token_id=1)
    trainer.reward_funcs[0], trainer.reward_processing_classes[0] = model.eval().to(trainer.args.device), tokenizer()
    return trainer


def counted(model):
    tokens = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
    return tokens


TRAINERS = {
    "orpo": (partial(without_reference, orpo, "ORPO"), None),
    "cpo": (partial(without_reference, cpo, "CPO"), None),
    "gkd": (generalized_distillation, lambda trainer: trainer.teacher_model),
    "distillation": (distillation, lambda trainer: next(iter(trainer.teacher_models.values()))),
    "kto": (kto, lambda trainer: trainer.ref_model),
    "grpo's reference": (partial(online, beta=0.1), lambda trainer: trainer.ref_model),
    "grpo's reward model": (with_reward_model, lambda trainer: trainer.reward_funcs[0]),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_each_model_computes_fewer_tokens(tmp_path, caplog, name):
    (make, other), runs, of_other = TRAINERS[name], [], []
    for change in (lambda trainer: trainer, hp.prepare):
        trainer = change(make(tmp_path))
        of_other.append(counted(other(trainer)) if other else [])
        runs.append(run(trainer))
    expected, found = runs
    (line,) = [line for line in caplog.messages if line.startswith("hf_packing")]
    assert differences(found, expected).keys() <= (
        {"logits/chosen", "logits/rejected"} if "logits/*" in line else set()
    )
    assert "grpo" in name or "batches are kept" in line
    saved = [1 - sum(mine) / sum(theirs) for mine, theirs in zip(found.passes, expected.passes, strict=True)]
    assert min(saved) > 0.1 and [entry["tokens_saved"] for entry in found.logs] == pytest.approx(saved)
    calls = len(of_other[0]) // 2  # the later half, after the trainer's check of itself
    assert other is None or sum(of_other[1][-calls:]) < 0.9 * sum(of_other[0][-calls:])


def test_online_dpo_logs_sums_over_its_padding_and_is_left_alone(tmp_path, caplog):
    expected, found = run(online_preferences(tmp_path)), run(hp.prepare(online_preferences(tmp_path)))
    assert differences(found, expected) == {} and found.passes == expected.passes
    assert any("padded rows run as before, since" in line for line in caplog.messages)


def test_a_prepared_reference_is_precomputed_from_fewer_tokens(tmp_path, caplog):
    columns, tokens, lines = [], [], []
    for change in (lambda model: model, hp.prepare):
        model = change(reference())
        tokens.append(counted(model))
        trainer = hp.prepare(dpo(tmp_path, other=model, precompute_ref_log_probs=True))
        columns.append(torch.tensor(trainer.train_dataset["ref_rejected_logps"][:]))
        lines.append(caplog.messages[-1])
    assert torch.allclose(*columns, atol=1e-4) and sum(tokens[1][2:]) < 0.55 * sum(tokens[0])
    assert ["precomputed in full" in line for line in lines] == [True, False]
