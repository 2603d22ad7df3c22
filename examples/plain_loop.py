"""A loop in plain PyTorch, on one process or under `torchrun`, with accumulation and resume."""

import argparse
import atexit
import json
import os
from pathlib import Path

import torch
from torch import distributed
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

import hf_packing as hp

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--chats", required=True)
parser.add_argument("--output_dir", type=Path, required=True)
parser.add_argument("--batch_size", type=int, default=64, help="the chats of one step, on all ranks together")
parser.add_argument("--max_tokens", type=int, default=4096, help="the most that one pass computes")
parser.add_argument("--max_steps", type=int, default=100)
parser.add_argument("--save_steps", type=int, default=50)
parser.add_argument("--learning_rate", type=float, default=1e-4)
parser.add_argument("--resume", type=Path, help="a checkpoint, from any number of ranks")
options = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))))
if "RANK" in os.environ and not distributed.is_initialized():
    distributed.init_process_group()
    atexit.register(distributed.destroy_process_group)
rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)

template = hp.ChatTemplate(options.model)
rows = hp.load_rows(options.chats).encode(template)
model = AutoModelForCausalLM.from_pretrained(options.resume or options.model, dtype="float32").to(device).train()
loader = hp.StepLoader(rows, hp.PackedCollator(model), options.batch_size, options.max_tokens)
wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
schedule = get_linear_schedule_with_warmup(optimizer, options.max_steps // 10, options.max_steps)

if options.resume:
    saved = torch.load(options.resume / "optimizer.pt", map_location="cpu", weights_only=True)
    optimizer.load_state_dict(saved["optimizer"])
    schedule.load_state_dict(saved["schedule"])
    loader.load_state_dict(json.loads((options.resume / "loader.json").read_text()))


def save(folder: Path) -> None:
    model.save_pretrained(folder)
    torch.save({"optimizer": optimizer.state_dict(), "schedule": schedule.state_dict()}, folder / "optimizer.pt")
    (folder / "loader.json").write_text(json.dumps(loader.state_dict()))


done = schedule.last_epoch
while done < options.max_steps:
    for step in loader:
        torch.manual_seed(done * ranks + rank)  # so that a resumed run has the same dropout
        mean = torch.zeros((), device=device)
        for batch in step.to(device).sync_last(wrapped):
            loss = wrapped(**batch, loss_only=True).loss
            loss.backward()
            mean += loss.detach() / ranks
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

        done += 1
        if ranks > 1:
            distributed.all_reduce(mean)
        if rank == 0:
            print(f"step {done}: loss {mean:.4f}")
            if done % options.save_steps == 0:
                save(options.output_dir / f"step-{done}")
        if done == options.max_steps:
            break

if rank == 0:
    model.save_pretrained(options.output_dir)
    template.tokenizer.save_pretrained(options.output_dir)
