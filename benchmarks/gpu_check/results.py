"""Whether a prepared model gives each example, in half precision, what it gets alone in float32 on the CPU."""

import random
import warnings
from collections import Counter
from functools import cache
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from torch.profiler import ProfilerActivity, profile
from trainees import DEVICE, VOCABULARY, on_device, sized_model
from transformers import PreTrainedModel

import hf_packing as hp
from gpu_check.machine import HALF
from gpu_check.synthetic import END, PAD, words

Batch = dict[str, Any]
#: On both sides of 128 tokens, where torch may change kernel, and past 1,024.
LENGTHS = (5, 17, 127, 129, 300, 1100, 77)
#: The tokens at which two examples of a tree part from a trunk, and the length of each from there.
BRANCHES = ((900, 3, 140), (150, 1, 129), (40, 20, 60))
PACK_LENGTH = 1280
WINDOW = 48
#: A result may be off by as much as half precision moves the examples alone, and as much again.
ALLOWANCE = 2
_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
_MODELS = {
    "decoder": ("qwen3", {**_LAYERS, "use_sliding_window": True, "sliding_window": WINDOW}),
    "encoder": ("modernbert", {**_LAYERS, "local_attention": 2 * WINDOW, "cls_token_id": END, "sep_token_id": END}),
    "hybrid": ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}),
}
_KERNELS = {"torch_attn::_varlen_attn": "variable-length", "aten::scaled_dot_product_attention": "sdpa"}


class Result(NamedTuple):
    loss: float
    #: For each example, by its ids.
    logits: dict[tuple[int, ...], torch.Tensor]
    gradients: torch.Tensor


def why_unusable(attention: str) -> str | None:
    """Tries a model that is not prepared, so a failure here is none of hf_packing's."""
    try:
        _alone(_model("decoder", attention), _rows("decoder", False)[4:5])
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def compare(attention: str, kind: str, layout: str, checkpointing: bool) -> dict[str, Any]:
    """`layout` is "packs", "tree" or "padded"."""
    has_prefixes = layout != "packs"
    model, rows = hp.prepare(_model(kind, attention), share_prefixes=has_prefixes or None), _rows(kind, has_prefixes)
    if layout == "padded":
        batch = hp.PaddingCollator(model.config)(rows)
    else:
        packs = Dataset.from_list(rows).pack(PACK_LENGTH * (1 + has_prefixes), share_prefixes=has_prefixes)
        batch, rows = hp.PackedCollator(model)(list(packs)), list(hp.unpack(packs))
    if checkpointing:
        model.activation_checkpointing_enable()
    batch = on_device(batch)
    expected, rounding = _references(kind, has_prefixes)
    errors = _errors(_together(model, batch, rows), expected)
    # The loss is one number, whose rounding may be near zero by chance.
    rounding = rounding | {"loss": max(rounding["loss"], torch.finfo(HALF).eps / ALLOWANCE)}
    limits = {name: ALLOWANCE * error for name, error in rounding.items()}
    is_right = all(errors[name] <= limits[name] for name in errors)
    return {"is_right": is_right, "errors": errors, "limits": limits, **_costs(model, batch)}


def _model(kind: str, attention: str) -> PreTrainedModel:
    """Its weights are large enough that it matters which tokens attention sees."""
    (name, settings), (hidden_size, head_size) = _MODELS[kind], (256, 64) if DEVICE == "cuda" else (64, 16)
    gain = 0.5 if kind == "hybrid" else 1.0  # above that, its recurrence magnifies the rounding of the gradients
    settings = settings | {"num_key_value_heads": 2, "initializer_range": gain * hidden_size**-0.5}
    settings |= {"pad_token_id": PAD, "bos_token_id": END, "eos_token_id": END}
    return sized_model(name, hidden_size, 2, attention, HALF, head_size, **settings).train()


def _rows(kind: str, has_prefixes: bool) -> list[Batch]:
    rng = random.Random(0)
    if has_prefixes:
        trunk = words(rng, BRANCHES[0][0], VOCABULARY)
        examples = [trunk[:fork] + words(rng, tail, VOCABULARY) for fork, *tails in BRANCHES for tail in tails]
    else:
        examples = [words(rng, length, VOCABULARY) for length in LENGTHS]
    every = 3 if kind == "encoder" else 1
    return [
        {
            "input_ids": ids,
            "labels": [token if place and not place % every else -100 for place, token in enumerate(ids)],
        }
        for ids in examples
    ]


@cache
def _references(kind: str, has_prefixes: bool) -> tuple[Result, dict[str, float]]:
    """The right result, and how far half precision alone moves it on the device."""
    rows = _rows(kind, has_prefixes)
    expected = _alone(_model(kind, "eager").to("cpu", torch.float32), rows)
    return expected, _errors(_alone(_model(kind, "eager"), rows), expected)


def _alone(model: PreTrainedModel, rows: list[Batch]) -> Result:
    counts, loss, logits = [sum(label != -100 for label in row["labels"]) for row in rows], 0.0, {}
    for row, count in zip(rows, counts, strict=True):
        output = model(**{name: torch.tensor([ids], device=model.device) for name, ids in row.items()})
        share = output.loss.float() * count / sum(counts)
        share.backward()
        loss += share.item()
        logits[tuple(row["input_ids"])] = output.logits[0].detach().float().cpu()
    return Result(loss, logits, _gradients(model))


def _together(model: PreTrainedModel, batch: Batch, rows: list[Batch]) -> Result:
    output, examples = model(**batch), [tuple(row["input_ids"]) for row in rows]
    output.loss.backward()
    logits = output.logits.detach()[batch["input_ids"] != PAD].float().cpu().split(list(map(len, examples)))
    return Result(output.loss.item(), dict(zip(examples, logits, strict=True)), _gradients(model))


def _gradients(model: PreTrainedModel) -> torch.Tensor:
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]).float().cpu()


def _errors(found: Result, expected: Result) -> dict[str, float]:
    """That of the logits is the worst example's, so that long examples do not hide a fault in a short one."""

    def error(mine: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return (mine - right).norm() / right.norm()

    return {
        "loss": abs(found.loss - expected.loss) / expected.loss,
        "logits": float(torch.stack([error(found.logits[ids], right) for ids, right in expected.logits.items()]).max()),
        "gradients": float(error(found.gradients, expected.gradients)),
    }


def _costs(model: PreTrainedModel, batch: Batch) -> dict[str, Any]:
    """Of a later pass, which has no trial of a kernel and compiles nothing."""
    computed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    with profile(activities=[ProfilerActivity.CPU]) as run:
        model(**batch)
    names = (event.name() for event in run.profiler.kineto_results.events())
    calls = Counter(_KERNELS[name] for name in names if name in _KERNELS)
    tokens = (sum(computed), batch["input_ids"].numel())
    return {"tokens": tokens, "calls": dict(calls), "waits": _waits(model, batch) if DEVICE == "cuda" else None}


def _waits(model: PreTrainedModel, batch: Batch) -> int:
    """How often the host waits for the device, forward and backward, as far as torch notices."""
    with warnings.catch_warnings(record=True, action="always") as heard:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(**batch).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in heard)
