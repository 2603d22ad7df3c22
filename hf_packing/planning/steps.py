"""The plan of one optimizer step: which rank computes each example, and in which pass.

Passes are filled longest first, with examples that begin alike kept together, levelled by trades, and dealt to the
ranks by cost. It is a function of the tokens alone, so every rank comes to the same plan.
"""

import heapq
import math
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hf_packing.core.ragged import Ints
from hf_packing.planning.dealing import deal
from hf_packing.planning.step_costs import Floats, Form, Item, PassCosts, attention_cost

#: An item goes with its neighbour if that saves this share of its tokens, beside what all items have in common.
_WORTH_SHARING = 0.05
#: With one pass on each rank, the costliest may be so far above the mean. More passes even each other out.
_SLACK = 0.005
_TRADES_PER_PASS, _PARTNERS, _OFFERS = 4, 3, 64


class StepPlan(NamedTuple):
    #: For each rank equally many passes, each with the numbers of its items. One without items is idle.
    passes: list[list[Ints]]
    #: Of each pass, as (ranks, passes), in tokens with their attention.
    costs: Floats
    #: The size of the largest pass.
    largest: float


def plan_step(
    items: Sequence[Item], ranks: int, max_tokens: int, form: Form = Form.PACKED, shares_prefixes: bool = True
) -> StepPlan:
    """As few passes as fit ``max_tokens``. An item that is larger has a pass to itself.

    >>> items = [Item([np.array(ids)]) for ids in ([1, 2, 3, 4], [7, 8, 9], [1, 2, 3, 5], [6, 6])]
    >>> [[numbers.tolist() for numbers in own] for own in plan_step(items, 2, 6).passes]
    [[[0, 2]], [[1, 3]]]
    """
    by_kind: dict[Hashable, list[int]] = {}
    for number, item in enumerate(items):
        by_kind.setdefault(item.kind, []).append(number)
    kinds = [PassCosts([items[number] for number in own], form, shares_prefixes) for own in by_kind.values()]
    passes, costs, largest = list[Ints](), list[float](), 0.0
    for kind, own, divided in zip(kinds, by_kind.values(), _fitting_passes(kinds, ranks, max_tokens), strict=True):
        numbers = np.array(own)[kind.order]
        passes += [np.sort(numbers[members]) for members in divided]
        costs += map(kind.cost, divided)
        largest = max(largest, *map(kind.size, divided))
    idle = -len(passes) % ranks
    passes, costs = passes + [np.zeros(0, np.int64)] * idle, costs + [0.0] * idle
    dealt = deal(np.array(costs), ranks)
    return StepPlan([[passes[number] for number in own] for own in dealt], np.array(costs)[dealt], largest)


