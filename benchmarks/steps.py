"""What dividing each step afresh saves TRL's GRPO and SFT, through `train()`, with the final weights compared.

The trainers have their defaults, but for the sizes below, the learning rate and the precision of the device.
"""

import random
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import trl
from common import SMOL, load_chats, parser, print_table
from datasets import Dataset
from peft import LoraConfig
from trainees import DEVICE, VOCABULARY, add_model_options, encoded_chats, now, peak_megabytes, random_model, timing
from transformers import AutoTokenizer, PrinterCallback, Trainer, TrainerCallback

import hf_packing as hp
from hf_packing.planning.prefixes import distinct_tokens
from hf_packing.training.steps.step import Steps

CASES = ("dialogues", "dropout", "questions", "sft")
options = parser(__doc__)
options.add_argument("--cases", nargs="*", default=CASES, choices=CASES)
options.add_argument("--dialogues", nargs="*", help="chats of several turns, as GRPO's prompts: files or Hub names")
options.add_argument("--questions", nargs="*", help="chats of one turn, as GRPO's prompts")
options.add_argument("--chats", nargs="*", help="for SFT")
options.add_argument("--max-completion-length", type=int, default=trl.GRPOConfig.max_completion_length)
options.add_argument("--steps", type=int, default=3)
add_model_options(options)
args = options.parse_args()
tokenizer = AutoTokenizer.from_pretrained(SMOL)
SETTINGS = {"bf16": DEVICE == "cuda", "use_cpu": DEVICE == "cpu", "learning_rate": 1e-4, "max_steps": args.steps}
SETTINGS |= {"gradient_accumulation_steps": 8, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}


class Run(TrainerCallback):
    """Trains. The time of the passes has all that lies between generating and the optimizer, planning too."""

    def __init__(self, trainer: Trainer) -> None:
        self.seconds: Counter[str] = Counter()
        self.passes: list[int] = []
        #: The tokens of GRPO's steps, with each prefix counted once. No division computes fewer.
        self.distinct = 0
        weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        before = torch.cat([weight.detach().flatten().float().cpu() for weight in weights])
        trainer.model.get_input_embeddings().register_forward_pre_hook(self.count)
        trainer.add_callback(self), trainer.remove_callback(PrinterCallback)
        if isinstance(trainer, trl.GRPOTrainer):
            generate = partial(self.counting_distinct, trainer._generate_and_score_completions)
            trainer._generate_and_score_completions = timing(self.seconds, "generating", generate)
        with mock.patch.object(Steps, "_divide", timing(self.seconds, "planning", Steps._divide)):
            timing(self.seconds, "all", trainer.train)()
        self.seconds["passes"] -= self.seconds["generating"]
        self.change = torch.cat([weight.detach().flatten().float().cpu() for weight in weights]) - before

    def counting_distinct(self, generate: Callable[..., Any], prompts: Any) -> Any:
        batch = generate(prompts)
        ids, mask = (torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask"))
        self.distinct += distinct_tokens([row[real > 0].cpu().numpy() for row, real in zip(ids, mask, strict=True)])
        return batch

    def count(self, module: torch.nn.Module, ids: tuple[torch.Tensor]) -> None:
        self.passes += [ids[0].numel()] if torch.is_grad_enabled() else []

    def on_step_begin(self, *arguments: Any, **keywords: Any) -> None:
        self.seconds["passes"] -= now()

    def on_pre_optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        self.seconds["passes"] += now()

    def distance(self, other: "Run") -> str:
        return f"{float((self.change - other.change).norm() / other.change.norm()):.0e}"


def grpo(places: list[str] | None, dropout: float | None, noise_seed: int = 0) -> Trainer:
    """8 prompts of 8 completions in a step. A random model never stops, so each ends where a real answer does."""
    rng, model = random.Random(0), random_model(args)
    chats = rng.sample(list(load_chats(places)["messages"]), 400)
    lengths = [len(tokenizer(chat[-1]["content"]).input_ids) for chat in chats]
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0] % VOCABULARY)
    generate, model.generation_config.use_cache = model.generate, True  # as in a released model

    def generate_to_lengths(input_ids: torch.Tensor, **keywords: Any) -> torch.Tensor:
        ends = input_ids.shape[1] + torch.tensor(rng.choices(lengths, k=len(input_ids)), device=DEVICE)

        def stop_there(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            scores[:, tokenizer.eos_token_id] = torch.where(ids.shape[1] >= ends, 1e4, -1e4)
            return scores

        torch.manual_seed(seed := rng.randrange(2**31))  # so that what dropout has drawn does not change the samples
        generated = generate(input_ids=input_ids, logits_processor=[stop_there], **keywords)
        torch.manual_seed(seed + noise_seed)
        return generated

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(len(ids) % 7) for ids in completion_ids]

    model.generate = generate_to_lengths
    lora = None if dropout is None else LoraConfig("CAUSAL_LM", target_modules="all-linear", lora_dropout=dropout)
    sizes = {
        "per_device_train_batch_size": 8,
        "num_generations": 8,
        "max_completion_length": args.max_completion_length,
    }
    arguments = trl.GRPOConfig(tempfile.mkdtemp(), **sizes, **SETTINGS)
    prompts = Dataset.from_list([{"prompt": chat[:-1]} for chat in chats])
    return trl.GRPOTrainer(model, reward, arguments, prompts, processing_class=tokenizer, peft_config=lora)


