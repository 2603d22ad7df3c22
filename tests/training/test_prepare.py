"""A prepared model stays an ordinary model, and is right under everything that trainers do to one."""

import copy
import inspect
import io

import pytest
import torch
import transformers
from helpers import on_ranks
from models import PAIRED, examples, gradients, one_by_one, packed_step, tiny
from torch.utils._python_dispatch import TorchDispatchMode

import hf_packing as hp

#: One for each way of keeping examples apart.
KINDS = ["llama", "qwen3_5_text", "bloom", "modernbert", "t5"]
IDS = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12]])


def case(name):
    """A model, its rows, and their loss and gradients when each is run alone."""
    rows = examples(labels="target" if name in PAIRED else "masked" if "bert" in name else "tokens")
    return tiny(name), rows, one_by_one(tiny(name), rows, shifted="bert" not in name and name not in PAIRED)[1:]


def batch_of(model, rows):
    limits = {"max_target_length": 40} if model.config.is_encoder_decoder else {}
    return hp.PackedCollator(model)(list(rows.pack(40, **limits)))


def assert_step(model, batch, expected):
    torch.testing.assert_close(packed_step(model, batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", KINDS)
def test_ordinary_batches_are_untouched(name, tmp_path):
    model = tiny(name).eval()
    inputs = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "labels": IDS}
    if name not in PAIRED:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).masked_fill(IDS == 0, 1)

    def observe(model):
        generated = model.generate(IDS, max_new_tokens=3).tolist() if model.can_generate() else None
        return model(**inputs).logits.tolist(), generated, model.config.to_dict(), list(model.state_dict())

    before, attributes = observe(model), [set(vars(module)) for module in model.modules()]
    assert hp.prepare(hp.prepare(model)) is model and observe(model) == before
    assert set(inspect.signature(type(model).forward).parameters) - {"self"} <= set(
        inspect.signature(model.forward).parameters
    )
    assert hp.unprepare(model) is model and [set(vars(module)) for module in model.modules()] == attributes
    hp.prepare(model).save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path)(**inputs).logits.allclose(torch.tensor(before[0]), atol=1e-4)


@pytest.mark.parametrize("name", KINDS)
def test_copies_pickles_and_replicas_are_prepared_and_use_their_own_weights(name):
    model, rows, expected = case(name)
    batch, stored = batch_of(model, rows), io.BytesIO()
    torch.save(model, stored)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)]
    replica = model._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica
    for weight in model.parameters():
        weight.data.zero_()
    for same in copies:
        assert_step(same, batch, expected)


@pytest.mark.parametrize("name", KINDS)
def test_a_batch_is_right_or_refused_in_a_model_that_is_not_prepared(name):
    model, rows, expected = case(name)
    loader = torch.utils.data.DataLoader([batch_of(model, rows)], batch_size=None, num_workers=1)
    if name == "llama":
        assert_step(tiny(name), next(iter(loader)), expected)
    else:
        with pytest.raises(hp.IsolationError, match=r"hp.prepare"):
            tiny(name)(**next(iter(loader)))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_with_another_batch_before_the_backward_pass(name, reentrant):
    model, rows, (loss, grads) = case(name)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    found = model(**batch_of(model, rows)).loss
    model(**batch_of(model, rows.select([5, 1, 3])))
    found.backward()
    torch.testing.assert_close((found.item(), gradients(model)), (loss, grads), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "bloom"])
@pytest.mark.parametrize("prepared_first", [True, False])
def test_lora(name, prepared_first):
    from peft import LoraConfig, get_peft_model

    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False))

    model = adapted(hp.prepare(tiny(name)) if prepared_first else tiny(name))
    assert_step(model, batch_of(model, examples()), one_by_one(adapted(tiny(name)), examples(), True)[1:])


def test_prompt_tuning_is_refused():
    from peft import PromptTuningConfig, get_peft_model

    with pytest.raises(hp.IsolationError, match="only the first example"):
        hp.PackedCollator(get_peft_model(tiny("llama"), PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)))


@pytest.mark.parametrize(
    ("name", "fullgraph"), [*((name, False) for name in KINDS), ("llama", True), ("modernbert", True)]
)
def test_compiled(name, fullgraph):
    torch.compiler.reset()
    model, rows, expected = case(name)
    batch = batch_of(model, rows)
    assert_step(torch.compile(model, backend="aot_eager", fullgraph=fullgraph), batch, expected)


def test_layers_compiled_by_themselves():
    torch.compiler.reset()
    model, rows, expected = case("llama")
    for layer in model.model.layers:
        layer.compile(backend="eager", fullgraph=True)
    assert_step(model, batch_of(model, rows), expected)


