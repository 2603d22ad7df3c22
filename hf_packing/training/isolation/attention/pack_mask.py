"""``PackMask``: the model's own rule of who sees whom, applied to each example and never to a whole row."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from transformers.masking_utils import and_masks, packed_sequence_mask_function, sdpa_mask

from hf_packing.core.errors import IsolationError
from hf_packing.planning.like_lengths import like_lengths
from hf_packing.training.batches.layout import Batch, Layout
from hf_packing.training.isolation.attention import kernels
from hf_packing.training.isolation.attention.kernels import Attention, States
from hf_packing.training.isolation.groups import PaddedGroups

#: What one more call of attention costs, in pairs of tokens.
_CALL_COST = {"cpu": 2**12}
_ACCELERATOR_CALL_COST = 2**18
_QUERIES_AT_ONCE = 512
NO_SHORTCUT = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def whole_mask(build: Callable[..., Any], request: Batch, segments: torch.Tensor) -> Any:
    """One mask for whole rows, in the form that the attention implementation takes."""
    rule = and_masks(request["mask_function"], packed_sequence_mask_function(segments))
    return build(**{**request, **NO_SHORTCUT, "mask_function": rule})


class LazyMask(ABC):
    """Stands in for a mask. ``request`` is what the model asked of ``build``, with any window or chunks in its rule."""

    def __init__(self, build: Callable[..., Any], request: Batch, implementation: str) -> None:
        self.build = build
        self.request = request
        self.implementation = implementation
        self.is_for_flash = "flash" in implementation
        self.device = torch.device(request["device"])

    @abstractmethod
    def whole(self) -> Any:
        """The mask itself, for whole rows."""

    @abstractmethod
    def attend(self, function: Attention, module: torch.nn.Module, qkv: States, options: Batch) -> torch.Tensor:
        """Takes (rows, heads, width, size) and gives (rows, width, heads, size), as ``function`` does."""


class PackMask(LazyMask):
    """For rows of whole examples."""

    def __init__(
        self, build: Callable[..., Any], request: Batch, segments: torch.Tensor, layout: Layout, implementation: str
    ) -> None:
        super().__init__(build, request, implementation)
        self.segments = segments
        self.layout = layout

    def whole(self) -> Any:
        return whole_mask(self.build, self.request, self.segments)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, function: Attention, module: torch.nn.Module, qkv: States, options: Batch) -> torch.Tensor:
        states = [tensor.transpose(1, 2) for tensor in qkv]
        if any(tensor.shape[:2] != self.layout.shape for tensor in states):
            raise IsolationError("the model attends to more than the tokens of the pack")
        if self.is_for_flash:
            return kernels.flash(function, module, states, self.layout, options)
        if self.implementation == "sdpa" and kernels.varlen_takes(states, options) and self.reach is not None:
            return kernels.varlen(states, self.layout, self.reach, options.get("scaling"))
        outputs = []
        for mask, *parts in zip(self._group_masks, *map(self._groups.split, states), strict=True):
            mask = mask if mask is None else mask.to(qkv[0].device)
            causal = {"is_causal": self.reach[1] == 0} if mask is None and self.reach else {}
            outputs.append(function(module, *(part.transpose(1, 2) for part in parts), mask, **options | causal)[0])
        return self._groups.join(outputs)

    @cached_property
    def _groups(self) -> PaddedGroups:
        worth = _CALL_COST.get(self.device.type, _ACCELERATOR_CALL_COST)
        return PaddedGroups(self.layout, like_lengths(self.layout.lengths**2, worth=worth))

    @cached_property
    def _group_masks(self) -> list[torch.Tensor | None]:
        return [self._group_mask(index) for index in range(len(self._groups.shapes))]

    def _group_mask(self, index: int) -> torch.Tensor | None:
        """sdpa is fastest with no mask, so it gets none where it needs none."""
        real, length = self._groups.real[index], self._groups.shapes[index][1]
        if self.implementation == "sdpa" and self.reach is not None and self.reach[0] >= length - 1:
            if self.reach[1] == 0:
                return None
            if self.reach[1] >= length - 1:
                return None if real.all() else real[:, None, None, :].to(self.device)
        return self.build(**self._request_for(index))

    def _request_for(self, index: int) -> Batch:
        """The model's request, for one group in place of the batch."""
        tokens, real = self._groups.tokens[index].to(self.device), self._groups.real[index].to(self.device)
        rows, places = tokens[:, 0] // self.layout.shape[1], tokens % self.layout.shape[1]
        in_the_batch = self.request["mask_function"]

        def rule(example: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return in_the_batch(rows[example], head, places[example, query], places[example, key]) & real[example, key]

        sizes = {"batch_size": len(tokens), "q_length": tokens.shape[1], "kv_length": tokens.shape[1]}
        return {**self.request, **NO_SHORTCUT, **sizes, "mask_function": rule}

    @cached_property
    def reach(self) -> tuple[int, int] | None:
        """How far back and ahead every token sees within its example, or None if the rule is not that simple."""
        longest = self._groups.shapes[0][1]
        back, ahead = (int(self._seen(0, query, 1)[0].sum()) - 1 for query in (longest - 1, 0))
        for index, (_, length) in enumerate(self._groups.shapes):
            real, places = self._groups.real[index].to(self.device), torch.arange(length, device=self.device)
            for first in range(0, length, _QUERIES_AT_ONCE):
                queries = places[first : first + _QUERIES_AT_ONCE]
                expected = (places >= queries[:, None] - back) & (places <= queries[:, None] + ahead)
                differs = self._seen(index, first, len(queries)) != (expected & real[:, None, :])
                if (differs & real[:, queries, None]).any():
                    return None
        return back, ahead

    def _seen(self, index: int, first: int, count: int) -> torch.Tensor:
        """What some queries of a group see, as (examples, queries, keys)."""
        return sdpa_mask(**self._request_for(index) | {"q_offset": first, "q_length": count})[:, 0]
