"""A prepared trainer checks itself, and features that read the shape of a batch are right or refused."""

import copy
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
import transformers
from crossing import ROWS, TOKENIZER, WEIGHTED
from models import LLAMA, one_by_one, packed_step, tiny, trained_once
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import Trainer

import hf_packing as hp
from training.test_any_trainer import EXPECTED, arguments, assert_step
from training.test_loss_weights import by_hand

pytestmark = pytest.mark.filterwarnings("error:hf_packing has switched")
PAD = hp.PaddingCollator(TOKENIZER)


def with_loss(function):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return function(model, inputs, num_items_in_batch)

    return type("Own", (Trainer,), {"compute_loss": compute_loss})


def token_losses(logits, labels):
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")


def three_names(model, inputs, items):
    return model(**{name: inputs.get(name) for name in ("input_ids", "attention_mask", "labels")}).loss


def shifts_by_itself(model, inputs, items):
    return torch.nn.functional.cross_entropy(model(inputs["input_ids"][:, :-1]).logits.mT, inputs["labels"][:, 1:])


def mean_of_rows(model, inputs, items):
    labels = inputs.pop("labels")
    return (token_losses(model(**inputs).logits, labels).sum(1) / (labels[:, 1:] != -100).sum(1)).mean()


def reads_logits(model, inputs, items):
    return token_losses(model(**inputs).logits, inputs["labels"]).sum() / items


@pytest.mark.parametrize(
    ("loss", "dtype"),
    [
        (three_names, torch.bfloat16),
        (shifts_by_itself, torch.bfloat16),
        (mean_of_rows, torch.float32),
        (mean_of_rows, torch.bfloat16),
    ],
)
def test_a_loss_that_loses_the_examples_is_refused(tmp_path, loss, dtype):
    trainer = with_loss(loss)(tiny("llama").to(dtype), arguments(tmp_path), train_dataset=ROWS.pack(40))
    for _ in range(2):
        with pytest.raises(hp.IsolationError, match="segment_ids"):
            trainer.train()


@pytest.mark.parametrize("limit", [18, 40], ids=["nearly one example each", "several"])
def test_a_mean_over_rows_is_found_where_all_tokens_have_like_losses(tmp_path, limit):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    sizes = arguments(tmp_path, per_device_train_batch_size=1, bf16=True)
    with pytest.raises(hp.IsolationError, match="other results on a pack"):
        with_loss(mean_of_rows)(model, sizes, train_dataset=ROWS.pack(limit)).train()


@pytest.mark.parametrize("through_accelerate", [True, False])
def test_a_training_step_of_ones_own_is_checked_up_to_its_backward_pass(tmp_path, through_accelerate):
    def trainer(loss, rows):
        def training_step(self, model, inputs, num_items_in_batch=None):
            value = loss(model, inputs, num_items_in_batch)
            self.accelerator.backward(value) if through_accelerate else value.backward()
            steps.append(value)
            return value.detach()

        return type("Own", (Trainer,), {"training_step": training_step})(tiny("llama"), arguments(tmp_path), None, rows)

    steps = []
    assert_step(trainer(reads_logits, ROWS.pack(40)))
    with pytest.raises(hp.IsolationError, match="other results on a pack"):
        trainer(mean_of_rows, ROWS.pack(40)).train()
    with pytest.raises(hp.SetupError, match="does not apply"):
        trainer(reads_logits, WEIGHTED.pack(40)).train()
    assert len(steps) == 1


def test_a_loss_that_is_set_on_the_trainer_later_is_checked_too(tmp_path):
    trainer = Trainer(tiny("llama"), arguments(tmp_path), train_dataset=ROWS.pack(40))
    trainer.compute_loss = lambda model, inputs, num_items_in_batch: mean_of_rows(model, inputs, None)
    with pytest.raises(hp.IsolationError, match="other results on a pack"):
        trainer.train()


