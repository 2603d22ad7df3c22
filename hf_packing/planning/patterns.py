"""Plans over a histogram of lengths, and their expansion to rows."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np

from hf_packing.planning.arrays import Ints, Shuffler, offsets_of, ranges

#: Length to the number of examples that have it.
Histogram = dict[int, int]


class Pattern(NamedTuple):
    """``packs`` identical packs, each holding ``copies`` examples for every ``(length, copies)``."""

    packs: int
    items: list[tuple[int, int]]

    @property
    def tokens(self) -> int:
        return sum(length * copies for length, copies in self.items)


def histogram_of(lengths: Ints) -> Histogram:
    counts = np.bincount(lengths)
    present = np.flatnonzero(counts)
    return dict(zip(present.tolist(), counts[present].tolist(), strict=True))


def contents(patterns: Iterable[Pattern]) -> Histogram:
    histogram: Counter[int] = Counter()
    for packs, items in patterns:
        for length, copies in items:
            histogram[length] += packs * copies
    return dict(histogram)


def count_packs(patterns: Iterable[Pattern]) -> int:
    return sum(pattern.packs for pattern in patterns)


def assign_rows(patterns: list[Pattern], lengths: Ints, shuffler: Shuffler) -> tuple[Ints, Ints]:
    """Deal rows of each length at random into the patterns' slots. Returns rows, and the pack of each."""
    packs = np.array([pattern.packs for pattern in patterns], np.int64)
    entries = np.array([len(pattern.items) for pattern in patterns], np.int64)
    items = chain.from_iterable(chain.from_iterable(pattern.items for pattern in patterns))
    length, copies = np.fromiter(items, np.int64).reshape(-1, 2).T
    by_length = np.argsort(length, kind="stable")
    owner = np.repeat(np.arange(len(patterns)), entries)[by_length]
    slot_packs = shuffler.permutation(int(packs.sum()))[ranges(offsets_of(packs)[owner], packs[owner])]
    return shuffler.argsort(lengths), np.repeat(slot_packs, np.repeat(copies[by_length], packs[owner]))
