"""Plans over a histogram of lengths, and their expansion to rows."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from hf_packing.core.ragged import Ints, offsets_of, ranges
from hf_packing.planning.arrays import Shuffler, stable_order

#: Length to the number of examples that have it.
Histogram = dict[int, int]


class Pattern(NamedTuple):
    """``packs`` identical packs, each holding ``copies`` examples for every ``(length, copies)``."""

    packs: int
    items: list[tuple[int, int]]

    @property
    def tokens(self) -> int:
        return sum(length * copies for length, copies in self.items)


class PatternTable(NamedTuple):
    """Patterns in columns, as long contexts have too many for an object each.

    Pattern ``i`` has the ``lengths`` and ``copies`` from ``offsets[i]`` up to ``offsets[i + 1]``.
    """

    packs: Ints
    offsets: Ints
    lengths: Ints
    copies: Ints

    @classmethod
    def of(cls, patterns: list[Pattern]) -> "PatternTable":
        packs = np.array([pattern.packs for pattern in patterns], np.int64)
        offsets = offsets_of(np.array([len(pattern.items) for pattern in patterns], np.int64))
        items = chain.from_iterable(chain.from_iterable(pattern.items for pattern in patterns))
        return cls(packs, offsets, *np.fromiter(items, np.int64).reshape(-1, 2).T)

    def patterns(self) -> list[Pattern]:
        items = list(zip(self.lengths.tolist(), self.copies.tolist(), strict=True))
        places = zip(self.packs.tolist(), pairwise(self.offsets.tolist()), strict=True)
        return [Pattern(packs, items[start:stop]) for packs, (start, stop) in places]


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


def assign_rows(table: PatternTable, lengths: Ints, shuffler: Shuffler) -> tuple[Ints, Ints]:
    """Deal rows of each length at random into the patterns' slots. Returns the rows, and how many each pack has."""
    packs, entries, length, copies = table
    owner, slots = np.repeat(np.arange(len(packs)), np.diff(entries)), offsets_of(copies)
    widths = np.diff(slots[entries])
    # Each entry has `copies` slots in every pack of its pattern, and those packs lie one after another.
    firsts = offsets_of(packs * widths)[owner] + slots[:-1] - slots[entries][owner]
    by_length = stable_order(length, int(length.max()) + 1)
    columns = ranges(firsts[by_length], copies[by_length])
    owner = np.repeat(owner[by_length], copies[by_length])
    # The places are summed from their steps: a pack's width, or the jump to the next column.
    places = np.repeat(widths[owner], packs[owner])
    places[offsets_of(packs[owner])[:-1]] = np.diff(columns, prepend=0) - np.append(
        0, (widths * (packs - 1))[owner[:-1]]
    )
    rows = np.empty(len(lengths), np.int64)
    rows[np.cumsum(places, out=places)] = shuffler.argsort(lengths)
    return rows, np.repeat(widths, packs)
