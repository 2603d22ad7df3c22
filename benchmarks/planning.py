"""Planning time against LightBinPack (C++), limits on examples per pack, and instances with a known optimum."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import lightbinpack
import numpy as np
from common import load_lengths, log_normal, medians, parser, print_table, timed

import hf_packing as hp

options = parser(__doc__)
options.add_argument("--lengths", help="a JSON file of lengths or a histogram")
options.add_argument("--instances", help="JSON Lines with capacity, sizes and optimum")
options.add_argument("--repeats", type=int, default=3)
args = options.parse_args()


def race(name: str, lengths: np.ndarray, limit: int) -> list[object]:
    as_list, packs = lengths.tolist(), {}

    def run(who: str) -> float:
        action = (
            partial(lightbinpack.obfd, as_list, limit) if who == "theirs" else partial(hp.plan_packs, lengths, limit)
        )
        seconds, plan = timed(action)
        packs[who] = len(plan)
        return seconds

    times = medians({who: partial(run, who) for who in ("theirs", "ours")}, args.repeats)
    speed = f"{times['theirs'] / times['ours']:.2f}x"
    return [f"{name} at {limit:,}", len(lengths), times["theirs"], times["ours"], speed, packs["theirs"], packs["ours"]]


name, lengths, limit = load_lengths(args.lengths)
rows = [race(name, lengths, limit)]
rows += [
    race(f"log-normal, median {round(np.exp(mean)):,},", log_normal(10**6, mean, 1.2, n), n)
    for n in (32_768, 131_072)
    for mean in (6, 8)
]
print_table(["", "lengths", "LightBinPack s", "tight s", "speed", "its packs", "our packs"], rows)

rows = []
for most in (3, 12):
    plans = [
        timed(partial(hp.plan_packs, lengths, limit, strategy=s, max_examples=most))
        for s in ("bfd", "tight", "optimal")
    ]
    cells = [f"{len(plan):,} ({lengths.sum() / len(plan) / limit:.3%})" for _, plan in plans]
    rows.append([f"max_examples={most}", *cells, plans[-1][0], plans[-1][1].lower_bound])
print_table([name, "best-fit", "tight", "optimal", "its seconds", "its bound"], rows)

if args.instances:
    tally: Counter[str] = Counter()
    instances = [json.loads(line) for line in Path(args.instances).read_text().splitlines()]
    for instance in instances:
        sizes = np.random.default_rng(0).permutation(instance["sizes"])
        for strategy in ("bfd", "tight", "optimal"):
            plan = hp.plan_packs(sizes, instance["capacity"], strategy=strategy)
            tally[strategy] += len(plan) == instance["optimum"]
            tally["wrong"] += plan.lower_bound > instance["optimum"]
    shares = [f"{tally[strategy] / len(instances):.1%}" for strategy in ("bfd", "tight", "optimal")]
    print_table(
        ["instances", "best-fit at the optimum", "tight", "optimal", "bounds above it"],
        [[len(instances), *shares, tally["wrong"]]],
    )
