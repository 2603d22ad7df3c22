"""Fine-tunes LoRA adapters on packed chats."""

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

import hf_packing as hp

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--chats", required=True)
parser.add_argument("--pack_length", type=int, default=2048)
arguments, options = parser.parse_args_into_dataclasses()

template = hp.ChatTemplate(options.model)
packs = hp.load_rows(options.chats).encode(template).pack(options.pack_length)
print(hp.report(packs))

base = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
print(hp.verify(model, packs))

trainer = Trainer(model, arguments, train_dataset=packs, processing_class=template.tokenizer)
trainer.train()
trainer.save_model()
