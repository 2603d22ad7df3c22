"""Steps and attention cost per rank from PackSampler, against dealing the same kind of packs in turn."""

import numpy as np
from common import load_lengths, parser, print_table

import hf_packing as hp

options = parser(__doc__)
options.add_argument("--lengths", help="a JSON file of lengths or a histogram")
options.add_argument("--max-length", type=int, default=32_768)
options.add_argument("--ranks", type=int, default=8)
args = options.parse_args()
_, lengths, _ = load_lengths(args.lengths)


def row(name: str, shares: list[list[list[int]]]) -> list[object]:
    costs = np.array([[(lengths[pack] ** 2).sum() for pack in share] for share in shares])
    used = len({index for share in shares for pack in share for index in pack})
    waits = costs.max(axis=0).sum() / costs.mean(axis=0).sum() - 1, (costs.max(axis=0) / costs.mean(axis=0)).max() - 1
    return [name, costs.shape[1], f"{used:,} of {len(lengths):,}", *(f"{wait:.2%}" for wait in waits)]


packs = list(hp.plan_packs(lengths, args.max_length, strategy="bfd"))
in_turn = [packs[rank : len(packs) - len(packs) % args.ranks : args.ranks] for rank in range(args.ranks)]
sampled = [
    list(hp.PackSampler(lengths, args.max_length, num_replicas=args.ranks, rank=rank)) for rank in range(args.ranks)
]
print(f"No plan has fewer than {-(-lengths.sum() // (args.max_length * args.ranks))} steps.")
header = ["", "steps", "examples used", "slowest rank over the mean", "in the worst step"]
print_table(header, [row("best-fit packs in turn", in_turn), row("PackSampler", sampled)])
