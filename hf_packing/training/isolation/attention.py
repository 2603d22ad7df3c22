"""Attention for each example by itself, through transformers' own attention and mask functions.

While a prepared model runs a pack, transformers' mask builder gives a ``LazyMask`` in place of a tensor. The model
hands it to its attention layers like any mask, so it is there again when a checkpointed layer is run a second time.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from hf_packing.compat.torch import compiling_one_graph
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.training.isolation.layout import CALLS, Layout, PaddedGroups
from hf_packing.training.isolation.pack_mask import LazyMask, PackMask, whole_mask
from hf_packing.training.isolation.tree import PrefixTree
from hf_packing.training.isolation.tree_mask import TreeMask


class PackedCall:
    """One call of a prepared model on packs, or on a padded batch whose padding or repeats are left out."""

    def __init__(self, config: PreTrainedConfig, positions: torch.Tensor, segments: torch.Tensor, whole: bool) -> None:
        #: That of the text model. A vision tower has another, and is left alone.
        self.config = config
        self.positions = positions
        self.segments = segments
        #: Attention runs on whole rows, under one mask.
        self.whole = whole
        #: If there is one, the layers are given its nodes in place of the batch.
        self.tree: PrefixTree | None = None
        #: Whether the batch has been exchanged for those nodes by now.
        self.is_compressed = False
        self.has_images = False

    @cached_property
    def layout(self) -> Layout:
        return Layout.of_segments(self.segments)

    @cached_property
    def mixer_groups(self) -> PaddedGroups:
        """A mixer runs over each example from its start, also where the example begins with a shared prefix."""
        groups = PaddedGroups(self.layout, self.layout.groups(CALLS))
        if self.tree is not None:
            groups.read_from(self.tree.node_of, self.tree.first_token)
        return groups


class _Running(threading.local):
    call: PackedCall | None = None
    is_declined = False


_running = _Running()


def running_call() -> PackedCall | None:
    """Only for code that runs once, outside the layers. A layer may be run again later, in the backward pass."""
    return _running.call


@contextmanager
def running(call: PackedCall | None) -> Iterator[None]:
    outer, _running.call = _running.call, call
    try:
        yield
    finally:
        _running.call = outer


def is_declined() -> bool:
    return _running.is_declined


@contextmanager
def declined() -> Iterator[None]:
    """A model has found its batch to be an ordinary one, so its backbone need not look again."""
    outer, _running.is_declined = _running.is_declined, True
    try:
        yield
    finally:
        _running.is_declined = outer


def _make_mask(build: Callable[..., Any], call: PackedCall, implementation: str, /, **request: Any) -> Any:
    if request.get("config", call.config) is not call.config:
        return build(**request)
    width = call.segments.shape[1] if call.tree is None else len(call.tree)
    if request["kv_length"] != width or request["q_length"] != width:
        raise IsolationError("the model attends to more than the tokens of the pack, as with a cache or a prompt")
    if call.tree is not None:
        return TreeMask(build, request, call.tree, implementation)
    if call.has_images:
        request[c.ATTENTION_MASK] = None  # it is all ones; see `PackedCalls`
    if call.whole:
        return whole_mask(build, request, call.segments)
    return PackMask(build, request, call.segments, call.layout, implementation)


def _attend(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    mask = arguments[4] if len(arguments) > 4 else options.get(c.ATTENTION_MASK)
    if not isinstance(mask, LazyMask):
        _check_mask_arrived(arguments[0], mask)
        return function(*arguments, **options)
    options.pop(c.ATTENTION_MASK, None)
    if compiling_one_graph() and not mask.is_for_flash:  # a layer that was compiled by itself
        return function(*arguments[:4], mask.whole(), **options)
    module, query, key, value = arguments[:4]
    return mask.attend(function, module, query, key, value, options), None


def _check_mask_arrived(module: torch.nn.Module, mask: object) -> None:
    call = _running.call
    if call is not None and getattr(module, "config", None) is call.config and (mask is None or not call.whole):
        raise IsolationError(
            "the mask that keeps examples apart did not reach the attention layer. Context parallelism removes it, "
            "so packs cannot be trained with it; use data parallelism or FSDP"
        )


def _attention_function(registry: AttentionInterface, /, *arguments: Any, **keywords: Any) -> Callable[..., Any]:
    return partial(_attend, _their_attention_function(registry, *arguments, **keywords))


def _mask_builder(registry: AttentionMaskInterface, implementation: str) -> Callable[..., Any]:
    build: Callable[..., Any] = _their_mask_builder(registry, implementation)
    return build if _running.call is None else partial(_make_mask, build, _running.call, implementation)


# The two look-ups are wrapped, and no entry is added. A new name for the attention implementation would change
# what models and trainers do on every batch, and eager attention, which is each model's own, has no entry to wrap.
_their_attention_function = AttentionInterface.get_interface
_their_mask_builder = AttentionMaskInterface.__getitem__
AttentionInterface.get_interface = _attention_function
AttentionMaskInterface.__getitem__ = _mask_builder
