"""Trains on one stream with several processes, which `torchrun` starts. No example is lost or repeated."""

from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

import hf_packing as hp

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--chats", required=True)
parser.add_argument("--pack_length", type=int, default=2048)
arguments, options = parser.parse_args_into_dataclasses()

# Every rank builds the same, whole stream. The prepared trainer divides it.
rows = hp.shuffle(hp.load_rows(options.chats, streaming=True), seed=arguments.seed)
template = hp.ChatTemplate(options.model)
packs = rows.encode(template).pack(options.pack_length)

model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
trainer = Trainer(model, arguments, train_dataset=packs, processing_class=template.tokenizer)
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.save_model()
