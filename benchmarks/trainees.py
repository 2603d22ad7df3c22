"""Random models, encoded chats, and the time and memory of training, for the training benchmarks."""

import argparse
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from common import SMOL, load_chats
from datasets import Dataset
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, PreTrainedModel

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
    return sized_model(args.model, args.hidden_size, args.layers, args.attention, DTYPE)


def sized_model(
    name: str, hidden_size: int, layers: int, attention: str, dtype: torch.dtype, head_size: int = 64, **changes: Any
) -> PreTrainedModel:
    """Its weights are the same for any `attention`. `changes` go to its config."""
    heads = hidden_size // head_size
    sizes = {"hidden_size": hidden_size, "intermediate_size": 3 * hidden_size, "head_dim": head_size}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": heads}
    if name == "qwen3_5_text":
        sizes |= {f"linear_num_{kind}_heads": heads for kind in ("key", "value")}
        sizes |= {f"linear_{kind}_head_dim": head_size for kind in ("key", "value")}
    config = AutoConfig.for_model(name, **{"vocab_size": VOCABULARY, "use_cache": False} | sizes | changes)
    head = AutoModelForMaskedLM if name == "modernbert" else AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return head.from_config(config, attn_implementation=attention, dtype=dtype)


def small_ids(row: Mapping[str, Any]) -> dict[str, list[int]]:
    names = ("input_ids", "labels")
    return {name: [token % VOCABULARY if token >= 0 else token for token in row[name]] for name in names}


def encoded_chats(places: list[str] | None, count: int) -> Dataset:
    """A random sample of the chats that have at most 1,024 tokens."""
    encoded = hp.encode(load_chats(places).shuffle(seed=0), hp.ChatTemplate(SMOL, max_length=1024))
    return encoded.filter(lambda row: not row["drop_reason"]).select(range(count)).map(small_ids)


def on_device(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timing(seconds: Counter[str], name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the time of each call added to `seconds[name]`."""

    def timed(*arguments: Any) -> Any:
        start, result = now(), function(*arguments)
        seconds[name] += now() - start
        return result

    return timed


class Peak:
    megabytes = 0.0


@contextmanager
def watching_memory() -> Iterator[Peak]:
    """The most that torch holds meanwhile, beyond what it held before. On a CPU, watching costs time."""
    peak = Peak()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield peak
        peak.megabytes = (torch.cuda.max_memory_allocated() - before) / 2**20
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        yield peak
    changes = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]).cumsum(0)
    peak.megabytes = int(held.max()) / 2**20


def peak_megabytes(action: Callable[[], object]) -> float:
    with watching_memory() as peak:
        action()
    return peak.megabytes


def in_groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def from_sharegpt(row: dict[str, Any]) -> dict[str, Any]:
    roles = {"human": "user", "gpt": "assistant", "system": "system"}
    parts = {"prompt": row["conversations"], "chosen": [row["chosen"]], "rejected": [row["rejected"]]}
    return {name: [{"role": roles[m["from"]], "content": m["value"]} for m in part] for name, part in parts.items()}
