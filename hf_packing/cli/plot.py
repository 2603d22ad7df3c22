"""A picture of the examples' lengths and of how full the packs are."""

from pathlib import Path

import numpy as np

from hf_packing.cli.candidates import Candidate
from hf_packing.core.errors import missing_extra
from hf_packing.core.ragged import Ints


def check_can_plot() -> None:
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise missing_extra("--plot", "plot") from error


def save_plot(lengths: Ints, candidates: list[Candidate], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter, StrMethodFormatter

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, 50).round()) - 0.5
    left.hist(lengths, edges, color="0.6")
    left.set_xscale("log", base=2)
    left.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    left.set(title=f"Lengths of {len(lengths):,} examples", xlabel="tokens", ylabel="examples")
    for number, item in enumerate(candidates):
        left.axvline(item.max_length, color=f"C{number}", linestyle="--")
        if item.packs:
            shares = np.linspace(0, 1, min(item.packs, 2000) + 1)
            fills = np.quantile(
                item.loads / item.max_length, np.append(shares[0], shares[:-1] + shares[1] / 2), method="inverted_cdf"
            )
            label = f"{item.max_length:,}: {item.packs:,} packs, {item.fill:.2%} full, {item.dropped:,} rows dropped"
            right.step(shares, fills, color=f"C{number}", label=label)
    right.set(title="Fill of each pack", xlabel="packs, emptiest first", ylabel="fill", ylim=(0, 1.03))
    for axis in (right.xaxis, right.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    if any(item.packs for item in candidates):
        right.legend(title="max length", loc="lower right")
    figure.savefig(path, dpi=110)
