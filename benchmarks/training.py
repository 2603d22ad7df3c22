"""Real tokens a second in one epoch of a random model: padded, length-grouped, bucketed and packed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from common import SMOL, medians, parser, print_table, timed
from trainees import DEVICE, add_model_options, encoded_chats, in_groups, on_device, random_model
from transformers.trainer_pt_utils import LengthGroupedSampler

import hf_packing as hp

BATCH = 8
options = parser(__doc__)
options.add_argument("--chats", nargs="*", help="files or Hub names")
options.add_argument("--rows", type=int, default=128, help="the size of the random sample to train on")
options.add_argument("--repeats", type=int, default=3)
add_model_options(options)
args = options.parse_args()

encoded = encoded_chats(args.chats, args.rows)
rows, tokens = list(encoded), hp.report(encoded).tokens
plain, prepared = random_model(args), random_model(args)
unshared = hp.prepare(random_model(args), share_prefixes=False)
optimizers = {model: torch.optim.AdamW(model.parameters(), 1e-4) for model in (plain, prepared, unshared)}


def epoch(model: torch.nn.Module, batches: list[list[Any]], collate: Callable[[list[Any]], dict[str, Any]]) -> float:
    def train() -> None:
        for batch in batches:
            loss = model(**on_device(collate(batch))).loss
            loss.backward()
            optimizers[model].step()
            optimizers[model].zero_grad()
            loss.item()  # waits for the device

    return timed(train)[0]


pad, pack = hp.PaddingCollator(SMOL), hp.PackedCollator(prepared)
lengths = [len(row["input_ids"]) for row in rows]
grouped = LengthGroupedSampler(BATCH, lengths=lengths, generator=torch.Generator().manual_seed(0))
packs = in_groups(list(encoded.pack(4096)), 1)
ways = {
    f"padded, {BATCH} rows": (plain, in_groups(rows, BATCH), pad),
    f"length-grouped, {BATCH} rows": (plain, in_groups([rows[index] for index in grouped], BATCH), pad),
    f"bucketed, {BATCH} rows": (plain, in_groups(list(encoded.bucket(batch_size=BATCH)), 1), pad),
    "packs of 4096, no prefix shared": (unshared, packs, hp.PackedCollator(unshared)),
    "packs of 4096": (prepared, packs, pack),
}
if args.model == "llama":
    ways["packs of 4096, model not prepared"] = (plain, packs, hp.PackedCollator(plain.config))
print(f"{plain.num_parameters():,} parameters on {DEVICE}, {args.attention}; {hp.verify(prepared, encoded.pack(1024))}")
for model, batches, collate in ways.values():
    epoch(model, batches[:1], collate)  # warm up
seconds = medians({name: partial(epoch, *way) for name, way in ways.items()}, args.repeats)
table = []
for name, (_, batches, collate) in ways.items():
    padding = 1 - tokens / sum(collate(batch)["input_ids"].numel() for batch in batches)
    speed_up = next(iter(seconds.values())) / seconds[name]
    table.append([name, len(batches), f"{padding:.1%}", round(tokens / seconds[name]), f"{speed_up:.2f}x"])
print_table(["Batches", "Steps", "Padding", "Real tokens a second", "Against padded"], table)
