"""A proven lower bound on the number of packs."""

import numpy as np

from hf_packing.core.ragged import offsets_of
from hf_packing.planning.patterns import Histogram


def lower_bound(histogram: Histogram, capacity: int, max_examples: int | None = None) -> int:
    """Martello and Toth's L2, or the bound from counting examples where that is higher.

    For a threshold k up to half the capacity, an example longer than ``capacity - k`` cannot share
    with one of at least k. So it counts as a whole pack, once the examples below k are set aside.
    """
    if not histogram:
        return 0
    lengths, counts = np.fromiter(histogram, np.int64), np.fromiter(histogram.values(), np.int64)
    order = np.argsort(lengths, kind="stable")
    lengths, counts = lengths[order], counts[order]
    examples, tokens = offsets_of(counts), offsets_of(lengths * counts)
    small = int(np.searchsorted(lengths, capacity // 2, "right"))
    first = np.arange(small)
    last = np.searchsorted(lengths, capacity - lengths[:small], "right")
    by_threshold = examples[-1] - examples[last] - (tokens[first] - tokens[last]) // capacity
    over_half = int(examples[-1] - examples[small])
    by_count = -(-int(examples[-1]) // max_examples) if max_examples else 0
    return max(int(by_threshold.max(initial=0)), over_half, by_count)
