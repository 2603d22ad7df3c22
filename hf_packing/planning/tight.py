"""Best-fit decreasing, improved by refilling packs with exact subset sums."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator

from hf_packing.core.ragged import group_sums
from hf_packing.planning.best_fit import best_fit
from hf_packing.planning.few_slots import fill_slots
from hf_packing.planning.patterns import Histogram, Pattern, PatternTable, contents, count_packs
from hf_packing.planning.subset_sum import fullest_subset, step_cost

# Work is counted in bitset steps, never by the clock, so that every machine finds the same plan.
_MAX_STEPS = 500_000
_CLOSE_ENOUGH = 50_000
_STEPS_PER_EXAMPLE = 50
_MAX_STEPS_PER_PACK = 20_000
# Room for more than this many of the longest example is filled greedily; only the rest is searched.
_SEARCH_WIDTH = 8


def tight(histogram: Histogram, capacity: int, max_examples: int | None, bound: int) -> PatternTable:
    """The best of three plans: best-fit, best-fit with its open packs refilled, and every pack refilled.

    Neither refill wins everywhere, and either can lose to best-fit. The search ends at ``bound``.
    Where packs run out of slots for examples, a fourth plan spends those with care.
    """
    table = best_fit(histogram, capacity, max_examples)
    packs = int(table.packs.sum())
    # Best-fit is within a hair of the bound on most large inputs, where a search would find next to nothing.
    if packs <= bound + packs // _CLOSE_ENOUGH:
        return table
    best = table.patterns()
    budget = min(_MAX_STEPS, _STEPS_PER_EXAMPLE * sum(histogram.values()))
    full: list[Pattern] = []
    unfilled: list[Pattern] = []
    for pattern in best:
        (full if pattern.tokens == capacity else unfilled).append(pattern)
    best = min(best, full + _Refill(contents(unfilled), capacity, max_examples).run(budget), key=count_packs)
    if full and count_packs(best) > bound:
        best = min(best, _Refill(histogram, capacity, max_examples).run(budget), key=count_packs)
    if max_examples and count_packs(best) > bound and max_examples in group_sums(table.copies, table.offsets):
        best = min(best, fill_slots(histogram, capacity, max_examples), key=count_packs)
    return PatternTable.of(best)


class _Refill:
    """Opens each pack with the longest example left, and fills it as exactly as it can."""

    def __init__(self, histogram: Histogram, capacity: int, max_examples: int | None) -> None:
        self.left = dict(histogram)
        self.lengths = sorted(histogram)
        self.capacity = capacity
        self.max_examples = max_examples
        self.steps = 0

    def run(self, budget: int) -> list[Pattern]:
        patterns = []
        while self.left and self.steps < budget:
            pack = self._next_pack()
            packs = min(self.left[length] // copies for length, copies in pack.items())
            for length, copies in pack.items():
                self.left[length] -= packs * copies
                if not self.left[length]:
                    del self.left[length], self.lengths[bisect_left(self.lengths, length)]
            patterns.append(Pattern(packs, list(pack.items())))
        return patterns + best_fit(self.left, self.capacity, self.max_examples).patterns()

    def _next_pack(self) -> Counter[int]:
        longest = self.lengths[-1]
        pack = Counter({longest: 1})
        room = self.capacity - longest
        if self.max_examples:
            room = self._add_short(pack, room, self.max_examples - 1)
        room = self._add_long(pack, room)
        offered: list[tuple[int, int]] = []
        chosen, steps = fullest_subset(self._offer(pack, room, offered), room)
        self.steps += steps + len(pack)
        for position in chosen:
            length, copies = offered[position]
            pack[length] += copies
        if self.max_examples and pack.total() > self.max_examples:
            return Counter(sorted(pack.elements())[-self.max_examples :])
        return pack

    def _add_short(self, pack: Counter[int], room: int, slots: int) -> int:
        """Spend spare slots on the shortest examples, which would otherwise end in near-empty packs."""
        longest = self.lengths[-1]
        for length in self.lengths:
            spare = ((slots - 1) * longest - room) // max(1, longest - length)
            copies = min(self.left[length] - pack[length], room // length, slots, spare)
            if copies <= 0:
                break
            pack[length] += copies
            room -= length * copies
            slots -= copies
        return room

    def _add_long(self, pack: Counter[int], room: int) -> int:
        for length in reversed(self.lengths):
            spare = room // length - _SEARCH_WIDTH
            if spare <= 0:
                break
            copies = min(self.left[length] - pack[length], spare)
            if copies:
                pack[length] += copies
                room -= length * copies
        return room

    def _offer(self, pack: Counter[int], room: int, offered: list[tuple[int, int]]) -> Iterator[int]:
        """Sizes for the search, longest first, in bundles of 1, 2, 4... copies. Notes each in ``offered``."""
        limit = _MAX_STEPS_PER_PACK // step_cost(room)
        for index in reversed(range(bisect_right(self.lengths, room))):
            length = self.lengths[index]
            available, bundle = min(self.left[length] - pack.get(length, 0), room // length), 1
            while available:
                copies = min(bundle, available)
                offered.append((length, copies))
                yield length * copies
                available -= copies
                bundle *= 2
            if len(offered) > limit:
                return
