"""Fine-tune t5-small on parallel text through buckets, and print the loss on held-out pairs as it goes."""

import random

import torch
from common import generated_text, parser
from datasets import Dataset
from transformers import AutoModelForSeq2SeqLM

import hf_packing as hp

options = parser(__doc__)
options.add_argument("--parallel", help="a folder with train.source and train.target")
options.add_argument("--steps", type=int, default=60)
args = options.parse_args()
NAME, rng = "google-t5/t5-small", random.Random(0)

texts = [generated_text(rng, 10) for _ in range(2000)]
pairs = (
    hp.load_parallel(args.parallel)["train"] if args.parallel else Dataset.from_dict({"source": texts, "target": texts})
)
template = hp.Seq2SeqTemplate(
    NAME, prefix="translate English to French: ", max_source_length=128, max_target_length=128
)
batches = hp.encode(pairs.train_test_split(64, seed=0), template).bucket(max_tokens=768)
torch.manual_seed(0)
model, collate = AutoModelForSeq2SeqLM.from_pretrained(NAME), hp.PaddingCollator(NAME)
optimizer = torch.optim.AdamW(model.parameters(), 3e-4)


def held_out_loss() -> float:
    model.eval()
    with torch.no_grad():
        parts = [
            (model(**batch).loss.item(), int((batch["labels"] != -100).sum()))
            for batch in map(collate, batches["test"])
        ]
    model.train()
    return sum(loss * count for loss, count in parts) / sum(count for _, count in parts)


print(f"step 0: {held_out_loss():.3f}")
for step, batch in enumerate(batches["train"].take(min(args.steps, len(batches["train"]))), 1):
    model(**collate(batch)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        print(f"step {step}: {held_out_loss():.3f}", flush=True)
