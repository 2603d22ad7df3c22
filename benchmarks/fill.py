"""Packs needed by each strategy and by a stream, against TRL's windows and whole-set best-fit."""

import numpy as np
import pyarrow as pa
import trl
from common import SMOL, load_chats, load_lengths, parser, print_table, timed
from datasets import Dataset, IterableDataset

import hf_packing as hp

options = parser(__doc__)
options.add_argument("--lengths", nargs="*", default=[None], help="JSON files of lengths or histograms")
options.add_argument("--chats", nargs="*", help="chats to encode and pack at 1024: files or Hub names")
options.add_argument("--stream-rows", type=int, default=2_000_000, help="the most rows to put through windows")
args = options.parse_args()


def stream_of(lengths: np.ndarray) -> IterableDataset:
    zeros, chunks = pa.array(np.zeros(1000 * lengths.max(), np.int32)), []
    for part in np.split(lengths, range(1000, len(lengths), 1000)):
        chunks.append(pa.ListArray.from_arrays(np.append(0, np.cumsum(part)).astype(np.int32), zeros))
    return Dataset(pa.table({"input_ids": pa.chunked_array(chunks)}), fingerprint="zeros").to_iterable_dataset()


def count(stream: IterableDataset) -> int:
    return sum(map(len, stream.with_format("arrow").iter(1000)))


sets = [load_lengths(place) for place in args.lengths]
if args.chats:
    encoded = hp.encode(load_chats(args.chats), hp.ChatTemplate(SMOL, max_length=1024))
    sets.append(("chats", np.array([len(ids) for ids in encoded["input_ids"] if ids]), 1024))
whole, windows = [], []
for name, lengths, limit in sets:
    row = [f"{name} at {limit}"]
    for strategy in ("bfd", "tight", "optimal"):
        seconds, plan = timed(lambda: hp.plan_packs(lengths, limit, strategy=strategy))  # noqa: B023
        row.append(f"{len(plan):,} ({lengths.sum() / len(plan) / limit:.3%})")
    whole.append([*row, seconds, plan.lower_bound])
    part = lengths[: args.stream_rows]
    best_fit = len(hp.plan_packs(part, limit, strategy="bfd"))
    counts = count(trl.pack_dataset(stream_of(part), limit)), count(stream_of(part).pack(limit))
    windows.append([row[0], len(part), best_fit, *(f"{n:,} ({n / best_fit - 1:+.2%})" for n in counts)])
print_table(["packs (fill)", "best-fit", "tight", "optimal", "its seconds", "its bound"], whole)
print_table(["streamed", "rows", "whole-set best-fit", "TRL's windows", "pack"], windows)
