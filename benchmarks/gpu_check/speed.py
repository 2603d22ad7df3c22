"""The time and the memory of TRL's trainers, through `train()`: as they are, padding-free, and prepared."""

import copy
import tempfile
from collections import Counter
from contextlib import ExitStack
from statistics import median
from typing import Any

import torch
from datasets import Dataset
from trainees import DEVICE, now, sized_model, timing, watching_memory
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import hf_packing as hp
from gpu_check.machine import HALF
from gpu_check.sizes import WARM_UP_STEPS, Workload
from gpu_check.synthetic import END, PAD, prompts_for, spelled, tokenizer_for

_SAMPLED_OF_EACH_WEIGHT = 2048


def measure(attention: str, name: str, way: str, workload: Workload) -> dict[str, Any]:
    """`name` is "SFT", "DPO" or "GRPO", and `way` is "padded", "padding-free" or "prepared"."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as watching:
        trainer = _trainer(attention, name, way, workload, folder)
        meter = _Meter(trainer, watching)
        (hp.prepare(trainer) if way == "prepared" else trainer).train()
    seconds = median(meter.steps[WARM_UP_STEPS:])  # a kernel may still be compiled for a new shape
    return {"seconds": seconds, "megabytes": meter.peak.megabytes, "gradients": meter.gradients}


class _Meter(TrainerCallback):
    """A step's time runs from the end of the one before, so it includes what a collator plans."""

    def __init__(self, trainer: Trainer, watching: ExitStack) -> None:
        self.seconds: Counter[str] = Counter()
        self.steps: list[float] = []
        self.model, self.watching, self.start = trainer.model, watching, now()
        trainer.add_callback(self), trainer.remove_callback(PrinterCallback)
        if isinstance(trainer, GRPOTrainer):
            generate = trainer._generate_and_score_completions
            trainer._generate_and_score_completions = timing(self.seconds, "generating", generate)

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: Any, **keywords: Any) -> None:
        if state.global_step == WARM_UP_STEPS - 1:
            self.watching.close()
            gradients = [weight.grad.flatten() for weight in self.model.parameters()]
            # An odd stride does not stay in one column.
            self.gradients = torch.cat(
                [each[:: len(each) // _SAMPLED_OF_EACH_WEIGHT | 1] for each in gradients]
            ).tolist()

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **keywords: Any) -> None:
        self.steps.append(now() - self.start - self.seconds.pop("generating", 0))
        if state.global_step == WARM_UP_STEPS - 1:
            self.peak = self.watching.enter_context(watching_memory())
        self.start = now()


def _trainer(attention: str, name: str, way: str, workload: Workload, folder: str) -> Trainer:
    """With TRL's defaults, activation checkpointing among them, but for the sizes and the optimizer."""
    is_scaled = torch.float16 == HALF  # which needs weights in float32
    sizes = {"vocab_size": workload.vocabulary, "num_key_value_heads": workload.hidden_size // workload.head_size // 4}
    sizes |= {"head_size": workload.head_size, "pad_token_id": PAD, "bos_token_id": None, "eos_token_id": END}
    dtype = torch.float32 if is_scaled else HALF
    model = sized_model("llama", workload.hidden_size, workload.layers, attention, dtype, **sizes)
    settings = {"output_dir": folder, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    settings |= {"use_cpu": DEVICE == "cpu", "bf16": not is_scaled, "fp16": is_scaled}
    # The weights stay as they are and nothing is clipped, so every way must find the same gradients.
    settings |= {"optim": "sgd", "learning_rate": 0.0, "max_grad_norm": 1e9}
    settings |= {"max_steps": WARM_UP_STEPS + workload.timed_steps}
    settings |= {"gradient_accumulation_steps": workload.batches_in_step}
    settings |= {"per_device_train_batch_size": workload.sequences_in_batch // (2 if name == "DPO" else 1)}
    settings |= {"padding_free": True} if way == "padding-free" else {}
    trainer = {"SFT": _sft, "DPO": _dpo, "GRPO": _grpo}[name](model, workload, settings)
    if (scaler := trainer.accelerator.scaler) is not None:  # or the first steps overflow
        scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})
    return trainer


def _sft(model: torch.nn.Module, workload: Workload, settings: dict[str, Any]) -> Trainer:
    prompts, tokenizer = prompts_for(workload, "SFT"), tokenizer_for(workload.vocabulary)
    rows = Dataset.from_list([{"prompt": spelled(ids), "completion": spelled(one)} for ids, (one,) in prompts])
    return SFTTrainer(model, SFTConfig(max_length=None, **settings), train_dataset=rows, processing_class=tokenizer)


def _dpo(model: torch.nn.Module, workload: Workload, settings: dict[str, Any]) -> Trainer:
    pairs = [map(spelled, (ids, *completions)) for ids, completions in prompts_for(workload, "DPO")]
    rows = Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs])
    arguments, tokenizer = DPOConfig(max_length=None, **settings), tokenizer_for(workload.vocabulary)
    return DPOTrainer(model, copy.deepcopy(model), arguments, train_dataset=rows, processing_class=tokenizer)


def _grpo(model: torch.nn.Module, workload: Workload, settings: dict[str, Any]) -> Trainer:
    """Nothing is generated: each prompt has its completions already."""
    known = {spelled(prompt.ids): prompt for prompt in prompts_for(workload, "GRPO")}
    group = workload.sequences_in_batch

    def complete(prompts: list[str], trainer: Trainer) -> dict[str, Any]:
        completions = [[*known[text].completions[place % group], END] for place, text in enumerate(prompts)]
        return {"prompt_ids": [known[text].ids for text in prompts], "completion_ids": completions, "logprobs": None}

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(sum(ids) % 7) for ids in completion_ids]

    arguments = GRPOConfig(num_generations=group, max_completion_length=3 * workload.completion + 1, **settings)
    rows, tokenizer = Dataset.from_dict({"prompt": list(known)}), tokenizer_for(workload.vocabulary)
    return GRPOTrainer(model, reward, arguments, rows, processing_class=tokenizer, rollout_func=complete)
