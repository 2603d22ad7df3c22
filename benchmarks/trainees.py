"""Random models and encoded chats for the training benchmarks."""

import argparse
from collections.abc import Callable, Mapping
from typing import Any

import torch
from common import SMOL, load_chats
from datasets import Dataset
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

import hf_packing as hp

#: With a tokenizer's whole vocabulary, a model this small would spend its time in the output layer.
VOCABULARY = 512
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def add_model_options(options: argparse.ArgumentParser) -> None:
    options.add_argument("--model", default="llama", help="llama or qwen3_5_text")
    options.add_argument("--hidden-size", type=int, default=512)
    options.add_argument("--layers", type=int, default=2)
    options.add_argument("--attention", default="sdpa", help="sdpa, eager or flash_attention_2")


def random_model(args: argparse.Namespace) -> PreTrainedModel:
    heads = args.hidden_size // 64
    sizes = {"hidden_size": args.hidden_size, "intermediate_size": 3 * args.hidden_size, "head_dim": 64}
    sizes |= {"num_hidden_layers": args.layers, "num_attention_heads": heads, "num_key_value_heads": heads}
    if args.model == "qwen3_5_text":
        sizes |= {f"linear_num_{kind}_heads": heads for kind in ("key", "value")}
        sizes |= {f"linear_{kind}_head_dim": 64 for kind in ("key", "value")}
    config = AutoConfig.for_model(args.model, vocab_size=VOCABULARY, use_cache=False, **sizes)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=args.attention, dtype=DTYPE).to(DEVICE)


def small_ids(row: Mapping[str, Any]) -> dict[str, list[int]]:
    names = ("input_ids", "labels")
    return {name: [token % VOCABULARY if token >= 0 else token for token in row[name]] for name in names}


def encoded_chats(places: list[str] | None, count: int) -> Dataset:
    """A random sample of the chats that have at most 1,024 tokens."""
    encoded = hp.encode(load_chats(places).shuffle(seed=0), hp.ChatTemplate(SMOL, max_length=1024))
    return encoded.filter(lambda row: not row["drop_reason"]).select(range(count)).map(small_ids)


def on_device(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}


def peak_megabytes(action: Callable[[], object]) -> float:
    """The most that torch holds meanwhile, beyond what it held before."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        action()
    changes = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]).cumsum(0)
    return int(held.max()) / 2**20


def in_groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def from_sharegpt(row: dict[str, Any]) -> dict[str, Any]:
    roles = {"human": "user", "gpt": "assistant", "system": "system"}
    parts = {"prompt": row["conversations"], "chosen": [row["chosen"]], "rejected": [row["rejected"]]}
    return {name: [{"role": roles[m["from"]], "content": m["value"]} for m in part] for name, part in parts.items()}
