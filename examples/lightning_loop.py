"""A `LightningModule`, with accumulation and resume. Each of Lightning's batches is one whole step."""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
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
parser.add_argument("--devices", type=int, default=1)
options = parser.parse_args()


class FineTuning(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.automatic_optimization = False  # steps differ in their number of passes

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), options.learning_rate)
        return [optimizer], [get_linear_schedule_with_warmup(optimizer, options.max_steps // 10, options.max_steps)]

    def training_step(self, step):
        torch.manual_seed(self.global_step * self.trainer.world_size + self.global_rank)  # for dropout after a resume
        optimizer, mean = self.optimizers(), 0
        for batch in step.sync_last(self.trainer.model):
            loss = self.model(**batch, loss_only=True).loss
            self.manual_backward(loss)
            mean += loss.detach()
        optimizer.step()
        self.lr_schedulers().step()
        optimizer.zero_grad()
        self.log("loss", mean, prog_bar=True, sync_dist=True)

    def on_before_optimizer_step(self, optimizer):
        self.clip_gradients(optimizer, gradient_clip_val=1.0)


template = hp.ChatTemplate(options.model)
rows = hp.load_rows(options.chats).encode(template)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32").train()
loader = hp.StepLoader(rows, hp.PackedCollator(model), options.batch_size, options.max_tokens)

saving = ModelCheckpoint(options.output_dir, "{step}", every_n_train_steps=options.save_steps, save_top_k=-1)
trainer = lightning.Trainer(devices=options.devices, max_steps=options.max_steps, callbacks=[saving], logger=False)
trainer.fit(FineTuning(model), loader, ckpt_path=options.resume, weights_only=True)

if trainer.is_global_zero:
    model.save_pretrained(options.output_dir)
    template.tokenizer.save_pretrained(options.output_dir)
