"""Each distinct prefix goes through the model once, and nothing else changes."""

import random
from contextlib import contextmanager

import pytest
import torch
from datasets import Dataset
from models import gradients, one_by_one, packed_step, tiny, tiny_with_vision

import hf_packing as hp

SHARING = ["llama", "mistral", "gemma3_text", "gpt2", "opt", "gpt_oss", "gemma2", "lfm2", "mamba2", "qwen3_5_text"]


def branching(count=9):
    """Examples that part early and late, that end inside another, and that are the same."""
    rng, made = random.Random(0), [list(range(10, 26))]
    for _ in range(count - 3):
        parent = rng.choice(made)
        made.append((parent[: rng.randint(2, len(parent))] + rng.choices(range(5, 99), k=rng.randint(1, 7)))[:22])
    made += [made[0][:9], made[2]]
    return Dataset.from_list([{"input_ids": ids, "labels": [-100] * 2 + ids[2:]} for ids in made])


def distinct(rows):
    return len({tuple(ids[: stop + 1]) for ids in rows["input_ids"] for stop in range(len(ids))})


@contextmanager
def counting(module):
    """The number of tokens in each call."""
    counts = []
    hook = module.register_forward_hook(lambda module, inputs, output: counts.append(output.shape[:2].numel()))
    yield counts
    hook.remove()


def tokens_computed(model, batch):
    with counting(model.get_input_embeddings()) as counts:
        model(**batch)
    return sum(counts)


def padded(rows, side="right"):
    width = max(map(len, rows["input_ids"]))

    def fill(values, value):
        padding = [value] * (width - len(values))
        return values + padding if side == "right" else padding + values

    batch = {name: [fill(row[name], value) for row in rows] for name, value in (("input_ids", 0), ("labels", -100))}
    batch["attention_mask"] = [fill([1] * len(ids), 0) for ids in rows["input_ids"]]
    return {name: torch.tensor(values) for name, values in batch.items()}


