"""What sequences of tokens have in common at their beginnings."""

from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from hf_packing.core.ragged import Ints, Numbers

# Sorting looks at so many tokens at a time, so that it never holds a copy of them all.
_STRETCH = 256


def in_prefix_order(sequences: Sequence[Numbers]) -> tuple[Ints, Ints]:
    """An order in which those that begin alike are neighbours, and how many tokens each shares with the one before.

    A sequence comes before its own prefixes. All must have one dtype.

    >>> [part.tolist() for part in in_prefix_order([np.array(s) for s in ([5, 6], [1], [5, 6, 7])])]
    [[2, 0, 1], [0, 2, 0]]
    """
    order = list(range(len(sequences)))
    ties = [(0, len(order), 0)]
    while ties:
        first, stop, depth = ties.pop()
        keys = {index: sequences[index][depth : depth + _STRETCH].tobytes() for index in order[first:stop]}
        order[first:stop] = sorted(keys, key=keys.__getitem__, reverse=True)
        for key, members in groupby(order[first:stop], keys.__getitem__):
            count = len(list(members))
            if count > 1 and len(key) == _STRETCH * sequences[0].itemsize:
                ties.append((first, first + count, depth + _STRETCH))
            first += count
    shared = [common_length(sequences[before], sequences[after]) for before, after in pairwise(order)]
    return np.array(order, np.int64), np.array([0, *shared][: len(order)], np.int64)


def common_length(one: Numbers, other: Numbers) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


def distinct_tokens(sequences: Sequence[Numbers]) -> int:
    """How many tokens a model computes if it computes each prefix once."""
    if len(sequences) == 1:
        return len(sequences[0])
    return sum(map(len, sequences)) - int(in_prefix_order(sequences)[1].sum())
