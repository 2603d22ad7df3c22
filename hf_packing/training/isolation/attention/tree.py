"""The distinct prefixes of a batch, laid out as one row, and attention in which each token sees its own example."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.core.ragged import Ints, offsets_of, ranges
from hf_packing.planning.prefixes import in_prefix_order
from hf_packing.training.batches.layout import Batch, Layout
from hf_packing.training.isolation.attention.kernels import Attention, States
from hf_packing.training.isolation.attention.pack_mask import NO_SHORTCUT, LazyMask, PackMask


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


class TreeMask(LazyMask):
    """The model's rule is applied to each token's place in its example, not in the row.

    A branch that is mostly new is attended to whole, like any example of a pack, which suits causal kernels.
    Of the others only the tail is, against the keys of its whole path.
    """

    def __init__(self, build: Callable[..., Any], request: Batch, tree: PrefixTree, implementation: str) -> None:
        super().__init__(build, {**request, c.ATTENTION_MASK: None}, implementation)
        self.tree = tree
        self.wholes = [branch for branch in tree.branches if 2 * branch.shared <= len(branch.path)]
        self.tails = [branch for branch in tree.branches if 2 * branch.shared > len(branch.path)]

    def whole(self) -> Any:
        rule, depths = self.request["mask_function"], self.tree.depths.to(self.device)
        ends = self.tree.subtree_ends.to(self.device)

        def on_the_path(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return (key <= query) & (query < ends[key]) & rule(row, head, depths[query], depths[key])

        return self.build(**{**self.request, **NO_SHORTCUT, "mask_function": on_the_path})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, function: Attention, module: torch.nn.Module, qkv: States, options: Batch) -> torch.Tensor:
        queries, keys, way_back = self._indices
        parts = [_gathered(states, *nodes) for states, nodes in zip(qkv, (queries, keys, keys), strict=True)]
        options = {name: option for name, option in options.items() if name != c.POSITION_IDS}
        wholes, *tails = zip(*parts, strict=True)
        outputs = [self._mask_of_wholes.attend(function, module, wholes, options)]
        for states, mask in zip(tails, self._masks_of_tails, strict=True):
            outputs.append(function(module, *states, mask if mask is None else mask.to(qkv[0].device), **options)[0])
        return torch.cat(outputs, dim=1).index_select(1, way_back.to(qkv[0].device))

    @cached_property
    def _indices(self) -> tuple[tuple[torch.Tensor, list[int]], tuple[torch.Tensor, list[int]], torch.Tensor]:
        """The nodes and the sizes of each call's queries, those of its keys, and where each node's output is."""
        wholes = np.concatenate([branch.path for branch in self.wholes])
        queries = [wholes, *(branch.path[branch.shared :] for branch in self.tails)]
        keys = [wholes, *(branch.path for branch in self.tails)]
        _, way_back = np.unique(np.concatenate(queries), return_index=True)
        of_queries, of_keys = (
            (torch.as_tensor(np.concatenate(parts), device=self.device), list(map(len, parts)))
            for parts in (queries, keys)
        )
        return of_queries, of_keys, torch.as_tensor(way_back, device=self.device)

    @cached_property
    def _mask_of_wholes(self) -> PackMask:
        lengths = np.array([len(branch.path) for branch in self.wholes])
        layout = Layout((1, int(lengths.sum())), offsets_of(lengths)[:-1], lengths)
        rule, depths = self.request["mask_function"], torch.as_tensor(ranges(0, lengths), device=self.device)

        def by_depth(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return rule(row, head, depths[query], depths[key])

        segments = (depths == 0).cumsum(0)[None]
        return PackMask(self.build, {**self.request, "mask_function": by_depth}, segments, layout, self.implementation)

    @cached_property
    def _masks_of_tails(self) -> list[torch.Tensor | None]:
        """FlashAttention needs none: it takes the queries for the last of the keys."""
        sizes = [
            {"q_offset": shared, "q_length": len(path) - shared, "kv_length": len(path)} for path, shared in self.tails
        ]
        return [self.build(**{**self.request, **NO_SHORTCUT, **size}) for size in sizes]


def _gathered(states: torch.Tensor, nodes: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
    parts = states.transpose(1, 2).index_select(1, nodes.to(states.device)).split(sizes, dim=1)
    return [part.transpose(1, 2) for part in parts]
