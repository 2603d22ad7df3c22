"""The distinct prefixes of a batch, laid out as one row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from hf_packing.core.ragged import Ints, ranges
from hf_packing.planning.prefixes import in_prefix_order
from hf_packing.training.isolation.layout import Layout


class Branch(NamedTuple):
    """An example that adds tokens to the tree."""

    #: The node of each of its tokens.
    path: Ints
    #: How many of those an earlier branch has added.
    shared: int


class PrefixTree:
    """Each node is a token with all that precedes it. Nodes are numbered depth first, and padding has none.

    ``ids`` and ``positions`` are those of the whole batch, flat. Without ``share``, only the padding is left out.
    """

    def __init__(self, layout: Layout, ids: Ints, positions: Ints, share: bool) -> None:
        self.batch_shape = layout.shape
        order, shared = np.arange(len(layout.starts)), np.zeros(len(layout.starts), np.int64)
        if share:  # the same token at another position is another node
            keys = positions.astype(np.int64) << 32 | ids
            spans = zip(layout.starts, layout.lengths, strict=True)
            order, shared = in_prefix_order([keys[start : start + length] for start, length in spans])
        starts, lengths = layout.starts[order], layout.lengths[order]
        node_of, path, count = np.zeros(len(ids), np.int64), np.zeros(0, np.int64), 0
        self.branches: list[Branch] = []
        for start, length, known in zip(starts.tolist(), lengths.tolist(), shared.tolist(), strict=True):
            path = np.append(path[:known], np.arange(count, count + length - known))
            node_of[start : start + length] = path
            count += length - known
            if known < length:
                self.branches.append(Branch(path, known))
        #: For each node, how many tokens precede it in its example.
        self.depths = torch.from_numpy(ranges(shared, lengths - shared))
        ends = np.zeros(count, np.int64)
        for branch in self.branches:
            ends[branch.path] = branch.path[-1] + 1
        #: Node ``k`` is in the prefix of node ``q`` exactly if ``k <= q < subtree_ends[k]``.
        self.subtree_ends = torch.from_numpy(ends)
        #: As ``join_outputs`` asks: the one row is the only group.
        self.shapes = [(1, count)]
        self.node_of = torch.from_numpy(node_of)
        self.first_token = torch.from_numpy(ranges(starts + shared, lengths - shared))

    def __len__(self) -> int:
        return len(self.depths)

    def compress(self, values: torch.Tensor) -> torch.Tensor:
        """From (rows, width, ...) to (1, nodes, ...)."""
        self.first_token = self.first_token.to(values.device)
        return values.flatten(0, 1).index_select(0, self.first_token)[None]

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """From one (1, nodes, ...) back to the batch. Padding gets the values of the first node."""
        self.node_of = self.node_of.to(parts[0].device)
        return parts[0][0].index_select(0, self.node_of).unflatten(0, self.batch_shape)
