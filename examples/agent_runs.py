"""Trains each turn of an agent run in the context that the agent had, and computes that context once."""

from pathlib import Path

from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

import hf_packing as hp

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--runs", required=True)
parser.add_argument("--chat_template", type=Path, help="a Jinja file, if the model's own template shows no tools")
parser.add_argument("--pack_length", type=int, default=8192)
arguments, options = parser.parse_args_into_dataclasses()

source = options.chat_template.read_text(encoding="utf-8") if options.chat_template else None
template = hp.ChatTemplate(options.model, chat_template=source, per_turn=True)
packs = hp.load_rows(options.runs).encode(template).pack(options.pack_length, share_prefixes=True)
print(hp.report(packs))

model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
trainer = Trainer(model, arguments, train_dataset=packs)
trainer.train()
trainer.save_model()
# The model must be prompted with the template that it was trained on.
template.tokenizer.chat_template = source or template.tokenizer.chat_template
template.tokenizer.save_pretrained(arguments.output_dir)