@pytest.mark.parametrize("name", ["llama", "bloom", "t5"])
def test_a_plain_call_that_has_lost_the_boundaries_is_refused(name):
    model = tiny(name)
    packs = ROWS.pack(40, max_target_length=40 if name == "t5" else None)
    (batch,) = torch.utils.data.DataLoader(packs, len(packs), collate_fn=hp.PackedCollator(model), num_workers=1)
    with pytest.raises(hp.IsolationError, match="lost their boundaries"):
        model(input_ids=copy.deepcopy(batch["input_ids"]).to("cpu", copy=True), labels=batch["labels"])
    if name != "t5":
        some = {key: batch[key] for key in ("input_ids", "labels", "segment_ids")}
        assert model(**some).loss == model(**batch).loss


@pytest.mark.parametrize("weighting", ["token", "example"])
def test_a_loss_that_ignores_the_weights_is_refused(tmp_path, weighting):
    model, rows = tiny("llama"), WEIGHTED if weighting == "token" else ROWS
    collator = hp.PackedCollator(model, weighting=weighting)
    with pytest.raises(hp.SetupError, match="does not apply the batch's loss_weights"):
        with_loss(reads_logits)(model, arguments(tmp_path), collator, rows.pack(40)).train()
    returns_ours = with_loss(lambda model, inputs, items: model(**inputs).loss)
    assert_step(
        returns_ours(model, arguments(tmp_path), collator, rows.pack(40)), by_hand(tiny("llama"), rows, weighting)[1]
    )


def test_a_teacher_keeps_the_examples_apart_or_is_refused(tmp_path):
    class Distiller(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            errors = (model(**inputs).logits - self.teacher(**inputs).logits.detach()).square().mean(-1)
            return errors[inputs["attention_mask"] == 1].mean()

    steps = []
    for collator, data in ((PAD, ROWS), (None, ROWS.pack(40))):
        trainer = Distiller(tiny("llama"), arguments(tmp_path), collator, data)
        trainer.teacher = tiny("mistral").to(trainer.args.device)
        steps.append(trained_once(trainer))
    torch.testing.assert_close(*steps, atol=1e-4, rtol=1e-4)
    teacher = tiny("llama").to(trainer.args.device)
    hidden = with_loss(lambda model, inputs, items: model(**inputs).loss + teacher(**inputs).loss)
    with pytest.raises(hp.IsolationError, match=r"hp.prepare\(model\)"):
        hidden(tiny("llama"), arguments(tmp_path), train_dataset=ROWS.pack(40)).train()


def scaled_by_length(model):
    model.model.norm.register_forward_hook(lambda module, inputs, states: states * states.shape[1] ** -0.1)
    return model


def noise_by_length(model):
    def add(module, inputs, states):
        return states + torch.randn_like(states) / states.shape[1] if module.training else states

    model.get_input_embeddings().register_forward_hook(add)
    return model


def token_shift_that_starts_at_zero(model):
    model.gate = torch.nn.Parameter(torch.zeros(1))
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: out + 9 * model.gate * out.roll(1, 1))
    return model


def activated_lora(model):
    row = max(ROWS["input_ids"], key=len)
    return get_peft_model(model, LoraConfig("CAUSAL_LM", target_modules="all-linear", alora_invocation_tokens=row[3:4]))


FEATURES = [scaled_by_length, noise_by_length, token_shift_that_starts_at_zero]


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_that_reads_the_shape_falls_back_on_padded_rows(tmp_path, feature):
    expected = trained_once(Trainer(feature(tiny("llama")), arguments(tmp_path), PAD, ROWS))
    with pytest.warns(UserWarning, match="savings off"):
        assert_step(hp.prepare(Trainer(feature(tiny("llama")), arguments(tmp_path), PAD, ROWS)), expected)


