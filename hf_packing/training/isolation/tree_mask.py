"""``TreeMask``: attention for a row of distinct prefixes, in which each token sees its own example."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.core.ragged import offsets_of, ranges
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.layout import Layout
from hf_packing.training.isolation.pack_mask import NO_SHORTCUT, LazyMask, PackMask
from hf_packing.training.isolation.tree import PrefixTree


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
    def attend(
        self,
        function: Callable[..., Any],
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: Batch,
    ) -> torch.Tensor:
        queries, keys, way_back = self._indices
        parts = [_gathered(query, *queries), _gathered(key, *keys), _gathered(value, *keys)]
        options = {name: option for name, option in options.items() if name != c.POSITION_IDS}
        wholes, *tails = zip(*parts, strict=True)
        outputs = [self._mask_of_wholes.attend(function, module, *wholes, options)]
        for states, mask in zip(tails, self._masks_of_tails, strict=True):
            outputs.append(function(module, *states, mask if mask is None else mask.to(query.device), **options)[0])
        return torch.cat(outputs, dim=1).index_select(1, way_back.to(query.device))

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
