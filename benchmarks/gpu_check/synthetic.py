"""Seeded rows of random tokens, with uneven lengths and shared prompts, and a tokenizer that spells them."""

import math
import random
from statistics import median
from typing import NamedTuple

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gpu_check.sizes import WARM_UP_STEPS, Workload

PAD, END, FIRST_WORD = 0, 1, 2


class Prompt(NamedTuple):
    ids: list[int]
    completions: list[list[int]]


def tokenizer_for(vocabulary: int) -> PreTrainedTokenizerFast:
    words = {"<pad>": PAD, "<end>": END} | {f"w{token}": token for token in range(FIRST_WORD, vocabulary)}
    backend = Tokenizer(models.WordLevel(words, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")


def spelled(ids: list[int]) -> str:
    return "".join(f" w{token}" for token in ids)


def words(rng: random.Random, count: int, vocabulary: int) -> list[int]:
    return rng.choices(range(FIRST_WORD, vocabulary), k=count)


def prompts_for(workload: Workload, trainer: str) -> list[Prompt]:
    """For all steps of a run. Lengths are log-normal, and cut at three times their median."""
    rng, each = random.Random(0), {"SFT": 1, "DPO": 2, "GRPO": workload.sequences_in_batch}[trainer]

    def text(middle: int) -> list[int]:
        length = min(math.ceil(rng.lognormvariate(math.log(middle), 0.6)), 3 * middle)
        return words(rng, length, workload.vocabulary)

    system = words(rng, _system_length(workload), workload.vocabulary)
    sequences = (WARM_UP_STEPS + workload.timed_steps) * workload.batches_in_step * workload.sequences_in_batch
    return [
        Prompt(system + text(workload.prompt - len(system)), [text(workload.completion) for _ in range(each)])
        for _ in range(sequences // each)
    ]


def described(workload: Workload) -> str:
    def spread(lengths: list[int]) -> str:
        return f"{min(lengths):,} to {max(lengths):,} tokens (median {median(lengths):,.0f})"

    prompts = [prompt for trainer in ("SFT", "DPO", "GRPO") for prompt in prompts_for(workload, trainer)]
    return (
        f"The data is synthetic: prompts of {spread([len(prompt.ids) for prompt in prompts])}, whose first "
        f"{_system_length(workload)} are the same in all, and completions of "
        f"{spread([len(ids) for prompt in prompts for ids in prompt.completions])}. A prompt has one completion in "
        f"SFT, two in DPO and {workload.sequences_in_batch} in GRPO."
    )


def _system_length(workload: Workload) -> int:
    return workload.prompt // 10