@pytest.mark.parametrize("feature", [*FEATURES, activated_lora])
@pytest.mark.parametrize("limit", [18, 40], ids=["nearly one example each", "several"])
def test_a_feature_that_reads_the_shape_is_refused_on_packs(tmp_path, feature, limit):
    packs = ROWS.pack(limit)
    sizes = arguments(tmp_path, per_device_train_batch_size=16 if feature is activated_lora else 1)
    with pytest.raises(hp.IsolationError, match=r"other results on a pack.*bucket"):
        Trainer(feature(tiny("llama")), sizes, train_dataset=packs).train()


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "bloom", "gpt_oss"])
@pytest.mark.parametrize("precision", [{}, {"bf16": True}], ids=str)
def test_dropout_and_rounding_are_no_difference(tmp_path, name, precision):
    lora = LoraConfig("CAUSAL_LM", target_modules="all-linear", lora_dropout=0.3)
    for collator, data in ((PAD, ROWS), (None, ROWS.pack(40))):
        model = get_peft_model(tiny(name, attention_dropout=0.3), lora)
        options = arguments(tmp_path, neftune_noise_alpha=5, **precision)
        assert trained_once(hp.prepare(Trainer(model, options, collator, data))).isfinite().all()


def test_the_check_is_small_and_leaves_no_trace(tmp_path):
    class Meter:
        total = 0

    class Counting(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            self.seen["draws"].append((random.random(), np.random.rand(), torch.randint(99, ()).item()))
            self.meter.total, self.calls = self.meter.total + 1, self.calls + 1
            self.log({"calls": self.calls})
            return loss

    runs = []
    for change in (lambda trainer: trainer, hp.prepare):
        model, tokens = tiny("llama"), []
        model.get_input_embeddings().register_forward_hook(lambda _, ids, out, to=tokens: to.append(ids[0].numel()))
        trainer = Counting(model, arguments(tmp_path, max_steps=3), PAD, ROWS)
        trainer.seen, trainer.meter, trainer.calls = defaultdict(list), Meter(), 0
        change(trainer).train()
        runs.append((trainer.seen, trainer.meter.total, [log.get("calls") for log in trainer.state.log_history]))
    assert runs[0] == runs[1] and len(tokens) == 5 and sum(tokens[:2]) < tokens[2]


def test_prompt_tuning_on_padded_rows_has_the_same_losses(tmp_path):
    def trainer(collator, data):
        model = get_peft_model(tiny("llama"), PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2))
        return Trainer(model, arguments(tmp_path), collator, data)

    expected = trained_once(trainer(PAD, ROWS))
    with pytest.warns(UserWarning, match="runs as before"):
        assert_step(hp.prepare(trainer(PAD, ROWS)), expected)
    assert_step(trainer(None, ROWS.bucket(batch_size=4)), expected)
    with pytest.raises(hp.IsolationError, match="only the first example"):
        trainer(None, ROWS.pack(40))


