"""Best-fit decreasing on a histogram: identical packs are filled as one group."""

from bisect import bisect_left

from hf_packing.planning.patterns import Histogram, Pattern

# Packs in the group, their (length, copies) pairs, and the examples that each may still take.
_Group = tuple[int, list[tuple[int, int]], int]


def best_fit(histogram: Histogram, capacity: int, max_examples: int | None = None) -> list[Pattern]:
    """The packs that placing examples one by one, longest first, in the fullest pack with room would give."""
    closed: list[Pattern] = []
    groups: dict[int, list[_Group]] = {}
    rooms: list[int] = []  # the sorted keys of `groups`
    shortest = min(histogram, default=0)

    def put(room: int, packs: int, items: list[tuple[int, int]], slots: int) -> None:
        if room < shortest or not slots:
            closed.append(Pattern(packs, items))
        elif room in groups:
            groups[room].append((packs, items, slots))
        else:
            groups[room] = [(packs, items, slots)]
            rooms.insert(bisect_left(rooms, room), room)

    for length in sorted(histogram, reverse=True):
        left = histogram[length]
        while left:
            index = bisect_left(rooms, length)
            if index < len(rooms):
                room = rooms[index]
                packs, items, slots = groups[room].pop()
                if not groups[room]:
                    del groups[room], rooms[index]
            else:
                room, packs, items, slots = capacity, left, [], max_examples or capacity
            # A pack that takes one example is the best fit for the next one too, while that fits.
            copies = 1 if room < 2 * length else min(room // length, slots, left)
            used = packs if packs * copies <= left else left // copies
            if used < packs and items:
                put(room, packs - used, items.copy(), slots)
            items.append((length, copies))
            put(room - length * copies, used, items, slots - copies)
            left -= used * copies
    return closed + [Pattern(packs, items) for group in groups.values() for packs, items, _ in group]