def _fitting_passes(kinds: list[PassCosts], ranks: int, max_tokens: int) -> list[list[Ints]]:
    """Each kind's passes. Their number rises until all fit."""
    alone = [kind.rows * kind.widths if kind.form == Form.PADDED else kind.tokens - kind.links for kind in kinds]
    counts = [max(1, math.ceil(np.minimum(tokens, max_tokens).sum() / max_tokens)) for tokens in alone]
    totals = [float(tokens.sum()) for tokens in alone]
    made: dict[tuple[int, int], tuple[list[Ints], float]] = {}
    while True:
        asked = _to_a_multiple(counts, totals, list(map(len, kinds)), ranks)
        slack = None if ranks == 1 else _SLACK * math.ceil(sum(asked) / ranks)
        for key in (key for key in enumerate(asked) if key not in made):
            kind = kinds[key[0]]
            passes = (
                _padded_passes(kind, key[1]) if kind.form == Form.PADDED else _fill(kind, key[1], max_tokens, slack)
            )
            made[key] = passes, sum(max(0.0, kind.size(each) - max_tokens) for each in passes if len(each) > 1)
        if not any(made[key][1] for key in enumerate(asked)):
            return [made[key][0] for key in enumerate(asked)]
        for number, count in enumerate(asked):
            if excess := made[number, count][1]:
                counts[number] = min(len(kinds[number]), count + max(1, int(excess / max_tokens / 4), count // 16))


def _to_a_multiple(counts: list[int], totals: list[float], most: list[int], ranks: int) -> list[int]:
    """Further passes go to the kinds whose passes are the largest."""
    counts = list(counts)
    for _ in range(-sum(counts) % ranks):
        divisible = [number for number, count in enumerate(counts) if count < most[number]]
        if divisible:
            counts[max(divisible, key=lambda number: totals[number] / counts[number])] += 1
    return counts


def _padded_passes(kind: PassCosts, count: int) -> list[Ints]:
    """The items are in order of width. A bisection finds the least size at which so many runs hold them all."""
    rows = np.append(0, kind.rows.cumsum())

    def edges(size: int) -> list[int]:
        found = [0]
        while found[-1] < len(kind) and len(found) <= count:
            stop = rows.searchsorted(rows[found[-1]] + size // max(1, kind.widths[found[-1]]), "right") - 1
            found.append(max(found[-1] + 1, int(stop)))
        return found

    low, high = 0, int(rows[-1] * kind.widths[0])
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if edges(middle)[-1] == len(kind) else (middle + 1, high)
    return _without_empty_passes(kind, [np.arange(*run) for run in pairwise(edges(low))], count)


def _fill(kind: PassCosts, count: int, max_tokens: int, slack: float | None) -> list[Ints]:
    """``count`` passes. With ``slack`` they are level, and without it they only have to fit."""
    everything = np.arange(len(kind))
    if count in (1, len(kind)):
        return np.array_split(everything, count)
    total = kind.cost(everything)
    limit = max_tokens * total / kind.size(everything)
    if slack is not None:  # each cut through a family adds to the mean, which a first try shows
        total = sum(map(kind.cost, _longest_first(kind, count, total / count)))
        limit = total / count * (1 + slack)
    passes = _without_empty_passes(kind, _longest_first(kind, count, limit), count)
    _level(kind, passes, max_tokens, slack)
    return passes


def _longest_first(kind: PassCosts, count: int, limit: float) -> list[Ints]:
    """Each family of items that begin alike goes to the lightest pass. What does not fit there waits its turn."""
    common = kind.links[1:].min()
    is_first = kind.links - common < _WORTH_SHARING * np.maximum(kind.tokens - common, 1)
    links = attention_cost(kind.links)
    base, sums = links[1:].min(), np.append(0, (kind.costs - links).cumsum())

    def family(start: int, stop: int) -> tuple[float, int, int]:
        return base - links[start] - sums[stop] + sums[start], start, stop

    waiting = [family(start, stop) for start, stop in pairwise([*np.flatnonzero(is_first).tolist(), len(kind)])]
    heapq.heapify(waiting)
    loads, passes = [(base, number) for number in range(count)], [list[int]() for _ in range(count)]
    while waiting:
        (negative, start, stop), (load, number) = heapq.heappop(waiting), loads[0]
        if load - negative > limit and stop - start > 1:
            room = limit - load + base - links[start] + sums[start]
            last = min(max(int(sums.searchsorted(room, "right")) - 1, start + 1), stop - 1)
            cuts = np.arange(last, max(start, last - 1 - (last - start) // 4), -1)
            cut = int(cuts[(links[cuts] + (sums[last] - sums[cuts]) / 2).argmin()])  # at a weak link, if one is near
            heapq.heappush(waiting, family(cut, stop))
            negative, start, stop = family(start, cut)
        passes[number] += range(start, stop)
        heapq.heapreplace(loads, (load - negative, number))
    return [np.sort(np.array(members, np.int64)) for members in passes]


def _without_empty_passes(kind: PassCosts, passes: list[Ints], count: int) -> list[Ints]:
    """The costliest are halved until there are ``count``."""

    def entry(members: Ints) -> tuple[float, int, Ints]:
        return -kind.cost(members) if len(members) > 1 else 1.0, members[0], members

    passes = [members for members in passes if len(members)]
    if len(passes) == count:
        return passes
    heap = sorted(map(entry, passes))
    while len(heap) < count:
        for half in np.array_split(heapq.heappop(heap)[2], 2):
            heapq.heappush(heap, entry(half))
    return [members for _, _, members in heap]


def _level(kind: PassCosts, passes: list[Ints], max_tokens: int, slack: float | None) -> None:
    """The costliest pass gives an item to one of the cheapest, or swaps one, while that helps."""
    costs, is_stuck = np.array(list(map(kind.cost, passes))), np.array([len(members) == 1 for members in passes])
    for _ in range(_TRADES_PER_PASS * len(passes) + 8):
        high = int(np.where(is_stuck, -1, costs).argmax())
        is_level = slack is None or costs[high] <= (1 + slack) * costs.mean()
        if is_stuck[high] or (is_level and kind.size(passes[high]) <= max_tokens):
            return
        is_stuck[high] = True
        for low in costs.argsort(kind="stable")[:_PARTNERS]:
            if costs[low] >= costs[high]:
                break
            traded = _best_trade(kind, passes[high], passes[low], costs[high], costs[low])
            new_costs = list(map(kind.cost, traded))
            if max(new_costs) < costs[high]:
                (passes[high], passes[low]), costs[[high, low]] = traded, new_costs
                is_stuck[[high, low]] = [len(members) == 1 for members in traded]
                break


def _best_trade(kind: PassCosts, high: Ints, low: Ints, high_cost: float, low_cost: float) -> tuple[Ints, Ints]:
    given, taken = high[:: 1 + len(high) // _OFFERS], low[:: 1 + len(low) // _OFFERS]
    offers = np.append(given, taken)
    in_high, in_low = (np.append(kind.added_costs(offers, members), 0) for members in (high, low))  # 0: nothing back
    new_high = high_cost - in_high[: len(given), None] + in_high[len(given) :]
    new_low = low_cost + in_low[: len(given), None] - in_low[len(given) :]
    row, column = divmod(int(np.maximum(new_high, new_low).argmin()), len(taken) + 1)
    back = taken[column : column + 1]
    kept = low[low != back[0]] if len(back) else low
    return np.sort(np.append(high[high != given[row]], back)), np.sort(np.append(kept, given[row]))
