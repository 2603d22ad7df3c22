"""A prepared trainer divides each step afresh, and has the weights and the logs that it would have had."""

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from helpers import on_ranks
from models import examples, one_by_one, tiny
from peft import LoraConfig
from stepping import ARGUMENTS, CASES, LORA, differences, dpo, kto, left, online, plain, run, sft, tokenizer
from transformers import DataCollatorForSeq2Seq, LlamaForCausalLM, Trainer, TrainingArguments

import hf_packing as hp
from hf_packing.training.steps import losses

pytestmark = pytest.mark.filterwarnings("error:hf_packing has switched", "error:this trainer keeps")
#: Their backbone is called once for each group of like length, or a batch's weight differs from the next one's.
NOT_ONE_PASS = {"classes", "masked", "t5", "bart", "scores"}


@pytest.mark.parametrize("name", CASES)
def test_the_same_run_in_other_passes(tmp_path, name):
    expected, limit = run(CASES[name](tmp_path)), 40
    usual, lowered, raised = (run(hp.prepare(CASES[name](tmp_path), size)) for size in (None, limit, 1000))
    for found in (usual, lowered, raised):
        assert differences(found, expected) == {}
    assert all(max(mine) <= max(theirs) for mine, theirs in zip(usual.passes, expected.passes, strict=True))
    assert max(map(max, lowered.passes)) <= limit < max(map(max, expected.passes))
    assert name in NOT_ONE_PASS or {len(step) for step in raised.passes} == {1}
    if name not in ("t5", "bart"):  # which count their targets too
        saved = [1 - sum(mine) / sum(theirs) for mine, theirs in zip(usual.passes, expected.passes, strict=True)]
        assert [entry["tokens_saved"] for entry in usual.logs] == pytest.approx(saved)


@pytest.mark.parametrize("loss", sorted(losses._DPO_TERMS))
def test_every_dpo_loss_that_is_divided(tmp_path, loss):
    options = {"loss_type": [loss], "label_smoothing": 0.1, "max_steps": 1, "gradient_accumulation_steps": 8}
    found = run(hp.prepare(dpo(tmp_path, **options), 1000))
    assert differences(found, run(dpo(tmp_path, **options))) == {} and len(found.passes[0]) == 1


@pytest.mark.parametrize("loss", ["cispo", "vespo", "dr_grpo", "sapo", "luspo"])
def test_every_grpo_loss_that_is_divided(tmp_path, loss):
    options = {"loss_type": loss, "num_iterations": 2, "mask_truncated_completions": loss == "dr_grpo"}
    options |= {"importance_sampling_level": "sequence" if loss == "luspo" else "token", "max_completion_length": 24}
    found = run(hp.prepare(online(tmp_path, **options), 1000))
    assert differences(found, run(online(tmp_path, **options))) == {} and len(found.passes[0]) == 1


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(model, inputs, **options) ** 2


class OwnHead(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, **options):
        outputs = super().forward(input_ids, attention_mask, labels=labels, **options)
        outputs["loss"] = outputs.loss + 1e-3 * outputs.loss**2
        return outputs


def own_head(folder):
    torch.manual_seed(0)
    return plain(folder, model=OwnHead(tiny("llama").config))


def assigned_forward(folder):
    def forward(input_ids, attention_mask, labels, **options):
        outputs = LlamaForCausalLM.forward(trainer.model, input_ids, attention_mask, labels=labels, **options)
        return type(outputs)(**{**outputs, "loss": outputs.loss**2})

    trainer = plain(folder)
    trainer.model.forward = forward
    return trainer


def offloading(folder):
    trainer = sft(folder)
    trainer.args.activation_offloading = True  # only now, since it needs a GPU
    return trainer


def trains_on_padding(rows):
    batch = DataCollatorForSeq2Seq(tokenizer())(rows)
    return {**batch, "labels": batch["input_ids"]}


def with_types(rows):
    return {**DataCollatorForSeq2Seq(tokenizer())(rows), "row_numbers": torch.arange(len(rows))}