@pytest.mark.parametrize("name", SHARING)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("reentrant", [None, True])
def test_packs_give_the_outputs_and_gradients_of_each_example(name, attention, reentrant):
    model, rows = tiny(name, attention), branching()
    logits, *expected = one_by_one(model, rows, shifted=True)
    if reentrant:
        model.activation_checkpointing_enable({"use_reentrant": True})
    batch = hp.PackedCollator(model)(list(rows))
    assert tokens_computed(model, batch) == distinct(rows)
    torch.testing.assert_close(model(**batch).logits[0], torch.cat(logits), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(packed_step(model, batch), expected, atol=1e-4, rtol=1e-4)
    assert hp.verify(model, rows.pack(40, share_prefixes=True)).gradient_difference < 1e-4


def test_text_in_a_vision_language_model():
    model, rows = tiny_with_vision("qwen2_5_vl", "sdpa"), branching()
    expected, batch = one_by_one(model, rows, shifted=True)[1:], hp.PackedCollator(model)(list(rows))
    assert tokens_computed(model, batch) == distinct(rows)
    torch.testing.assert_close(packed_step(model, batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2", "opt", "lfm2"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_padded_batch_gives_what_it_gave(name, side):
    model, batch = tiny(name), padded(branching(), side)
    expected, real = packed_step(model, batch), batch["attention_mask"] == 1
    logits = model(**batch).logits
    hp.prepare(model, share_prefixes=True)
    torch.testing.assert_close(packed_step(model, batch), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model(**batch).logits[real], logits[real], atol=1e-4, rtol=1e-4)
    # OPT counts positions from an example's start, which the probe has found.
    assert (tokens_computed(model, batch) < real.sum()) == ((name, side) != ("opt", "left"))


def test_a_loss_on_the_padding_leaves_the_batch_as_it_is():
    model, batch = tiny("llama"), padded(branching())
    batch["labels"] = batch["input_ids"]
    expected = model(**batch).loss
    assert torch.equal(hp.prepare(model)(**batch).loss, expected)


@pytest.mark.parametrize("extra", [{}, {"loss_only": True}, {"loss_weights": torch.ones(9, 22)}])
def test_a_first_token_that_is_predicted_from_padding_keeps_its_loss(extra):
    model, batch = tiny("llama"), padded(branching(), "left")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    extra = {
        name: value[:, : batch["labels"].shape[1]] if torch.is_tensor(value) else value for name, value in extra.items()
    }
    expected, inputs = model(**batch), {name: batch[name] for name in ("input_ids", "attention_mask")}
    assert hp.prepare(model)(**batch, **extra).loss.item() == pytest.approx(expected.loss.item(), abs=1e-5)
    assert torch.equal(model(**inputs).logits, expected.logits)


def test_calls_that_must_not_share():
    model, batch = tiny("llama"), padded(branching())
    both_ways, causal = model(**batch, is_causal=False).logits, model(**batch).logits
    hp.PackedCollator(model)
    assert torch.equal(model(**batch).logits, causal)
    assert torch.equal(hp.prepare(model)(**batch, is_causal=False).logits, both_ways)


def test_a_loss_function_of_the_users_sees_every_position():
    model = tiny("llama")
    model.loss_function = lambda logits, **_: logits.square().mean()
    batch = hp.PackedCollator(model)(list(branching()))
    assert model(**batch, loss_only=True).loss == model(**batch).loss
    with pytest.raises(hp.SetupError, match="own loss_function"):
        model(**batch, loss_weights=torch.rand(batch["labels"].shape))


def test_a_classifier_whose_padding_token_is_set_late_or_differs():
    model, rows = tiny("llama", head="SequenceClassification", pad_token_id=None), branching().remove_columns("labels")
    collate, batch = hp.PackedCollator(model), padded(branching())
    model.config.pad_token_id = 2
    assert hp.verify(model, rows.pack(40), collator=collate).gradient_difference < 1e-4
    del batch["labels"]
    assert torch.equal(model(**batch).logits, hp.unprepare(model)(**batch).logits)


def test_a_routers_loss_counts_every_copy():
    model = tiny("gpt_oss", output_router_logits=True, router_aux_loss_coef=1.0)
    batch = padded(branching())
    expected = packed_step(model, batch)
    assert tokens_computed(hp.prepare(model), batch) == distinct(branching())
    torch.testing.assert_close(packed_step(model, batch), expected, atol=1e-4, rtol=1e-4)


def test_where_sharing_is_off_and_the_option():
    model, rows = tiny("llama"), branching()
    batch, everything = hp.PackedCollator(model)(list(rows)), sum(map(len, rows["input_ids"]))
    model.model.layers[0].self_attn.attention_dropout = 0.1
    assert tokens_computed(model, batch) == distinct(rows)
    model.get_input_embeddings().neftune_noise_alpha = 5
    assert tokens_computed(model, batch) == everything
    assert tokens_computed(model.eval(), batch) == distinct(rows)
    assert tokens_computed(hp.prepare(model, share_prefixes=False), batch) == everything
    assert tokens_computed(hp.prepare(hp.prepare(model.train(), share_prefixes=True)), batch) == distinct(rows)

    little = hp.PackedCollator(tiny("llama"))([{"input_ids": [5, *[n] * 20]} for n in (6, 7)])
    assert (tokens_computed(hp.prepare(tiny("llama")), little), tokens_computed(model, little)) == (42, 41)
    with pytest.raises(hp.SetupError, match="other outputs"):
        hp.prepare(tiny("bert"), share_prefixes=True)


@pytest.mark.parametrize("whole_model", [True, False])
def test_compiled(whole_model):
    torch.compiler.reset()
    model, rows = tiny("mistral"), branching()
    expected, batch = one_by_one(model, rows, shifted=True)[1:], hp.PackedCollator(model)(list(rows))
    hp.prepare(model, share_prefixes=True)
    for module in [model] if whole_model else model.model.layers:
        module.compile(backend="eager", fullgraph=not whole_model)
    torch.testing.assert_close(packed_step(model, batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "opt", "bloom", "mamba2"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_the_output_layer_runs_only_where_it_is_trained(name, is_packed):
    model, rows = tiny(name), branching()
    expected = one_by_one(model, rows, shifted=True)[1:]
    batch = hp.PackedCollator(model)(list(rows)) if is_packed else padded(rows)
    with counting(hp.prepare(model).get_output_embeddings()) as counts:
        found = packed_step(model, batch | {"loss_only": True})
    assert counts == [1 + (batch["labels"] != -100).sum()]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_example_of_a_pair(gpt2):
    rows = Dataset.from_list([{"prompt_ids": [5, 6], "chosen_ids": [7], "rejected_ids": [8, 9]}])
    model, packs = tiny("llama"), rows.encode(hp.PreferenceTemplate(gpt2)).pack(5, share_prefixes=True)
    assert tokens_computed(model, hp.PackedCollator(model)(list(packs))) == 5


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("padding", [{}, {"pad_to_length": 50}])
def test_example_logprobs_and_columns(name, padding):
    model, rows = tiny(name), branching().add_column("reference", [n / 2 for n in range(9)])
    packs = list(rows.pack(40, keep_columns=["reference"], max_target_length=40 if name == "t5" else None))
    batch = hp.PackedCollator(model, example_columns=["reference"], **padding)(packs)
    order, expected = (batch.pop("reference") * 2).long().tolist(), []
    for example in hp.unpack(Dataset.from_list(packs)):
        alone = {key: torch.tensor([example[key]]) for key in ("input_ids", "labels")}
        expected.append(-model(**alone).loss * (alone["labels"] != -100).sum())
    assert order == [int(2 * value) for pack in packs for value in pack["reference"]]
    found = hp.example_logprobs(model(**batch).logits, batch)
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=1e-4)
    assert found.requires_grad


def test_an_example_that_looks_like_padding_keeps_its_place():
    model = tiny("llama")
    rows = [{"input_ids": [5, 0, 6, 7], "seq_lengths": [1, 1, 2]}, {"input_ids": [8, 9], "seq_lengths": [2]}]
    batch = hp.PackedCollator(model)(rows)
    assert (hp.example_logprobs(model(**batch).logits, batch) < 0).tolist() == [False, False, True, True]


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "bert", "modernbert", "deberta-v2", "bart"])
@pytest.mark.parametrize("classes", [1, 3])
def test_a_classifier_gives_one_output_for_each_example(name, classes):
    model = tiny(name, head="SequenceClassification", num_labels=classes, pad_token_id=0)
    ids = [[*ids, 2] for ids in branching()["input_ids"]]  # BART's head looks for the EOS
    labels = [number % 3 if classes > 1 else number / 4 for number in range(9)]
    packs = list(
        Dataset.from_dict({"input_ids": ids, "label": labels, "n": range(9)}).pack(48, keep_columns=["label", "n"])
    )
    order = [number for pack in packs for number in pack["n"]]
    alone = [model(input_ids=torch.tensor([ids[n]]), labels=torch.tensor([labels[n]])) for n in order]
    loss = sum(output.loss for output in alone) / 9
    loss.backward()
    expected, batch = (loss.item(), gradients(model)), hp.PackedCollator(model)(packs)
    torch.testing.assert_close(model(**batch).logits, torch.cat([one.logits for one in alone]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(packed_step(model, batch), expected, atol=1e-4, rtol=1e-4)
    assert hp.verify(model, packs).difference < 1e-4
    assert name == "bart" or tokens_computed(model, batch) < 0.95 * batch["input_ids"].numel()
    with pytest.raises(hp.IsolationError, match="one output for a whole pack"):
        model(**{key: torch.tensor([packs[0][key]]) for key in ("input_ids", "position_ids")})


def test_verify_in_half_precision_on_examples_that_begin_alike():
    rng = random.Random(0)
    ids = [[*range(5, 65), *rng.choices(range(5, 100), k=length)] for length in (5, 17, 40, 130, 200, 3, 77)]
    model = tiny("llama", num_key_value_heads=1).to(torch.bfloat16)
    assert hp.verify(model, Dataset.from_dict({"input_ids": ids}).pack(512)).examples > 2
