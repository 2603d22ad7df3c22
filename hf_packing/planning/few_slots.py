"""Packing under a tight limit on examples, where best-fit leaves the short ones to fill packs among themselves."""

from bisect import bisect_left, bisect_right

from hf_packing.planning.best_fit import best_fit
from hf_packing.planning.patterns import Histogram, Pattern

# Work is counted in lengths looked up, never by the clock, so that every machine finds the same plan.
_MAX_STEPS = 1_000_000
# How many lengths are tried for the last slot but one, in search of an exact fill.
_TRIES = 8


def fill_slots(histogram: Histogram, capacity: int, max_examples: int) -> list[Pattern]:
    """Open each pack with the longest example left, and fill it with long examples.

    Whenever the examples left need more packs by their number than by their tokens, spare slots go to short ones.
    """
    stock, patterns = _Stock(histogram), []
    while stock.lengths and stock.steps < _MAX_STEPS:
        lacks_slots = stock.examples * capacity >= stock.tokens * max_examples
        longest = stock.lengths[-1]
        stock.add(longest)
        room = capacity - longest
        for slots in range(max_examples - 1, 0, -1):
            short = _short_length(stock, room, slots) if lacks_slots and slots > 1 else 0
            length = short or stock.longest_up_to(room)
            if not length:
                break
            stock.add(length)
            room -= length
        patterns.append(stock.close_pack())
    return patterns + best_fit(stock.left, capacity, max_examples).patterns()


class _Stock:
    """The examples that are left, and the open pack, whose examples are still counted among them."""

    def __init__(self, histogram: Histogram) -> None:
        self.left = dict(histogram)
        self.lengths = sorted(histogram)
        self.examples = sum(histogram.values())
        self.tokens = sum(length * count for length, count in histogram.items())
        self.pack: Histogram = {}
        self.steps = 0

    def spare(self, length: int) -> int:
        self.steps += 1
        return self.left[length] - self.pack.get(length, 0)

    def longest_up_to(self, room: int, beside: int = 0) -> int:
        """Zero if there is none. One example of the length ``beside`` counts as taken."""
        for index in reversed(range(bisect_right(self.lengths, room))):
            length = self.lengths[index]
            if self.spare(length) > (1 if length == beside else 0):
                return length
        return 0

    def add(self, length: int) -> None:
        self.pack[length] = self.pack.get(length, 0) + 1

    def close_pack(self) -> Pattern:
        """Take out as many packs like the open one as there are examples for."""
        items, self.pack = list(self.pack.items()), {}
        packs = min(self.left[length] // copies for length, copies in items)
        for length, copies in items:
            self.left[length] -= packs * copies
            self.examples -= packs * copies
            self.tokens -= packs * copies * length
            if not self.left[length]:
                del self.left[length], self.lengths[bisect_left(self.lengths, length)]
        return Pattern(packs, items)


def _short_length(stock: _Stock, room: int, slots: int) -> int:
    """The shortest length after which the other slots can still fill the room. Zero if there is none."""
    lengths = stock.lengths
    first = bisect_left(lengths, room - (slots - 1) * lengths[-1])
    best, best_fill, tries = 0, 0, 0
    for index in range(first, bisect_right(lengths, room - lengths[0])):
        length = lengths[index]
        if not stock.spare(length):
            continue
        if slots > 2:
            return length
        fill = length + stock.longest_up_to(room - length, beside=length)
        if fill > best_fill:
            best, best_fill = length, fill
        tries += 1
        if fill == room or tries == _TRIES:
            break
    return best