KEPT = {
    "'aot' couples": lambda folder: dpo(folder, loss_type=["sigmoid", "aot"]),
    "'sft' couples": lambda folder: dpo(folder, loss_type=["sft"]),
    "KL term": kto,
    "'bnpo' couples": lambda folder: online(folder, loss_type="bnpo"),
    "top_entropy_quantile": lambda folder: online(folder, top_entropy_quantile=0.5),
    "entropy bonus": lambda folder: online(folder, entropy_coef=0.1),
    "auxiliary loss": lambda folder: plain(folder, model=tiny("mixtral", output_router_logits=True)),
    "compute_loss of its own": lambda folder: plain(folder, kind=OwnLoss),
    "forward or a loss of its own": own_head,
    "model has a forward": assigned_forward,
    "activation_offloading": offloading,
    "reads the padding": lambda folder: plain(folder, collator=trains_on_padding),
    "hold row_numbers": lambda folder: plain(folder, collator=with_types),
    "padded on the left": lambda folder: plain(folder, **left("opt")),
    "label smoothing": lambda folder: sft(folder, label_smoothing_factor=0.1),
}


@pytest.mark.parametrize("reason", KEPT)
def test_a_loss_that_couples_its_rows_keeps_its_batches(tmp_path, caplog, reason):
    found, expected = run(hp.prepare(KEPT[reason](tmp_path), 1000)), run(KEPT[reason](tmp_path))
    assert differences(found, expected) == {} and list(map(len, found.passes)) == list(map(len, expected.passes))
    (line,) = [line for line in caplog.messages if reason in line]
    assert "max_tokens=1000 does not apply" in line and "\n" not in line


def distilling(folder, weight, rows):
    class Distilling(Trainer):
        def compute_loss(self, model, inputs, **options):
            outputs = model(**inputs)
            return outputs.loss + weight(self.state.global_step) * outputs.logits.logsumexp(-1).square().mean()

    return plain(folder, rows=rows, kind=Distilling, train_sampling_strategy="sequential")


def test_a_small_term_that_reads_the_padding_is_found_in_a_batch_without_any(tmp_path):
    rows = examples(22).map(lambda row, n: {name: row[name][-4:] if n < 3 else row[name] for name in row}, True)
    with pytest.warns(UserWarning, match="savings off"):
        found = run(hp.prepare(distilling(tmp_path, lambda step: 1e-4, rows)))
    assert found.passes == run(distilling(tmp_path, lambda step: 1e-4, rows)).passes


def test_a_loss_that_begins_to_read_the_padding_later_is_refused(tmp_path):
    trainer = hp.prepare(distilling(tmp_path, lambda step: 0.1 * step, examples(22)))
    with pytest.raises(hp.IsolationError, match="begun to read"):
        trainer.train()
    assert trainer.state.global_step == 1 and trainer.state.log_history[0]["tokens_saved"] > 0.1


def test_gradients_that_are_only_rounding_prove_no_coupling(tmp_path):
    trainer = online(tmp_path, loss_type="cispo", beta=0.1, num_iterations=2)
    trainer.reward_funcs[0] = lambda completion_ids, **_: [1.0] * len(completion_ids)
    assert [len(step) for step in run(hp.prepare(trainer, 1000)).passes] == [1, 1]


def test_a_loss_that_is_set_later_is_reported(tmp_path, caplog):
    trainer = hp.prepare(plain(tmp_path), 40)
    trainer.compute_loss_func = lambda outputs, labels, **_: outputs.logits[labels != -100].square().mean()
    trainer.train()
    assert sum("max_tokens=40 does not apply: compute_loss_func" in line for line in caplog.messages) == 1


def test_a_coupling_that_is_not_known_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "_DPO_TERMS", {"sft"})
    with pytest.warns(UserWarning, match="other gradients"):
        found = run(hp.prepare(dpo(tmp_path, loss_type=["sft"]), 1000))
    assert differences(found, run(dpo(tmp_path, loss_type=["sft"]))) == {} and len(found.passes[1]) == 3