def sft(rows: Dataset, **changes: Any) -> Trainer:
    arguments = trl.SFTConfig(tempfile.mkdtemp(), per_device_train_batch_size=4, **SETTINGS | changes)
    return trl.SFTTrainer(random_model(args), arguments, train_dataset=rows, processing_class=tokenizer)


def compare(name: str, make: Callable[..., Trainer], has_noise: bool = False) -> list[object]:
    before, after = Run(make()), Run(hp.prepare(make()))
    distance = after.distance(before)
    distance += f" (TRL with other noise: {Run(make(noise_seed=1)).distance(before)})" if has_noise else ""

    def figure(first: float, second: float) -> str:
        return f"{round(first, 1):,} to {round(second, 1):,} ({first / second:.2f}x)"

    counts = [figure(total(before.passes), total(after.passes)) for total in (len, sum)]
    counts.append(after.distinct or "")
    times = [figure(before.seconds[part], after.seconds[part]) for part in ("passes", "all")]
    return [name, *counts, *times, f"{after.seconds['planning'] / after.seconds['passes']:.2%}", distance]


table, memory = [], []
for case, name, make in [
    ("dialogues", "GRPO, dialogues", partial(grpo, args.dialogues, None)),
    ("dropout", "the same, with LoRA and dropout", partial(grpo, args.dialogues, 0.05)),
    ("questions", "GRPO, single questions", partial(grpo, args.questions, None)),
]:
    table += [compare(name, make, has_noise=case == "dropout")] if case in args.cases else []
if "sft" in args.cases:
    steps = 4 * args.steps  # they are short
    chats = encoded_chats(args.chats, 32 * steps).select_columns(["input_ids", "labels"])
    table.append(compare("SFT, batches of 4", partial(sft, chats, max_steps=steps)))
    for is_on in (True, False):
        trainers = (change(sft(chats, activation_checkpointing=is_on)) for change in (lambda same: same, hp.prepare))
        memory.append(["on" if is_on else "off", *(round(peak_megabytes(partial(Run, each))) for each in trainers)])
header = [
    "Case",
    "Passes",
    "Their tokens",
    "Distinct",
    "Their seconds",
    "Seconds of the run",
    "Planning, of the passes' time",
]
print_table([*header, "The weights' change differs by"], table)
if memory:
    print_table(["SFT's checkpointing", "Peak MB", "Prepared"], memory)
