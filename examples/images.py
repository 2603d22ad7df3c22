"""Fine-tunes a vision-language model on packed chats with images, with its vision tower frozen."""

from pathlib import Path

from transformers import AutoModelForImageTextToText, AutoProcessor, HfArgumentParser, Trainer, TrainingArguments

import hf_packing as hp

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--chats", type=Path, required=True, help="the paths of its images start at its folder")
parser.add_argument("--pack_length", type=int, default=2048)
arguments, options = parser.parse_args_into_dataclasses()

processor = AutoProcessor.from_pretrained(options.model)
template = hp.ChatTemplate(processor, image_folder=options.chats.parent)
packs = hp.load_rows(options.chats).encode(template).pack(options.pack_length, limits={"encoded_images": 4})
print(hp.report(packs))

model = AutoModelForImageTextToText.from_pretrained(options.model, dtype="float32")
model.get_encoder(modality="image").requires_grad_(False)
trainer = Trainer(model, arguments, train_dataset=packs, processing_class=processor)
trainer.train()
trainer.save_model()
