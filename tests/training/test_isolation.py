import copy
import inspect
import itertools
import pickle

import pytest
import torch
import transformers
from datasets import Dataset
from models import DECODERS, ENCODERS, PAIRED, examples, gradients, one_by_one, tiny, tiny_with_vision

import hf_packing as hp
from hf_packing.training.isolation.probing.running import rounds_float32

TWO = Dataset.from_dict({"input_ids": [[41, 42], [51, 52, 53]], "labels": [[41, 42], [51, 52, 53]]})
CASES = [
    *[(name, None, "tokens") for name in DECODERS],
    *[(name, None, "masked") for name in ENCODERS],
    *[(name, "TokenClassification", "classes") for name in ("bert", "modernbert", "llama")],
    *[(name, None, "target") for name in PAIRED],
]


@pytest.mark.parametrize(("name", "head", "labels"), CASES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("padding", [{}, {"pad_to_length": 96}], ids=["tight", "padded"])
def test_logits_loss_and_gradients_equal_one_by_one(name, head, labels, attention, padding):
    model, rows = tiny(name, attention, head), examples(labels=labels)
    logits, loss, grads = one_by_one(model, rows, shifted=labels == "tokens")
    limits = {"max_target_length": 40} if name in PAIRED else {}
    packed = rows.add_column("id", range(len(rows))).pack(40, keep_columns=["id"], **limits)
    output = model(**hp.PackedCollator(model, **padding)(list(packed)))
    output.loss.backward()
    for row, ids in zip(output.logits, packed["id"], strict=True):
        expected = torch.cat([logits[index] for index in ids])
        torch.testing.assert_close(row[: len(expected)], expected, atol=1e-4, rtol=1e-4)
    assert output.loss.item() == pytest.approx(loss, abs=1e-4)
    torch.testing.assert_close(gradients(model), grads, atol=1e-4, rtol=1e-4)
    assert hp.verify(model, packed).difference < 1e-4 and model.training


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("from_config", [True, False])
def test_one_example_cannot_change_another(attention, use_cache, from_config):
    model = tiny("llama", attention, use_cache=use_cache)
    batch = hp.PackedCollator(model.config if from_config else model)(list(TWO.pack(8)))
    assert "attention_mask" not in batch and batch["labels"].tolist() == [[-100, 42, -100, 52, 53]]
    before = model(**batch).logits
    batch["input_ids"][0, 0] = 7
    after = model(**batch).logits
    assert torch.equal(before[0, 2:], after[0, 2:]) and not torch.equal(before[0, 1], after[0, 1])


@pytest.mark.parametrize("style", [None, "torch", "numpy"])
def test_every_form_of_a_pack_gives_one_batch(style):
    packed, collate = TWO.pack(8), hp.PackedCollator(tiny("llama"))
    padded = {"input_ids": [[0, 41, 42], [51, 52, 53], [0] * 3], "attention_mask": [[0, 1, 1], [1] * 3, [0] * 3]}
    forms = [packed.remove_columns(name) for name in ("seq_lengths", "position_ids", "labels")]
    for form in (*forms, TWO, Dataset.from_dict(padded)):
        batch = collate(list(form.with_format(style)))
        assert batch["position_ids"].tolist() == [[0, 1, 0, 1, 2]]
        assert batch["labels"].tolist() == [[-100, 42, -100, 52, 53]]
    with pytest.raises(hp.IsolationError, match="lost their boundaries"):
        collate(list(packed.select_columns(["input_ids", "labels"])))
    with pytest.raises(hp.DataError, match="truncated after packing"):
        collate([{"input_ids": [1, 2], "seq_lengths": [2, 3]}])


def test_padding_extends_every_column():
    pack = {"input_ids": list(range(5, 18)), "seq_lengths": [6, 7], "weight": [0.5] * 13}
    batch = hp.PackedCollator(tiny("llama"), pad_to_multiple_of=8, keep_columns=["weight"])([pack])
    assert {batch[name].shape for name in ("input_ids", "labels", "position_ids", "weight")} == {(1, 16)}
    assert batch["labels"][0, -4:].tolist() == [17, -100, -100, -100] and batch["weight"].sum() == 6.5
    with pytest.raises(hp.DataError, match="13 tokens, more than the 8"):
        hp.PackedCollator(tiny("llama"), pad_to_length=8)([pack])


def test_positions_start_where_the_models_do():
    batch = hp.PackedCollator(transformers.RobertaConfig())([{"input_ids": [5] * 5, "seq_lengths": [3, 2]}])
    assert batch["position_ids"].tolist() == [[2, 3, 4, 2, 3]]


@pytest.mark.parametrize("name", ["llama", "bert", "lfm2"])
def test_the_batch_for_flash_attention(name, monkeypatch):
    """transformers' own FlashAttention path runs, with only the CUDA kernel replaced by plain attention."""
    from transformers import modeling_flash_attention_utils as flash

    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, causal):
        assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
        parts = [[x[a:b].transpose(0, 1) for x in (q, k, v)] for a, b in itertools.pairwise(cu_seqlens_q)]
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*part, is_causal=causal).transpose(0, 1) for part in parts])

    def options(is_causal, **_):
        return {"causal": is_causal}

    model, packed = tiny(name), examples().pack(40)
    rows_with_positions = hp.PackedCollator(model)(list(packed))
    expected = model(**rows_with_positions).loss
    model.config._attn_implementation = "flash_attention_2"
    monkeypatch.setattr(
        flash, "lazy_import_flash_attention", lambda _: ((None, kernel, None, None, None), (options, None))
    )
    monkeypatch.setattr(flash, "_prepare_from_posids", None)
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
    for padding in ({}, {"pad_to_length": 48}, {"pad_to_multiple_of": 64}):
        batch = hp.PackedCollator(model, **padding)(list(packed))
        assert len(batch["input_ids"]) == 1 and "attention_mask" not in batch
        assert model(**batch).loss.item() == pytest.approx(expected.item(), abs=1e-5)
    assert model(**rows_with_positions).loss.item() == pytest.approx(expected.item(), abs=1e-5)
    with pytest.raises(hp.IsolationError, match="DataParallel"):
        model(**batch | {"cu_seq_lens_q": batch["cu_seq_lens_q"].chunk(2)[0]})
    with pytest.raises(hp.IsolationError, match="DataParallel"):
        hp.PackedCollator(torch.nn.DataParallel(model))
    batch = hp.PackedCollator(model)(list(TWO.remove_columns("labels").pack(8)))
    assert (batch["cu_seq_lens_q"].tolist(), batch["max_length_q"]) == ([0, 2, 5], 3)
    assert (
        flash.FlashAttentionKwargs.__annotations__.keys()
        <= batch.keys() & inspect.signature(flash._flash_attention_forward).parameters.keys()
    )