@pytest.mark.parametrize("noise", ["lora", "attention"])
def test_prefixes_are_shared_under_dropout(tmp_path, caplog, noise):
    def make(rate):
        trainer = online(tmp_path, peft=LoraConfig("CAUSAL_LM", lora_dropout=rate * (noise == "lora"), **LORA))
        for layer in trainer.model.base_model.model.model.layers:
            layer.self_attn.attention_dropout = rate * (noise == "attention")
        return hp.prepare(trainer)

    noisy, steady = run(make(0.05)), run(make(0.0))
    assert any("another seed" in line for line in caplog.messages)
    assert noisy.logs[0]["tokens_saved"] > 0.4 and not torch.allclose(noisy.change, steady.change)


def shared_packs():
    rows = [{"input_ids": [*range(5, 35), 40 + n, 60 + n], "labels": [-100] * 30 + [40 + n, 60 + n]} for n in range(8)]
    return Dataset.from_list(rows), Dataset.from_list(rows).pack(48, share_prefixes=True)


@pytest.mark.parametrize(
    ("share", "limit", "most"), [(None, None, 46), (False, None, 32), (False, 100, 96), (None, 40, 38)]
)
def test_a_pack_that_stores_more_than_the_budget_is_divided(tmp_path, share, limit, most):
    (rows, packs), options = shared_packs(), {"per_device_train_batch_size": 1, "max_steps": 1, "learning_rate": 1.0}
    trainer = Trainer(tiny("llama"), TrainingArguments(tmp_path, **ARGUMENTS | options), train_dataset=packs)
    found, (_, loss, gradients) = (
        run(hp.prepare(trainer, limit, share_prefixes=share)),
        one_by_one(tiny("llama"), rows, 1),
    )
    assert len(packs) == 1 and 32 <= max(found.passes[0]) <= most
    assert found.logs[0]["loss"] == pytest.approx(loss, rel=1e-5) and torch.allclose(found.change, gradients, atol=1e-5)


@pytest.mark.parametrize("name", ["llama", "bert", "t5", "qwen3_5_text", "bloom", "sft", "weights", "example"])
def test_packs_are_divided_with_their_weights(tmp_path, name):
    rows = examples(22, {"bert": "masked", "t5": "target"}.get(name, "tokens"))
    if name == "weights":  # which only some batches have
        rows = rows.map(lambda row, n: {"loss_weights": [0.3 if n < 3 else 1.0] * len(row["labels"])}, True)
    packs = rows.pack(40, max_target_length=40 if name == "t5" else None)

    def make(**options):
        if name == "sft":
            return sft(tmp_path, rows=packs, **options)
        model = tiny(name if name not in ("weights", "example") else "llama")
        collator = hp.PackedCollator(model, weighting="example" if name == "example" else "token")
        return plain(tmp_path, rows=packs, collator=collator, model=model, **options)

    expected = run(make(per_device_train_batch_size=6, gradient_accumulation_steps=1, max_steps=2))
    found = run(hp.prepare(make(per_device_train_batch_size=2, max_steps=2), 36))
    assert differences(found, expected).keys() <= {"num_input_tokens_seen", "epoch", "entropy", "mean_token_accuracy"}
    assert max(map(max, found.passes)) <= 36 < max(map(max, expected.passes))


@pytest.mark.parametrize("limit", [8, 17])
def test_an_example_above_the_budget_runs_alone(tmp_path, limit):
    with pytest.warns(UserWarning, match=f"18 tokens is above max_tokens={limit}") as caught:
        found = run(hp.prepare(plain(tmp_path), max_tokens=limit))
    assert differences(found, run(plain(tmp_path))) == {} and sum("above" in str(each.message) for each in caught) == 1


def test_a_mean_over_no_labels_does_not_hide_the_steps_loss(tmp_path):
    rows = examples(22, "masked")
    rows = rows.map(lambda row, n: {"labels": row["labels"] if n % 3 else [-100] * len(row["labels"])}, True)
    options = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    found = run(hp.prepare(plain(tmp_path, "bert", rows, **options)))
    assert all(entry["loss"] > 2 for entry in found.logs)
    assert "weights" not in differences(found, run(plain(tmp_path, "bert", rows, **options)))


