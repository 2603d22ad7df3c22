"""Fine-tunes a real model with and without this library, on the same examples in each step, and plots the losses.

Every run is one of TRL's trainers with the same settings, in a process of its own.
"""

import argparse
import json
import platform
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trl
from common import SMOL, generated_text, in_new_process, load_chats, parser, print_table
from datasets import Dataset, concatenate_datasets
from matplotlib.figure import Figure
from trainees import DEVICE, from_sharegpt
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

import hf_packing as hp

LONGEST = 1024
OURS = "hf_packing"
#: The first way of each task is the one that the others are compared with.
WAYS = {"SFT": ("padded", "TRL's packing", OURS), "DPO": ("TRL", OURS)}
STYLES = {
    "padded": {"color": "#999999", "linewidth": 5},
    "TRL": {"color": "#999999", "linewidth": 5},
    "TRL's packing": {"color": "#e69f00", "linewidth": 2.5},
    OURS: {"color": "#0060b0", "linewidth": 1, "marker": "o", "markersize": 3},
}
Curve = dict[str, list[float]]


class Recorder(TrainerCallback):
    """Each step's loss, and the seconds from the start of training to its end."""

    def __init__(self) -> None:
        self.curve: Curve = {"loss": [], "seconds": []}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.curve["loss"].append(logs["loss"])
            self.curve["seconds"].append(time.perf_counter() - self.start)


def load_model(name: str, args: argparse.Namespace) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation=args.attention)


def sft_trainer(way: str, args: argparse.Namespace, settings: dict[str, Any]) -> trl.SFTTrainer:
    """All three get the same ids and labels. Packed, the chats of a step make one pack."""
    template = hp.ChatTemplate(SMOL, max_length=LONGEST)
    encoded = load_chats(args.chats).shuffle(seed=0).encode(template).filter(lambda row: not row["drop_reason"])
    rows = Dataset.from_dict(encoded.select_columns(["input_ids", "labels"])[: args.steps * args.batch])
    steps = [rows.select(range(start, start + args.batch)) for start in range(0, len(rows), args.batch)]
    if way != "padded":
        pack = hp.pack if way == OURS else trl.pack_dataset
        rows = concatenate_datasets([pack(step, args.batch * LONGEST) for step in steps])
        assert len(rows) == args.steps
    config = trl.SFTConfig(
        per_device_train_batch_size=args.batch if way == "padded" else 1,
        padding_free=way == "TRL's packing",
        max_length=None,
        learning_rate=2e-4,
        **settings,
    )
    model = load_model(args.model, args)
    collator = hp.PackedCollator(model) if way == OURS else None
    return trl.SFTTrainer(model, config, collator, rows, processing_class=template.tokenizer)


def dpo_trainer(args: argparse.Namespace, settings: dict[str, Any]) -> trl.DPOTrainer:
    rng = random.Random(0)
    if args.pairs:
        pairs = list(map(from_sharegpt, hp.load_rows(args.pairs)))
    else:
        sizes = {"prompt": 150, "chosen": 60, "rejected": 60}
        pairs = [{name: f" {generated_text(rng, size)}" for name, size in sizes.items()} for _ in range(1000)]
    rng.shuffle(pairs)
    config = trl.DPOConfig(per_device_train_batch_size=args.pairs_batch, learning_rate=5e-6, **settings)
    models = [load_model(SMOL, args) for _ in ("policy", "reference")]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    return trl.DPOTrainer(*models, config, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer)


def train(task: str, way: str, args: argparse.Namespace) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"output_dir": folder, "max_steps": args.steps, "train_sampling_strategy": "sequential"}
        settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        settings |= {"bf16": DEVICE == "cuda", "use_cpu": DEVICE == "cpu", "gradient_checkpointing": False}
        trainer = sft_trainer(way, args, settings) if task == "SFT" else dpo_trainer(args, settings)
        recorder = Recorder()
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(recorder)
        (hp.prepare(trainer) if way == OURS else trainer).train()
    return recorder.curve


def plot(curves: dict[str, dict[str, Curve]], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 2.5 * len(curves)), layout="constrained")
    rows = figure.subplots(len(curves), 2, sharey="row", squeeze=False)
    for (by_step, by_time), (task, ways) in zip(rows, curves.items(), strict=True):
        for way, curve in ways.items():
            by_step.plot(range(1, len(curve["loss"]) + 1), curve["loss"], **STYLES[way])
            by_time.plot(curve["seconds"], curve["loss"], label=f"{way}: {curve['seconds'][-1]:.0f} s", **STYLES[way])
        by_step.set(xlabel="step", ylabel=f"{task} loss")
        by_time.set(xlabel="seconds", xlim=(0, None))
        by_time.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def compared(task: str, ways: dict[str, Curve]) -> list[list[Any]]:
    first, rows = next(iter(ways.values())), []
    for way, curve in ways.items():
        difference = np.abs(np.subtract(curve["loss"], first["loss"])).max()
        seconds = curve["seconds"][-1]
        rows.append([task, way, round(seconds), seconds / first["seconds"][-1], f"{difference:.0e}"])
    return rows


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--chats", nargs="*", help="files or Hub names")
    options.add_argument("--pairs", help="a file of ShareGPT's preference pairs")
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="for SFT; DPO starts from its Instruct")
    options.add_argument("--attention", default="sdpa", help="sdpa, eager or flash_attention_2")
    options.add_argument("--tasks", nargs="*", default=list(WAYS), choices=WAYS)
    options.add_argument("--steps", type=int, default=24)
    options.add_argument("--batch", type=int, default=8, help="chats in a step")
    options.add_argument("--pairs-batch", type=int, default=2, help="pairs in a step")
    options.add_argument("--hardware", help="its name, for the title")
    options.add_argument("--output", type=Path, default=Path("proof.png"), help="the curves go beside it, as JSON")
    args = options.parse_args()
    curves = {task: {way: in_new_process(train, task, way, args) for way in WAYS[task]} for task in args.tasks}
    args.output.with_suffix(".json").write_text(json.dumps(curves))
    hardware = args.hardware or (torch.cuda.get_device_name() if DEVICE == "cuda" else f"a CPU ({platform.machine()})")
    plot(curves, f"{args.model.split('/')[-1]} on {hardware}, with the same examples in each step", args.output)
    table = [row for task, ways in curves.items() for row in compared(task, ways)]
    print_table(["task", "way", "seconds", "time against the first", "largest difference in a step's loss"], table)