@pytest.mark.parametrize("name", ["bloom", "mamba2", "qwen3_5", "deberta-v2", "longformer"])
def test_a_config_is_refused_where_the_model_must_be_prepared(name):
    with pytest.raises(hp.IsolationError, match="Pass the model itself"):
        hp.PackedCollator(transformers.AutoConfig.for_model(name))


def test_a_head_with_one_output_for_each_row_is_refused():
    config = transformers.BertConfig(architectures=["BertForMultipleChoice"])
    for given in (config, tiny("bert", head="MultipleChoice")):
        with pytest.raises(hp.IsolationError, match=r"one output for each row.*bucket"):
            hp.PackedCollator(given)


@pytest.mark.parametrize("name", ["mistral", "gemma3_text", "bert", "roberta"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_config_gives_a_batch_for_a_model_that_is_not_prepared(name, attention):
    model = tiny(name, attention)
    assert hp.verify(model, examples().pack(40), collator=hp.PackedCollator(model.config)).difference < 1e-4
    assert "forward" not in vars(model)


def test_a_config_needs_a_prepared_model_where_positions_are_not_enough():
    model, packed = tiny("modernbert"), examples().pack(40)
    with pytest.raises(hp.IsolationError, match=r"hp.prepare\(model\)"):
        hp.verify(model, packed, collator=hp.PackedCollator(model.config))
    assert hp.verify(hp.prepare(model), packed, collator=hp.PackedCollator(model.config)).difference < 1e-4


def test_wrapped_models_and_pickling():
    model = tiny("roberta")
    collate = pickle.loads(pickle.dumps(hp.PackedCollator(torch.nn.DataParallel(model))))
    assert collate([{"input_ids": [5] * 5, "seq_lengths": [2, 3]}])["position_ids"].tolist() == [[2, 3, 2, 3, 4]]


def test_a_model_for_pairs_stays_an_ordinary_model(tmp_path):
    model, ids = tiny("t5").eval(), torch.tensor([[5, 6, 7]])
    before = model.generate(ids, max_new_tokens=4)
    with pytest.raises(hp.SetupError, match="the encoder-decoder model itself"):
        hp.PackedCollator(model.config)
    hp.prepare(model).save_pretrained(tmp_path)
    for same in (model, copy.deepcopy(model), type(model).from_pretrained(tmp_path)):
        assert torch.equal(same.generate(ids, max_new_tokens=4), before)
    with pytest.raises(hp.IsolationError, match="did not go through PackedCollator"):
        model(**next(iter(examples(labels="target").pack(40, max_target_length=40).with_format("torch").iter(1))))


def segments_of(batch):
    return (batch["position_ids"] == 0).cumsum(1)


def one_mask(batch):
    visible = (segments_of(batch)[:, None, :, None] == segments_of(batch)[:, None, None, :]).tril()
    return torch.where(visible, 0, torch.finfo(torch.float32).min)


def without(batch, *names):
    return {name: value for name, value in batch.items() if name not in names}


BROKEN = {
    "the cache is on": ("llama", lambda b: without(b, "use_cache")),
    "2D attention_mask": ("llama", lambda b: b | {"attention_mask": torch.ones_like(b["input_ids"])}),
    "no position_ids": ("gpt2", lambda b: without(b, "position_ids")),
    "must restart at 0": (
        "llama",
        lambda b: b | {"position_ids": torch.arange(b["input_ids"].shape[1]).expand_as(b["input_ids"])},
    ),
    "holds booleans": ("llama", lambda b: b | {"attention_mask": one_mask(b) == 0}),
    "overrides the model's sliding windows": ("gemma3_text", lambda b: b | {"attention_mask": one_mask(b)}),
    "must restart at 2": ("roberta", lambda b: b | {"position_ids": b["position_ids"] - 2}),
    "only after hp.prepare": ("modernbert", lambda b: b | {"input_ids": b["input_ids"].as_subclass(torch.Tensor)}),
    "first label is not -100": ("llama", lambda b: b | {"labels": b["input_ids"]}),
    "cut or changed": ("llama", lambda b: b | {"input_ids": b["input_ids"][:, :9]}),
}


@pytest.mark.parametrize("cause", BROKEN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_verify_names_each_broken_set_up(cause, dtype):
    name, damage = BROKEN[cause]
    model, packed = tiny(name, "eager").to(dtype), examples().pack(24 if name == "gpt2" else 40)
    collate = hp.PackedCollator(model.config)
    assert hp.verify(hp.prepare(copy.deepcopy(model)), packed, collator=collate).examples >= 4
    with pytest.raises(hp.IsolationError, match=cause):
        hp.verify(model, packed, collator=lambda rows: damage(collate(rows)))


def test_verify_on_other_collators(smol):
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    packed = examples().to_iterable_dataset().pack(40)
    theirs = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    assert hp.verify(tiny("llama", use_cache=False), packed, collator=theirs).packs == 2
    with pytest.raises(hp.IsolationError, match=r"only after hp.prepare"):
        hp.verify(tiny("bloom", "eager"), packed, collator=theirs)
    with pytest.raises(hp.DataError, match="nothing to verify"):
        hp.verify(tiny("llama"), examples())


VISION_LANGUAGE = ["qwen2_vl", "qwen2_5_vl", "qwen2_5_omni_thinker", "glm4v", "glm4v_moe", "ernie4_5_vl_moe"]
VISION_LANGUAGE += ["paddleocr_vl", "cosmos3_edge", "qwen3_vl"]


@pytest.mark.parametrize("name", VISION_LANGUAGE)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_text_in_a_vision_language_model(name, attention):
    model, rows = tiny_with_vision(name, attention), examples()
    _, loss, grads = one_by_one(model, rows, shifted=True)
    output = model(**hp.PackedCollator(model)(list(rows.pack(40))))
    output.loss.backward()
    assert output.loss.item() == pytest.approx(loss, abs=1e-4)
    torch.testing.assert_close(gradients(model), grads, atol=1e-4, rtol=1e-4)
    assert hp.verify(model, rows.pack(40)).difference < 1e-4


class LeaksBackwards(torch.autograd.Function):
    @staticmethod
    def forward(context, states):
        return states.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient + 0.01 * gradient.roll(1, dims=1)


@pytest.mark.parametrize("only_when_run_again", [False, True])
def test_verify_finds_wrong_gradients_behind_right_outputs(only_when_run_again):
    model, packed = tiny("llama"), examples().pack(40)
    model.activation_checkpointing_enable({"use_reentrant": True})
    model(input_ids=torch.tensor([[5, 6]])).logits.sum().backward()
    before = [weight.grad.clone() for weight in model.parameters()]
    assert hp.verify(model, packed).gradient_difference < 1e-5
    assert all(torch.equal(weight.grad, was) for weight, was in zip(model.parameters(), before, strict=True))

    def damage(module, inputs, states):
        if not only_when_run_again:
            return LeaksBackwards.apply(states)
        is_run_again = torch._C._current_graph_task_id() != -1
        return states + states.roll(1, dims=1) if is_run_again else states

    model.model.layers[1].input_layernorm.register_forward_hook(damage)
    assert hp.verify(model, packed, gradients=False).gradient_difference is None
    with pytest.raises(hp.IsolationError, match="the gradients differ"):
        hp.verify(model, packed)


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["all", "matmul"])
def test_verify_with_the_newer_tf32_settings(owner):
    assert not rounds_float32("cuda")
    owner.fp32_precision = "tf32"
    try:
        assert rounds_float32("cuda")
        assert hp.verify(tiny("llama"), examples().pack(40)).tolerance == 1e-4  # this model is on the CPU
    finally:
        owner.fp32_precision = "none"
