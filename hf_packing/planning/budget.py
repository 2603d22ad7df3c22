"""Named limits on a pack. Each example has a cost under each limit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_packing.core.ragged import Ints

TOKENS, TARGET_TOKENS, EXAMPLES = "max_length", "max_target_length", "max_examples"
#: By the name of a limit: what each example, or each pack, costs under it.
Costs = Mapping[str, Ints]
#: The costs under one limit, and its capacity.
Side = tuple[Ints, int]

# Limits with no common multiple below this are compared in this many steps.
_FINEST_SCALE = 2**16


class Limit(NamedTuple):
    """The most that the examples of one pack may cost together."""

    #: As users know it from the options, for messages.
    name: str
    capacity: int
    #: The column that holds the cost, for a limit that users have named themselves.
    column: str | None = None


@dataclass(frozen=True)
class Budget:
    """All the limits on a pack. The empty budget admits anything."""

    limits: tuple[Limit, ...] = ()
    #: Whether a prefix that several examples have counts only once against ``max_length``.
    shares_prefixes: bool = False

    def capacity(self, name: str) -> int | None:
        return next((limit.capacity for limit in self.limits if limit.name == name), None)

    def without(self, name: str) -> "Budget":
        return Budget(tuple(limit for limit in self.limits if limit.name != name), self.shares_prefixes)

    def sides(self, costs: Costs) -> list[Side]:
        return [(costs[limit.name], limit.capacity) for limit in self.limits]

    def fill(self, loads: Costs) -> NDArray[np.float64]:
        """For each pack, the largest share that it uses of any limit."""
        shares: NDArray[np.float64] = np.max([load / capacity for load, capacity in self.sides(loads)], axis=0)
        return shares


def as_one_side(sides: list[Side]) -> Side:
    """One limit that implies all of these. Each example pays the largest share that it needs of any."""
    if len(sides) == 1:
        return sides[0]
    capacities = [capacity for _, capacity in sides]
    scale = min(math.lcm(*capacities), max(_FINEST_SCALE, *capacities))
    rounded_up = [-(-costs * scale // capacity) for costs, capacity in sides]
    return np.max(rounded_up, axis=0), scale
