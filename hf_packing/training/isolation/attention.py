"""Attention for each example by itself, through transformers' own attention and mask functions.

While a prepared model runs a pack, transformers' mask builder gives a ``PackMask`` in place of a tensor. The model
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
from hf_packing.training.isolation.layout import Layout
from hf_packing.training.isolation.pack_mask import PackMask, whole_mask


class PackedCall:
    """One call of a prepared model on packs."""

    def __init__(self, config: PreTrainedConfig, positions: torch.Tensor, segments: torch.Tensor, whole: bool) -> None:
        #: That of the text model. A vision tower has another, and is left alone.
        self.config = config
        self.positions = positions
        self.segments = segments
        #: Attention runs on whole rows, under one mask.
        self.whole = whole

    @cached_property
    def layout(self) -> Layout:
        return Layout.of_segments(self.segments)


class _Running(threading.local):
    call: PackedCall | None = None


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


def _make_mask(build: Callable[..., Any], call: PackedCall, implementation: str, /, **request: Any) -> Any:
    if request.get("config", call.config) is not call.config:
        return build(**request)
    if request["kv_length"] != request["q_length"] or request["q_length"] != call.segments.shape[1]:
        raise IsolationError("the model attends to more than the tokens of the pack, as with a cache or a prompt")
    if call.whole:
        return whole_mask(build, request, call.segments)
    return PackMask(build, request, call.segments, call.layout, implementation)


def _attend(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    mask = arguments[4] if len(arguments) > 4 else options.get(c.ATTENTION_MASK)
    if not isinstance(mask, PackMask):
        _check_mask_arrived(arguments[0], mask)
        return function(*arguments, **options)
    options.pop(c.ATTENTION_MASK, None)
    if compiling_one_graph() and not mask.is_for_flash:  # a layer that was compiled by itself
        return function(*arguments[:4], mask.whole(), **options)
    return mask.attend(function, *arguments[:4], options), None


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
