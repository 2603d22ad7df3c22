"""Sorting the examples of one batch into a few groups, each of which is padded to its longest."""

import numpy as np

from hf_packing.core.ragged import Ints


def like_lengths(costs: Ints, most: int | None = None, worth: int = 0) -> list[Ints]:
    """The indices in each group, costliest first. Every member of a group pays the cost of its first.

    Groups are cut in two, where that saves most, until there are ``most`` or no cut saves more than ``worth``.

    >>> [group.tolist() for group in like_lengths(np.array([3, 90, 2, 88]), worth=5)]
    [[1, 3], [0, 2]]
    """
    groups = [np.argsort(-costs, kind="stable")]
    cuts = [_best_cut(costs[groups[0]])]
    while most is None or len(groups) < most:
        chosen = max(range(len(groups)), key=cuts.__getitem__)
        saving, place = cuts[chosen]
        if saving <= worth:
            break
        halves = np.split(groups[chosen], [place])
        groups[chosen : chosen + 1] = halves
        cuts[chosen : chosen + 1] = [_best_cut(costs[half]) for half in halves]
    return groups


def _best_cut(descending: Ints) -> tuple[int, int]:
    """What it saves, and where it is."""
    savings = (descending[0] - descending) * np.arange(len(descending), 0, -1)
    return int(savings.max()), int(savings.argmax())
