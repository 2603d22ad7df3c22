"""How much more the slowest rank computes than the mean one: in `train()` on two ranks, and in a plan for more."""

import os
import subprocess
import sys
import tempfile
from collections import Counter

import numpy as np
import torch
import trl
from common import SMOL, load_lengths, parser, print_table, timed
from datasets import Dataset
from trainees import add_model_options, encoded_chats, random_model
from transformers import AutoTokenizer, PrinterCallback

import hf_packing as hp
from hf_packing.planning.step_costs import Form, Item
from hf_packing.planning.steps import plan_step

options = parser(__doc__)
options.add_argument("--chats", nargs="*", help="files or Hub names")
options.add_argument("--lengths", help="a JSON file of lengths or a histogram, for further plans")
options.add_argument("--steps", type=int, default=8)
add_model_options(options)
options.set_defaults(hidden_size=64)
args = options.parse_args()
BATCH = 4


def slowest(tokens: np.ndarray) -> str:
    """From (steps, ranks). A step lasts as long as its slowest rank."""
    return f"{tokens.max(axis=1).sum() / tokens.mean(axis=1).sum():.3f}"


def train(chats: Dataset, accumulation: int, is_prepared: bool) -> tuple[np.ndarray, torch.Tensor]:
    settings = {"bf16": False, "use_cpu": True, "ddp_backend": "gloo", "report_to": "none", "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": accumulation}
    arguments = trl.SFTConfig(tempfile.mkdtemp(), max_steps=args.steps, save_strategy="no", **settings)
    model, tokens = random_model(args).float().cpu(), Counter[int]()
    trainer = trl.SFTTrainer(
        model, arguments, train_dataset=chats, processing_class=AutoTokenizer.from_pretrained(SMOL)
    )
    trainer.remove_callback(PrinterCallback)
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: tokens.update({trainer.state.global_step: ids[0].numel() * torch.is_grad_enabled()})
    )
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    (hp.prepare(trainer) if is_prepared else trainer).train()
    of_ranks = trainer.accelerator.gather(torch.tensor([[tokens[step] for step in range(args.steps)]]))
    return of_ranks.T.numpy(), torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before


def plan(name: str, rows: list[np.ndarray], ranks: int, accumulation: int) -> list[object]:
    rng, in_turn, planned, seconds = np.random.default_rng(0), [], [], 0.0
    for _ in range(args.steps):
        step = [rows[number] for number in rng.choice(len(rows), ranks * accumulation * BATCH, replace=False)]
        widths = np.array(list(map(len, step))).reshape(ranks, accumulation, BATCH).max(axis=2)
        items, limit = [Item([ids]) for ids in step], BATCH * widths.max()
        taken, made = timed(lambda items=items, limit=limit: plan_step(items, ranks, limit, Form.SKIPS_PADDING))
        in_turn.append(widths.sum(axis=1)), planned.append(made.costs.sum(axis=1))
        seconds += taken / args.steps
    return [name, ranks, accumulation, slowest(np.array(in_turn)), slowest(np.array(planned)), round(1000 * seconds)]


if "RANK" in os.environ:
    chats, table = encoded_chats(args.chats, 2 * 4 * BATCH * args.steps).select_columns(["input_ids", "labels"]), []
    for accumulation in (1, 4):
        (before, expected), (after, found) = (train(chats, accumulation, is_prepared) for is_prepared in (False, True))
        table.append(
            [accumulation, slowest(before), slowest(after), f"{(found - expected).norm() / expected.norm():.0e}"]
        )
    if os.environ["RANK"] == "0":
        print_table(["2 real ranks: accumulation", "TRL", "Prepared", "The weights' change differs by"], table)
    torch.distributed.destroy_process_group()
else:
    subprocess.run([sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *sys.argv], check=True)
    name, lengths, _ = load_lengths(args.lengths)
    sources = {"chats": list(map(np.array, encoded_chats(args.chats, 4096)["input_ids"]))}
    sources[name] = [np.random.default_rng(n).integers(50_000, size=length) for n, length in enumerate(lengths[:8192])]
    table = [plan(name, rows, 64, accumulation) for name, rows in sources.items() for accumulation in (1, 2, 8)]
    print_table(["Plan", "Ranks", "Accumulation", "Padded batches in turn", "Planned", "Milliseconds a step"], table)
