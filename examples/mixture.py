"""Trains on a stream of 70% chats and 30% documents, counted in tokens. A resumed run goes on exactly."""

from datasets import IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments

import hf_packing as hp

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--chats", required=True)
parser.add_argument("--documents", required=True)
parser.add_argument("--pack_length", type=int, default=2048)
arguments, options = parser.parse_args_into_dataclasses()


def encoded(files: str, template: hp.Template) -> IterableDataset:
    return hp.shuffle(hp.load_rows(files, streaming=True), seed=arguments.seed).encode(template)


# The templates deal with long rows, since rows that `pack` dropped would move the shares.
tokenizer, limit = AutoTokenizer.from_pretrained(options.model), options.pack_length
sources = {
    "chats": encoded(options.chats, hp.ChatTemplate(tokenizer, max_length=limit, overflow="split_turns")),
    "documents": encoded(options.documents, hp.TextTemplate(tokenizer, max_length=limit, overflow="split")),
}
packs = hp.mix(sources, {"chats": 70, "documents": 30}, seed=arguments.seed).pack(limit)

model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
trainer = Trainer(model, arguments, train_dataset=packs, processing_class=tokenizer)
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.save_model()