def test_a_batch_without_labels_changes_nothing(tmp_path):
    rows = examples(22).map(lambda row, n: {"labels": row["labels"] if n % 4 else [-100] * len(row["labels"])}, True)
    for make in (plain, sft):
        assert differences(run(hp.prepare(make(tmp_path, rows=rows), 18)), run(make(tmp_path, rows=rows))) == {}


@pytest.mark.parametrize("max_tokens", [0, -1, 1.5, "4k", True])
def test_a_budget_that_is_no_number_of_tokens_is_refused(tmp_path, max_tokens):
    with pytest.raises(hp.SetupError, match="max_tokens"):
        hp.prepare(plain(tmp_path), max_tokens)


def test_a_model_has_no_steps_to_divide():
    with pytest.raises(hp.SetupError, match="StepLoader"):
        hp.prepare(tiny("llama"), max_tokens=100)


def test_prepare_says_what_it_will_do(tmp_path, caplog):
    hp.prepare(plain(tmp_path), 4096), hp.prepare(plain(tmp_path, "bloom"), share_prefixes=False)
    sft(tmp_path, rows=examples(22).pack(40)).train()
    first, second = (line for line in caplog.messages if line.startswith("hf_packing"))
    assert "at most 4,096 tokens" in first and "computed once" in first and "a bloom model does not allow" in second


def test_unprepare_gives_the_batches_back(tmp_path):
    trainer = hp.unprepare(hp.prepare(dpo(tmp_path), 1000))
    assert run(trainer).passes == run(dpo(tmp_path)).passes and isinstance(trainer, trl.DPOTrainer)


ON_RANKS = """
    from models import examples
    from stepping import CASES, differences, plain, run, sft
    from datasets import Dataset

    folder, results, sizes = {folder!r}, {{}}, {{"ddp_find_unused_parameters": False}}
    for name in {names}:
        expected = run(CASES[name](folder, **sizes))
        runs = [run(hp.prepare(CASES[name](folder, **sizes), limit)) for limit in (None, 40)]
        results[name] = [[differences(found, expected), found.passes] for found in runs]

    # Three packs leave a rank idle, and one example leaves it nothing to take from the other.
    for name, rows in [("idle", examples(9).pack(40)), ("nothing", examples(1).pack(40))]:
        for make in (plain, sft):
            kept, divided = (make(folder, rows=rows, per_device_train_batch_size=1) for _ in range(2))
            kept.hf_packing_adapter.steps.failure = "as a test"
            expected, found = run(kept), run(hp.prepare(divided, 18))
            results[name + make.__name__] = [[differences(found, expected), found.passes]]

    lengths = torch.randint(5, 200, (96,), generator=torch.Generator().manual_seed(0)).tolist()
    ids = [[5 + n % 90, 5 + n // 90, *[7] * length] for n, length in enumerate(lengths)]
    rows = Dataset.from_dict({{"input_ids": ids, "labels": ids}})
    results["level"] = run(hp.prepare(plain(folder, rows=rows, per_device_train_batch_size=4))).passes
"""


def test_two_ranks_share_a_step_by_cost(tmp_path):
    names = ["padded", "means of batches", "ranks' own means", "t5", "sft", "dpo", "kto", "reward", "grpo, off policy"]
    first, second = on_ranks(ON_RANKS.format(folder=str(tmp_path), names=[*names, "grpo, in parts", "rloo"]))
    tokens = np.array([list(map(sum, each.pop("level"))) for each in (first, second)])
    assert (tokens.max(axis=0) <= 1.03 * tokens.mean(axis=0)).all()
    for name in first:
        for (mine, my_passes), (theirs, their_passes) in zip(first[name], second[name], strict=True):
            assert mine == theirs == {}, name
            assert list(map(len, my_passes)) == list(map(len, their_passes)), name
        assert max(map(max, my_passes + their_passes)) <= 40, name
