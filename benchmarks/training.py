"""Real tokens per second in one epoch of a small random Llama: padded, length-grouped, bucketed and packed."""

from collections.abc import Callable
from typing import Any

import torch
from common import SMOL, load_chats, parser, print_table, timed
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.trainer_pt_utils import LengthGroupedSampler

import hf_packing as hp

options = parser(__doc__)
options.add_argument("--chats", nargs="*", help="files or Hub names")
options.add_argument("--rows", type=int, default=512, help="the size of the random sample to train on")
options.add_argument("--hidden-size", type=int, default=256)
options.add_argument("--attention", default="sdpa", help="sdpa, eager or flash_attention_2")
args = options.parse_args()
BATCH, VOCABULARY = 8, 2048
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

template = hp.ChatTemplate(SMOL, max_length=1024)
encoded = hp.encode(load_chats(args.chats).shuffle(seed=0), template).filter(lambda row: not row["drop_reason"])
# With the whole vocabulary, a model this small would spend its time in the output layer.
encoded = encoded.select(range(args.rows)).map(
    lambda row: {
        name: [token % VOCABULARY if token >= 0 else token for token in row[name]] for name in ("input_ids", "labels")
    }
)
rows, tokens = list(encoded), hp.report(encoded).tokens
shape = {
    "intermediate_size": 3 * args.hidden_size,
    "num_hidden_layers": 4,
    "num_attention_heads": args.hidden_size // 64,
}
config = LlamaConfig(vocab_size=VOCABULARY, hidden_size=args.hidden_size, **shape)
model = AutoModelForCausalLM.from_config(config, attn_implementation=args.attention, dtype=dtype).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)


def epoch(batches: list[list[Any]], collate: Callable[[list[Any]], dict[str, Any]]) -> int:
    computed = 0
    for batch in map(collate, batches):
        loss = model(
            **{name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
        ).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        computed += batch["input_ids"].numel()
        loss.item()  # waits for the device
    return computed


def in_groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


pad, pack = hp.PaddingCollator(template.tokenizer), hp.PackedCollator(model)
grouped = LengthGroupedSampler(
    BATCH, lengths=[len(row["input_ids"]) for row in rows], generator=torch.Generator().manual_seed(0)
)
ways = {
    f"padded, {BATCH} rows": (in_groups(rows, BATCH), pad),
    f"length-grouped, {BATCH} rows": (in_groups([rows[index] for index in grouped], BATCH), pad),
    f"bucketed, {BATCH} rows": (in_groups(list(encoded.bucket(batch_size=BATCH)), 1), pad),
    **{f"packed, {4096 // n} x {n}": (in_groups(list(encoded.pack(n)), 4096 // n), pack) for n in (1024, 2048, 4096)},
}
print(f"{model.num_parameters():,} parameters on {device}, {args.attention}; {hp.verify(model, encoded.pack(1024))}")
epoch(in_groups(rows[:16], BATCH), pad)  # warm up
table = []
for name, (batches, collate) in ways.items():
    seconds, computed = timed(lambda: epoch(batches, collate))  # noqa: B023
    table.append([name, len(batches), f"{1 - tokens / computed:.1%}", round(tokens / seconds)])
print_table(
    ["", "steps", "padding", "real tokens a second", "against padded"],
    [[*row, f"{row[3] / table[0][3]:.2f}x"] for row in table],
)
