"""``LazyMask``: the model's own rule of who sees whom, applied to each span and never to a whole row."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from transformers.masking_utils import and_masks, packed_sequence_mask_function, padding_mask_function

from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.training.batches.layout import FLASH_ARGUMENTS, Batch
from hf_packing.training.isolation.attention.call import Call
from hf_packing.training.isolation.attention.kernels import Attention, States, flash, varlen, varlen_takes
from hf_packing.training.isolation.attention.rules import ALL, NO_SHORTCUT, Reach, Rule, reach_of


class LazyMask:
    """Stands in for a mask. ``request`` is what the model asked of ``build``, with any window or chunks in its rule."""

    def __init__(self, build: Callable[..., Any], request: Batch, implementation: str, call: Call) -> None:
        self.build = build
        self.request = request
        self.implementation = implementation
        self.is_for_flash = "flash" in implementation
        self.call = call
        self._masks: dict[torch.device, list[torch.Tensor | None]] = {}
        if not (torch.compiler.is_compiling() or call.whole or self.is_for_flash):
            self._reach = self._find_reach()  # now, so that no layer waits for what it may read

    def whole(self) -> Any:
        """The mask itself, for whole rows, in the form that the attention implementation takes."""
        rule, tree = self.request["mask_function"], self.call.tree
        if tree is None:
            rule = and_masks(rule, packed_sequence_mask_function(self.call.segments))
        else:
            rule = tree.on_paths(rule, self.request["device"])
        return self.build(**{**self.request, **NO_SHORTCUT, "mask_function": rule})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, function: Attention, module: torch.nn.Module, qkv: States, options: Batch) -> torch.Tensor:
        """Takes (rows, heads, width, size) and gives (rows, width, heads, size), as ``function`` does."""
        spans, shape = self.call.spans, self.call.spans.queries.shape
        if any((len(tensor), tensor.shape[2]) != shape for tensor in qkv):
            raise IsolationError("the model attends to more than the tokens of the pack")
        states = [tensor.transpose(1, 2).flatten(0, 1) for tensor in qkv]
        of_the_rows = (c.POSITION_IDS, *(() if self.call.tree is None else FLASH_ARGUMENTS))
        options = {name: option for name, option in options.items() if name not in of_the_rows}
        if self.is_for_flash:
            outputs = flash(function, module, states, spans, options)
        elif self.implementation == "sdpa" and (reach := self._reach) and varlen_takes(states, spans, reach, options):
            outputs = varlen(states, spans, reach, options.get("scaling"))
        else:
            outputs = self._attend_in_rectangles(function, module, states, options)
        return outputs.unflatten(0, shape)

    def _attend_in_rectangles(
        self, function: Attention, module: torch.nn.Module, states: States, options: Batch
    ) -> torch.Tensor:
        device, outputs = states[0].device, []
        rectangles = self.call.rectangles(device)
        if device not in self._masks:
            self._masks[device] = [self._mask(number, device) for number in range(len(rectangles.shapes))]
        for parts, mask in zip(rectangles.split(states), self._masks[device], strict=True):
            causal = {"is_causal": self._reach.ahead == 0} if mask is None and self._reach else {}
            outputs.append(function(module, *parts, mask, **options | causal)[0])
        return rectangles.join(outputs)

    def _mask(self, number: int, device: torch.device) -> torch.Tensor | None:
        """sdpa is fastest with no mask, so it gets none where it needs none."""
        rectangles = self.call.rectangles(device)
        shape, reach = rectangles.shapes[number], self._reach
        if self.implementation == "sdpa" and shape.is_whole and reach is not None:
            if reach.within(shape.keys) == (ALL, 0):
                return None
            if reach.within(shape.keys) == (ALL, ALL):
                return rectangles.real_keys(number, device)[:, None, None, :] if shape.has_padding else None
        home = device if reach is not None else torch.device(self.request["device"])  # where the rule's tensors are
        rule = rectangles.rule_for(number, reach.sees if reach else self._rule, self.call.tree is not None, home)
        sizes = {"batch_size": shape.spans, "q_length": shape.queries, "kv_length": shape.keys, "device": home}
        changes = {c.ATTENTION_MASK: None, "mask_function": rule, **sizes, **NO_SHORTCUT}
        return self.build(**self.request | changes).to(device)

    @cached_property
    def _rule(self) -> Rule:
        """With any padding mask that the model has made itself."""
        rule, padding = self.request["mask_function"], self.request.get(c.ATTENTION_MASK)
        return rule if padding is None else and_masks(rule, padding_mask_function(padding))  # type: ignore[no-any-return]

    def _find_reach(self) -> Reach | None:
        reach = reach_of(self._rule, self.request.get("local_size"))
        return reach and reach.within(self.call.spans.longest)

    _reach = cached_property(_find_reach)
