"""Tokens a second and memory of a training step, as the same examples go into longer packs."""

from functools import partial
from typing import Any

import torch
from common import medians, parser, print_table, timed
from trainees import add_model_options, encoded_chats, on_device, peak_megabytes, random_model

import hf_packing as hp

options = parser(__doc__)
options.add_argument("--chats", nargs="*", help="files or Hub names")
options.add_argument("--rows", type=int, default=128, help="the size of the random sample to train on")
options.add_argument("--repeats", type=int, default=3)
add_model_options(options)
args = options.parse_args()

encoded, model = encoded_chats(args.chats, args.rows), hp.prepare(random_model(args), share_prefixes=False)
collate, optimizer = hp.PackedCollator(model), torch.optim.AdamW(model.parameters(), 1e-4)


def train(packs: list[dict[str, Any]]) -> None:
    for pack in packs:
        loss = model(**on_device(collate([pack]))).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device


ways = {length: list(encoded.pack(length)) for length in (2048, 4096, 8192, 16_384)}
train(ways[2048][:1])  # warm up
seconds = medians({n: lambda packs=packs: timed(partial(train, packs))[0] for n, packs in ways.items()}, args.repeats)
tokens, table = hp.report(encoded).tokens, []
for length, packs in ways.items():
    fullest = max(packs, key=lambda pack: len(pack["input_ids"]))
    memory = peak_megabytes(partial(train, [fullest]))
    speed = [round(tokens / seconds[length]), f"{seconds[2048] / seconds[length]:.2f}x"]
    table.append([length, *speed, round(memory), round(1024 * memory / len(fullest["input_ids"]))])
print_table(["Pack", "Tokens a second", "Against 2,048", "Peak MB", "KB a token"], table)
