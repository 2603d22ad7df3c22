"""Best-fit decreasing on a histogram: identical packs are filled as one group."""

from heapq import heappop, heappush
from typing import TypeAlias

import numpy as np

from hf_packing.core.ragged import offsets_of
from hf_packing.planning.patterns import Histogram, PatternTable

# Packs in the group, its latest placement, the examples that each pack may still take, and the next group with as
# much room. There is no list in it: with one for each group, the garbage collector took a third of the time.
_Group: TypeAlias = "tuple[int, int, int, _Group | None]"
_EMPTY = -1


def best_fit(histogram: Histogram, capacity: int, max_examples: int | None = None) -> PatternTable:
    """The packs that placing examples one by one, longest first, in the fullest pack with room would give."""
    placements: list[int] = []  # in threes: the placement before it in the same packs, a length, and its copies
    placed = 0
    finished: list[int] = []  # in twos: a group's packs, and its last placement
    groups: dict[int, _Group] = {}  # by room
    # Each key of `groups` is in one of these two. Lengths only fall, so the best fit is always the last of `fitting`.
    fitting: list[int] = []
    too_small: list[int] = []  # negated, as a heap
    shortest = min(histogram, default=0)

    for length in sorted(histogram, reverse=True):
        while too_small and -too_small[0] >= length:
            fitting.append(-heappop(too_small))
        left = histogram[length]
        while left:
            if fitting:
                room = fitting[-1]
                packs, latest, slots, others = groups[room]
            else:
                room, packs, latest, slots, others = capacity, left, _EMPTY, max_examples or capacity, None
            # A pack that takes one example is the best fit for the next one too, while that fits.
            copies = 1 if room < 2 * length else min(room // length, slots, left)
            used = packs if packs * copies <= left else left // copies
            left -= used * copies
            placements += (latest, length, copies)

            if others:
                groups[room] = (packs - used, latest, slots, others) if used < packs else others
            elif fitting:
                del groups[room]
                if used < packs:
                    groups[room] = (packs - used, latest, slots, None)
                else:
                    fitting.pop()

            room -= length * copies
            if room < shortest or slots == copies:
                finished += (used, placed)
            else:
                others = groups.get(room)
                groups[room] = (used, placed, slots - copies, others)
                if room >= length:
                    fitting.append(room)
                elif not others:
                    heappush(too_small, -room)
            placed += 1

    for group in groups.values():
        finished += _oldest_first(group)
    return _traced(finished, placements)


def _oldest_first(group: "_Group | None") -> list[int]:
    """The packs and the last placement of each group with this room."""
    backwards: list[int] = []
    while group:
        packs, latest, _, group = group
        backwards += (latest, packs)
    return backwards[::-1]


def _traced(finished: list[int], placements: list[int]) -> PatternTable:
    """Follow all groups at once from their last placement back to their first."""
    packs, latest = np.fromiter(finished, np.int64, len(finished)).reshape(-1, 2).T
    before, lengths, copies = np.fromiter(placements, np.int64, len(placements)).reshape(-1, 3).T.copy()
    owners, depths, steps = np.arange(len(packs)), np.zeros(len(packs), np.int64), []
    while len(owners):
        steps.append((owners, latest))
        depths[owners] = len(steps)
        latest = before[latest]
        goes_on = latest != _EMPTY
        owners, latest = owners[goes_on], latest[goes_on]
    offsets = offsets_of(depths)
    entries = np.empty(offsets[-1], np.int64)
    for back, (owners, latest) in enumerate(steps, 1):
        entries[offsets[1:][owners] - back] = latest
    return PatternTable(packs, offsets, lengths[entries], copies[entries])
