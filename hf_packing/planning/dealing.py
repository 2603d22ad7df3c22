"""Dealing batches to ranks, so that none waits long for another."""

import numpy as np

from hf_packing.core.ragged import Ints, Numbers

_SWAPS_PER_RANK = 4


def deal(costs: Numbers, ranks: int) -> Ints:
    """The numbers of each rank's batches, as (ranks, batches). There must be equally many for each.

    In each round the costliest batch goes to the rank that has least, and then ranks swap batches while that helps.
    Each rank has its costliest first, so that ranks which wait for each other in every pass are level too.

    >>> deal(np.array([5, 1, 4, 2]), 2).tolist()
    [[0, 1], [2, 3]]
    """
    rounds = np.argsort(-costs.astype(np.float64), kind="stable").reshape(-1, ranks)
    dealt, loads = np.empty_like(rounds.T), np.zeros(ranks)
    for number, batches in enumerate(rounds):
        dealt[loads.argsort(kind="stable"), number] = batches
        loads += costs[dealt[:, number]]
    for _ in range(_SWAPS_PER_RANK * ranks if ranks > 1 and len(rounds) > 2 else 0):
        high = loads.argmax()
        moved = costs[dealt[high]].astype(np.float64) - costs[dealt]
        gains = np.minimum(moved, (loads[high] - loads)[:, None] - moved)
        other, number = np.unravel_index(gains.argmax(), gains.shape)
        if gains[other, number] <= 0:
            break
        dealt[[high, other], number] = dealt[[other, high], number]
        loads[[high, other]] += [-moved[other, number], moved[other, number]]
    return dealt
