"""Packs in which examples that begin alike, or that are of one group, lie together.

Examples are gathered from the leaves of their tree of prefixes to its root. Under each node they form clusters that
pay for the node's prefix once. The ordinary planner then packs clusters, so every limit holds as it does elsewhere.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hf_packing.core.errors import MAX_PACK_TOKENS
from hf_packing.core.ragged import Ints, Numbers, offsets_of
from hf_packing.planning.arrays import Seed
from hf_packing.planning.budget import TOKENS, Costs
from hf_packing.planning.plan import Plan, PlanOptions, make_plan
from hf_packing.planning.prefixes import distinct_tokens, in_prefix_order

#: A pack stores at most this many times ``max_length``, since a batch holds every copy.
MOST_COPIES = 64
#: Clusters are harder to pack than examples, so none is formed that saves less than this share of its tokens.
_WORTH = 0.05


class _Cluster(NamedTuple):
    """Some items that go into one pack."""

    members: list[int]
    #: No fewer than their distinct tokens.
    tokens: int


class SharingPlanner:
    """Plans items, which are examples or bundles.

    Args:
        costs: Each item's cost under each limit. That under ``max_length`` is its own distinct tokens.
        stored: Each item's tokens, with every copy.
        examples: The tokens of each item's examples. None if nothing is to be shared.
    """

    def __init__(
        self, costs: Costs, stored: Ints, examples: Sequence[Numbers] | None, options: PlanOptions, seed: Seed
    ) -> None:
        self.tokens = costs[TOKENS]
        self.other_costs = {name: values for name, values in costs.items() if name != TOKENS}
        self.stored = stored
        self.examples = examples
        self.options = options
        self.budget = options.budget
        self.seed = seed
        self.most_stored = min(MOST_COPIES * options.max_length, MAX_PACK_TOKENS)

    def plan(self, groups: Ints | None) -> Plan:
        """``groups`` has a number for each item. A group is parted only if no pack can hold it."""
        clusters = [_Cluster([item], tokens) for item, tokens in enumerate(self.tokens.tolist())]
        if groups is not None:
            by_group: dict[int, list[_Cluster]] = {}
            for group, cluster in zip(groups.tolist(), clusters, strict=True):
                by_group.setdefault(group, []).append(cluster)
            clusters = [joined for members in by_group.values() for joined in self._of_group(members)]
        packs = self._gather(clusters, _WORTH)
        indices = np.array([item for pack in packs for item in pack.members], np.int64)
        bound = -(-int(self.tokens.sum()) // self.options.max_length) if self.examples is None else 1
        return Plan(indices, offsets_of(np.array([len(pack.members) for pack in packs], np.int64)), bound)

    def _of_group(self, clusters: list[_Cluster]) -> list[_Cluster]:
        joined = self._gather(clusters, worth=0)
        if len(joined) == 1 or self.examples is None:
            return joined
        # Clusters are compared by their first examples, and a bundle's others may have more in common.
        members = [item for cluster in clusters for item in cluster.members]
        tokens = distinct_tokens([ids for item in members for ids in self.examples[item]])
        others = [
            values[members].sum() <= (self.budget.capacity(name) or 0) for name, values in self.other_costs.items()
        ]
        fits = tokens <= self.options.max_length and self.stored[members].sum() <= self.most_stored and all(others)
        return [_Cluster(members, tokens)] if fits else joined

    def _gather(self, clusters: list[_Cluster], worth: float) -> list[_Cluster]:
        """As few clusters as the limits allow."""
        if self.examples is None or len(clusters) < 2:
            return self._join(clusters, 0)
        order, shared = in_prefix_order([self.examples[cluster.members[0]][0] for cluster in clusters])
        root = int(shared[1:].min())
        # The nodes on the path to the latest leaf: how deep each is, and what has been gathered under it.
        path: list[tuple[int, list[_Cluster]]] = [(root, [])]
        for index, next_shared in zip(order.tolist(), [*shared[1:].tolist(), root], strict=True):
            finished = [clusters[index]]
            while path[-1][0] > next_shared:
                depth, under = path.pop()
                under += finished
                parent = max(path[-1][0], next_shared)
                own_tokens = sum(cluster.tokens - parent for cluster in under)
                finished = self._join(under, depth) if (depth - parent) * len(under) >= worth * own_tokens else under
            if path[-1][0] < next_shared:
                path.append((next_shared, []))
            path[-1][1].extend(finished)
        return self._join(path[0][1], root)

    def _join(self, clusters: list[_Cluster], depth: int) -> list[_Cluster]:
        """Pack clusters that all begin with the same ``depth`` tokens."""
        if len(clusters) < 2:
            return clusters
        room, own = self.options.max_length - depth, np.array([cluster.tokens - depth for cluster in clusters])
        members = [item for cluster in clusters for item in cluster.members]
        firsts = offsets_of(np.array([len(cluster.members) for cluster in clusters]))[:-1]
        costs = {name: np.add.reduceat(values[members], firsts) for name, values in self.other_costs.items()}
        stored = np.add.reduceat(self.stored[members], firsts)
        if own.sum() <= room and all(costs[name].sum() <= (self.budget.capacity(name) or 0) for name in costs):
            packs = [list(range(len(clusters)))]
        elif room:
            packs = list(make_plan({TOKENS: own.clip(1), **costs}, replace(self.options, max_length=room), self.seed))
        else:
            return clusters
        packs = [pack[start:stop] for pack in packs for start, stop in self._within_store(stored[pack])]
        return [
            _Cluster([item for index in pack for item in clusters[index].members], depth + int(own[pack].sum()))
            for pack in packs
        ]

    def _within_store(self, stored: Ints) -> list[tuple[int, int]]:
        """Runs that each store no more than a pack may."""
        edges, total = [0], 0
        for index, size in enumerate(stored.tolist()):
            if index and total + size > self.most_stored:
                edges.append(index)
                total = 0
            total += size
        return list(pairwise([*edges, len(stored)]))
