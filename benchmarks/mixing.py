"""The shares that hp.mix reaches beside interleave_datasets, what mixing costs, and how a resume scales."""

import itertools
import json
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
from common import (
    SMOL,
    in_new_process,
    load_chats,
    load_input,
    log_normal,
    medians,
    on_disk,
    parser,
    print_table,
    timed,
    token_rows,
    with_peak_heap,
)
from datasets import Dataset, concatenate_datasets, interleave_datasets

import hf_packing as hp

SHARES = {"chats": 0.6, "documents": 0.3, "short": 0.1}


def generated_sources(scale: int = 1) -> dict[str, Dataset]:
    """Their tokens are in the ratio of the shares, so that a mixture reads each about once."""
    sizes = {"chats": (16_000, 5.6), "documents": (1600, 7.3), "short": (20_000, 3.6)}
    return {name: token_rows(log_normal(count * scale, mean, 0.8, 8192)) for name, (count, mean) in sizes.items()}


def worst_and_final(names: list[str], lengths: list[int]) -> tuple[int, str]:
    """The most tokens by which a source was ever off its share, and the shares at the end."""
    taken = {name: np.cumsum(np.where(np.array(names) == name, lengths, 0)) for name in SHARES}
    total = np.cumsum(lengths)
    worst = max(np.abs(taken[name] - share * total).max() for name, share in SHARES.items())
    return int(worst), " / ".join(f"{100 * taken[name][-1] / total[-1]:.2f}" for name in SHARES)


def shares_table(sources: dict[str, Dataset]) -> None:
    named = [
        rows.select_columns("input_ids").add_column("mixed_from", [name] * len(rows)) for name, rows in sources.items()
    ]
    mixtures = {
        "interleave_datasets": interleave_datasets(named, list(SHARES.values()), 0, stopping_strategy="all_exhausted"),
        "hp.mix": hp.mix(sources, SHARES),
    }
    rows = []
    for who, mixture in mixtures.items():
        names, lengths = [], []
        for table in mixture.select_columns(["input_ids", "mixed_from"]).with_format("arrow").iter(1000):
            names += table["mixed_from"].to_pylist()
            lengths += table["input_ids"].combine_chunks().value_lengths().to_pylist()
        rows.append([who, *worst_and_final(names, lengths), max(lengths)])
    print_table(["60 / 30 / 10", "most tokens off a share", "shares reached", "longest row"], rows)


def drain(*streams: Any) -> float:
    return timed(lambda: sum(1 for stream in streams for _ in stream))[0]


def cost_table(sources: dict[str, Dataset], repeats: int) -> None:
    """Each side reads every row once."""
    streams = {name: rows.to_iterable_dataset() for name, rows in sources.items()}
    mixed, joined = hp.mix(streams, SHARES, max_passes=1), concatenate_datasets(list(streams.values()))
    assert Counter(row["mixed_from"] for row in mixed) == {name: len(rows) for name, rows in sources.items()}
    cases = {
        "Python rows": (streams.values(), mixed),
        "tensors": ([stream.with_format("torch") for stream in streams.values()], mixed.with_format("torch")),
        "packs of 8192": ([joined.pack(8192)], mixed.pack(8192)),
    }
    rows = []
    for name, (plain, mixture) in cases.items():
        times = medians({"plain": partial(drain, *plain), "mixed": partial(drain, mixture)}, repeats)
        rows.append([name, times["plain"], times["mixed"], f"{times['mixed'] / times['plain']:.2f}x"])
    print_table(["read as", "the sources, s", "the mixture, s", "time against the sources"], rows)


def scale(times: int) -> list[Any]:
    """Reads nine tenths of a shuffled, mixed and packed stream, and resumes there."""
    sources = generated_sources(times)
    with on_disk(sources.pop("chats")) as a, on_disk(sources.pop("documents")) as b, on_disk(sources.pop("short")) as c:
        tokens = sum(len(chunk.values) for rows in (a, b, c) for chunk in rows.data["input_ids"].chunks)

        def make() -> Any:
            streams = [hp.shuffle(rows.to_iterable_dataset(), buffer_size=1000) for rows in (a, b, c)]
            return hp.mix(dict(zip(SHARES, streams, strict=True)), SHARES).pack(8192).with_format("arrow")

        stream, resumed = make(), make()
        packs = iter(stream)
        _, heap, _ = with_peak_heap(lambda: drain(itertools.islice(packs, tokens * 9 // 10 // 8192)))
        state = json.dumps(stream.state_dict())
        resumed.load_state_dict(json.loads(state))
        seconds, rest = timed(lambda: list(itertools.islice(resumed, 50)))
        assert rest == list(itertools.islice(packs, 50))
    return [tokens, round(heap), len(state) / 2**20, seconds]


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--chats", nargs="+", help="files or Hub names; then give --texts and --short too")
    options.add_argument("--texts", nargs="+", help="documents")
    options.add_argument("--short", nargs="+", help="chats of another length")
    options.add_argument("--repeats", type=int, default=5)
    args = options.parse_args()
    if args.chats:
        texts = concatenate_datasets([load_input(place).select_columns("text") for place in args.texts])
        chats, short = (load_chats(places).encode(hp.ChatTemplate(SMOL)) for places in (args.chats, args.short))
        shares_table({"chats": chats, "documents": texts.encode(hp.TextTemplate(SMOL)), "short": short})
    else:
        shares_table(generated_sources())
    cost_table(generated_sources(), args.repeats)
    header = ["tokens", "heap growth, MB", "state, MB", "seconds to resume and read 50 packs"]
    print_table(header, [in_new_process(scale, times) for times in (2, 20)])
