"""The distinct prefixes of a batch, laid out as one row."""

import numpy as np
import torch

from hf_packing.core.ragged import Ints, ranges
from hf_packing.planning.prefixes import in_prefix_order
from hf_packing.training.batches.layout import Layout
from hf_packing.training.batches.transfers import Indices
from hf_packing.training.isolation.attention.rules import Rule
from hf_packing.training.isolation.attention.spans import Spans


class Prefixes:
    """The examples in an order, with the tokens that each has in common with the one before.

    ``ids`` and ``positions`` are those of the whole batch, flat. Without them, nothing is shared.
    """

    def __init__(self, layout: Layout, ids: Ints | None = None, positions: Ints | None = None) -> None:
        order, shared = np.arange(len(layout.starts)), np.zeros(len(layout.starts), np.int64)
        if ids is not None and positions is not None:  # the same token at another position is another node
            keys = positions.astype(np.int64) << 32 | ids
            examples = zip(layout.starts, layout.lengths, strict=True)
            order, shared = in_prefix_order([keys[start : start + length] for start, length in examples])
        self.batch_shape, self.starts, self.lengths = layout.shape, layout.starts[order], layout.lengths[order]
        self.shared = shared
        #: The tokens that a tree leaves out, and the keys that it must gather in each layer.
        self.saved, self.gathered = int(shared.sum()), int(self.lengths[shared < self.lengths].sum())


class PrefixTree:
    """Each node is a token with all that precedes it. Nodes are numbered depth first, and padding has none."""

    def __init__(self, prefixes: Prefixes, device: torch.device) -> None:
        self.batch_shape, shared, added = prefixes.batch_shape, prefixes.shared, prefixes.lengths - prefixes.shared
        node_of, path = np.zeros(self.batch_shape[0] * self.batch_shape[1], np.int64), np.zeros(0, np.int64)
        ends, paths, count = np.zeros(added.sum(), np.int64), [], 0
        for start, known, new in zip(prefixes.starts.tolist(), shared.tolist(), added.tolist(), strict=True):
            path, count = np.append(path[:known], np.arange(count, count + new)), count + new
            node_of[start : start + len(path)] = path
            if new:
                ends[path] = count
                paths.append(path)
        queries, keys = (Layout.of_one_row(lengths[added > 0]) for lengths in (added, prefixes.lengths))
        self.spans = Spans(queries, keys, np.concatenate(paths) if keys.shape != queries.shape else None)
        arrays = Indices(node_of, ranges(prefixes.starts + shared, added), ranges(shared, added), ends).on(device)
        # Node `k` is in the prefix of node `q` exactly if `k <= q < subtree_ends[k]`.
        self._node_of, self._first_token, self._depths, self._subtree_ends = arrays

    def __len__(self) -> int:
        return len(self._depths)

    def compress(self, values: torch.Tensor) -> torch.Tensor:
        """From (rows, width, ...) to (1, nodes, ...)."""
        return values.flatten(0, 1).index_select(0, self._first_token.to(values.device))[None]

    def expand(self, values: torch.Tensor) -> torch.Tensor:
        """The reverse of ``compress``. Padding gets the values of the first node."""
        return values[0].index_select(0, self._node_of.to(values.device)).unflatten(0, self.batch_shape)

    def on_paths(self, rule: Rule, device: torch.device) -> Rule:
        """A rule for the row of nodes, which applies the model's to each token's place in its example."""
        depths, ends = self._depths.to(device), self._subtree_ends.to(device)

        def on_the_path(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return (key <= query) & (query < ends[key]) & rule(row, head, depths[query], depths[key])

        return on_the_path
