"""A loop with accelerate, with accumulation and resume. A step's passes are its accumulation."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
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

accelerator = Accelerator(cpu=not torch.accelerator.is_available(), step_scheduler_with_optimizer=False)
template = hp.ChatTemplate(options.model)
rows = hp.load_rows(options.chats).encode(template)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32").train()
loader = hp.StepLoader(rows, hp.PackedCollator(model), options.batch_size, options.max_tokens)
optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
schedule = get_linear_schedule_with_warmup(optimizer, options.max_steps // 10, options.max_steps)
model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)

accelerator.register_for_checkpointing(loader)
if options.resume:
    accelerator.load_state(options.resume)

done = schedule.scheduler.last_epoch
while done < options.max_steps:
    for step in loader:
        mean = torch.zeros((), device=accelerator.device)
        for batch in step.to(accelerator.device).sync_last(model):
            loss = model(**batch, loss_only=True).loss
            accelerator.backward(loss)
            mean += loss.detach()
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

        done += 1
        accelerator.print(f"step {done}: loss {accelerator.reduce(mean, 'mean'):.4f}")
        if done % options.save_steps == 0:
            accelerator.save_state(options.output_dir / f"step-{done}")
        if done == options.max_steps:
            break

weights = accelerator.get_state_dict(model)
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(options.output_dir, state_dict=weights)
    template.tokenizer.save_pretrained(options.output_dir)