def test_accelerates_mixed_precision_comes_on_and_off():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    model, rows, expected = case("lfm2")
    batch = batch_of(model, rows)
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerator = Accelerator(mixed_precision="bf16", cpu=True)
        assert accelerator.prepare(model)(**batch).loss.item() == pytest.approx(expected[0], rel=0.02)
        assert_step(accelerator.unwrap_model(model, keep_fp32_wrapper=False), batch, expected)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("name", ["llama", "mamba2", "bloom"])
def test_packs_are_noticed_with_the_cache_on_and_with_a_padding_mask(name):
    model, rows, expected = case(name)
    packs = list(rows.pack(40))
    fills = {"input_ids": 0, "labels": -100, "position_ids": 0}
    batch = {n: torch.tensor([p[n] + [fill] * (40 - len(p[n])) for p in packs]) for n, fill in fills.items()}
    assert_step(hp.prepare(model), batch | {"attention_mask": (batch["input_ids"] > 0).long()}, expected)


def test_a_program_may_embed_the_ids_by_itself():
    model, rows, expected = case("modernbert")
    batch = batch_of(model, rows)
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids").as_subclass(torch.Tensor))
    assert_step(model, batch, expected)


def test_attention_weights_can_be_asked_for():
    model = tiny("llama", "eager")
    batch = hp.PackedCollator(model)([{"input_ids": [5, 6, 7], "seq_lengths": [1, 2]}])
    weights = model(**batch, output_attentions=True).attentions[0][0, 0]
    assert (weights > 0).tolist() == [[True, False, False], [False, True, False], [False, True, True]]


def test_an_attention_function_that_gets_no_mask():
    def plain(module, query, key, value, mask, **options):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2), None

    transformers.AttentionInterface.register("maskless", plain)
    model, rows, expected = case("llama")
    model.set_attn_implementation("maskless")
    assert_step(model, batch_of(model, rows), expected)


def test_context_parallelism_is_refused():
    from accelerate.big_modeling import _attach_context_parallel_hooks

    model, rows, _ = case("llama")
    batch = batch_of(model, rows)
    _attach_context_parallel_hooks(model)
    with pytest.raises(hp.IsolationError, match="Context parallelism"):
        model(**batch)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("name", [*KINDS, "gemma3_text", "gpt_oss", "roberta", "bart"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_no_tensor_grows_faster_than_the_pack(name, attention):
    model, sizes = tiny(name, attention), []
    for repeats in (20, 80):
        lengths = [5, 9, 3, 12, 7] * repeats
        row = {"input_ids": [7] * sum(lengths), "labels": [8] * sum(lengths), "seq_lengths": lengths}
        collate = hp.PackedCollator(model)
        with LargestTensor() as largest:
            model(**collate([row | {"target_seq_lengths": lengths} if name in PAIRED else row])).loss.backward()
        sizes.append(largest.size)
    assert sizes[1] <= 4.2 * sizes[0]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": torch.tensor(0)}])
def test_a_pack_with_no_trained_token(name, extra):
    model = tiny(name)
    row = {"input_ids": [5, 6, 7, 8, 9], "labels": [-100] * 5, "seq_lengths": [3, 2]}
    batch = hp.PackedCollator(model)([row | {"target_seq_lengths": [3, 2]} if name in PAIRED else row])
    loss, grads = packed_step(model, batch | extra)
    assert loss == 0 and not grads.any()


SHARDED = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from models import examples, one_by_one, tiny

    results, mesh = {}, init_device_mesh("cpu", (2,))
    for name in ["llama", "qwen3_5_text", "bloom", "t5"]:
        # One rank has a single example, and the other six.
        rows = examples(labels="target" if name == "t5" else "tokens")
        shares = [rows.select([0]), rows.select(range(1, 7))]
        expected = sum(one_by_one(tiny(name), share, name != "t5")[2] for share in shares) / 2
        packs = list(shares[rank].pack(128, max_target_length=128 if name == "t5" else None))
        for way in ["ddp", "fsdp"]:
            model = wrapped = tiny(name)
            model.activation_checkpointing_enable({"use_reentrant": way == "ddp"})
            if way == "ddp":
                wrapped = torch.nn.parallel.DistributedDataParallel(model)
            else:  # each linear layer by itself, so that every call is a collective, as under ZeRO-3
                for part, module in model.named_modules():
                    if isinstance(module, torch.nn.Linear) and part != "lm_head":
                        fully_shard(module, mesh=mesh)
                fully_shard(model, mesh=mesh)
            wrapped(**hp.PackedCollator(wrapped)(packs)).loss.backward()
            grads = [p.grad if way == "ddp" else p.grad.full_tensor() for p in model.parameters()]
            results[f"{name} {way}"] = (torch.cat([grad.flatten() for grad in grads]) - expected).abs().max().item()
"""


def test_ddp_and_fsdp_on_ranks_with_different_numbers_of_examples():
    for errors in on_ranks(SHARDED):
        assert len(errors) == 8 and all(error < 1e-4 for error in errors.values()), errors
