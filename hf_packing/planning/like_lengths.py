"""Sorting the examples of one batch into a few groups, each of which is padded to its longest."""

import numpy as np

from hf_packing.core.ragged import Ints


def like_lengths(sizes: Ints, most: int | None = None, worth: int = 0) -> list[Ints]:
    """The indices in each group, largest first. Every member of a group costs as much as the largest.

    Groups are cut in two, where that saves most, until there are ``most`` or no cut saves more than ``worth``.
    With a row of sizes for each example, each is padded by itself, and the cost is their product.

    >>> [group.tolist() for group in like_lengths(np.array([3, 90, 2, 88]), worth=5)]
    [[1, 3], [0, 2]]
    >>> [group.tolist() for group in like_lengths(np.array([[2, 50], [50, 2], [3, 48]]), most=2)]
    [[1], [2, 0]]
    """
    sizes = sizes.reshape(len(sizes), -1)
    groups = [np.argsort(-sizes.prod(axis=1), kind="stable")]
    cuts = [_best_cut(sizes, groups[0])]
    while most is None or len(groups) < most:
        chosen = max(range(len(groups)), key=lambda number: cuts[number][0])
        saving, halves = cuts[chosen]
        if saving <= worth:
            break
        groups[chosen : chosen + 1] = halves
        cuts[chosen : chosen + 1] = [_best_cut(sizes, half) for half in halves]
    return groups


def _best_cut(sizes: Ints, members: Ints) -> tuple[int, list[Ints]]:
    """What it saves, and the two halves."""
    best, counts = (0, [members]), np.arange(1, len(members) + 1)
    for side in sizes[members].T if len(members) > 1 else ():
        order = members[np.argsort(-side, kind="stable")]
        firsts, lasts = (np.maximum.accumulate(sizes[each]).prod(axis=1) * counts for each in (order, order[::-1]))
        savings = firsts[-1] - firsts[:-1] - lasts[-2::-1]
        if savings.max() > best[0]:
            best = int(savings.max()), np.split(order, [savings.argmax() + 1])
    return best