@pytest.mark.parametrize("name", ["llama", "bloom"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_neftune_has_the_size_that_it_has_without_packing(tmp_path, name, is_packed):
    model, sizes = tiny(name), {}
    lengths = {
        ids[-1]: len(ids) for ids in ROWS["input_ids"] if sum(ids[-1] in other for other in ROWS["input_ids"]) == 1
    }
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda module, ids: setattr(module, "ids", ids[0]))

    def measure(module, inputs):
        noise = (inputs[0] - embeddings.weight[embeddings.ids]).abs().amax(-1)
        if torch.is_grad_enabled():
            sizes.update(
                {token: noise[embeddings.ids == token].max().item() for token in lengths if token in embeddings.ids}
            )

    first = model.model.layers[0].input_layernorm if name == "llama" else model.transformer.word_embeddings_layernorm
    first.register_forward_pre_hook(measure)
    data = (None, ROWS.pack(80)) if is_packed else (PAD, ROWS)
    hp.prepare(
        Trainer(model, arguments(tmp_path, neftune_noise_alpha=5, activation_checkpointing=False), *data)
    ).train()
    assert len(sizes) == len(lengths) >= 2
    for token, size in sizes.items():
        length = lengths[token] if is_packed else max(map(len, ROWS["input_ids"]))
        assert 0.8 < size / (5 / (length * 32) ** 0.5) <= 1.001


ROPES = {
    "longrope": {"original_max_position_embeddings": 10, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
    "dynamic": {"factor": 4.0},
}


@pytest.mark.parametrize("kind", ROPES)
def test_rope_that_follows_the_length_follows_each_examples(kind):
    def model():
        rope = {"rope_type": kind, "rope_theta": 1e4, **ROPES[kind]}
        limits = {"max_position_embeddings": 10 if kind == "dynamic" else 40, "original_max_position_embeddings": 10}
        return tiny("llama", rope_parameters=rope, **limits)

    rows = [{"input_ids": [5, 6, 7, 8, *range(length, 2 * length - 4)]} for length in (18, 7, 13, 10)]
    alone, prepared = [model()(torch.tensor([row["input_ids"]])).logits[0] for row in rows], model()
    for _ in range(2):
        found = prepared(**hp.PackedCollator(prepared)(rows)).logits[0]
        torch.testing.assert_close(found, torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_kernels_that_replace_a_layers_forward(tmp_path):
    model = tiny("qwen3_5_text")
    expected = one_by_one(model, ROWS, shifted=True)[1:]
    model.eval().use_kernels = True
    batch = hp.PackedCollator(model)(list(ROWS.pack(40)))
    for mode in (True, False, True):
        torch.testing.assert_close(packed_step(model.train(mode), batch), expected, atol=1e-4, rtol=1e-4)
    # On a GPU, the kernels would be downloaded.
    assert_step(Trainer(model.eval(), arguments(tmp_path, use_cpu=True), train_dataset=ROWS.pack(40)), expected[1])


@pytest.mark.parametrize("part", ["", "model", "model.layers.0.conv"])
def test_an_interceptor_that_is_removed_during_training_is_put_back(tmp_path, part):
    class Remove(transformers.TrainerCallback):
        def on_step_end(self, *arguments, model, **more):
            del model.get_submodule(part).forward

    losses = []
    for callbacks in ([], [Remove()]):
        options = arguments(tmp_path, max_steps=3, learning_rate=0.1)
        trainer = Trainer(tiny("lfm2"), options, train_dataset=WEIGHTED.pack(40), callbacks=callbacks)
        losses.append(trainer.train().training_loss)
    assert losses[0] == losses[1]


class FocalHead(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, **options):
        outputs = super().forward(input_ids, **options)
        if labels is not None:
            losses = token_losses(outputs.logits, labels)
            outputs["loss"] = (losses * (1 - (-losses).exp()) ** 2).sum() / (labels[:, 1:] != -100).sum()
        return outputs


def test_weights_do_not_replace_a_heads_own_loss():
    model = FocalHead(transformers.LlamaConfig(**LLAMA))
    with pytest.raises(hp.SetupError, match="own loss_function or head"):
        model(**hp.PackedCollator(model)(list(WEIGHTED.pack(40))))


def test_a_module_around_the_model_that_names_its_arguments(tmp_path):
    class Around(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny("llama", use_cache=False)

        def forward(self, input_ids, position_ids, labels):
            return self.inner(input_ids=input_ids, position_ids=position_ids, labels=labels)

    class WithoutPositions(Around):
        def forward(self, input_ids, attention_mask, labels):
            return self.inner(input_ids, attention_mask, labels=labels)

    assert_step(Trainer(Around(), arguments(tmp_path), train_dataset=ROWS.pack(40)), EXPECTED)
    with pytest.raises(hp.IsolationError, match="lost their boundaries"):
        Trainer(WithoutPositions(), arguments(tmp_path), train_dataset=ROWS.pack(40)).train()


@pytest.mark.parametrize("labels", ["weighted", "none trained"])
def test_weights_and_idle_batches_under_compile(labels):
    torch.compiler.reset()
    model, (loss, grads) = tiny("llama"), by_hand(tiny("llama"), WEIGHTED)
    rows = WEIGHTED if labels == "weighted" else ROWS.map(lambda row: {"labels": [-100] * len(row["labels"])})
    found = packed_step(torch.compile(model, backend="aot_eager"), hp.PackedCollator(model)(list(rows)))
    torch.testing.assert_close(found, (loss, grads) if labels == "weighted" else (0.0, 0 * grads), atol=1e-4, rtol=1e-4)
