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
from transformers import PreTrainedConfig

from hf_packing.compat.torch import compiling_one_graph
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.training.batches.layout import Layout
from hf_packing.training.isolation.attention.pack_mask import LazyMask, PackMask, whole_mask
from hf_packing.training.isolation.attention.tree import PrefixTree, TreeMask
from hf_packing.training.isolation.behaviour import Method
from hf_packing.training.isolation.groups import PaddedGroups, fixed_groups


class Call:
    """One call of a prepared model, from its head down to its layers. Without ``segments``, it is run as it came."""

    def __init__(self, config: PreTrainedConfig, segments: torch.Tensor = None, positions: torch.Tensor = None) -> None:
        #: That of the text model. A vision tower has another, and is left alone.
        self.config = config
        self.segments = segments
        self.positions = positions
        #: False for a padded batch whose padding or repeats are left out.
        self.has_packs = self.has_images = False
        self.method = Method.LAYERS
        #: Attention runs on whole rows, under one mask.
        self.whole = False
        #: If there is one, the layers are given its nodes in place of the batch.
        self.tree: PrefixTree | None = None
        #: The positions, in the flattened batch, whose hidden states the head is to be given. None stands for all.
        self.head_places: torch.Tensor | None = None
        #: Whether it has reached the first module beneath the head.
        self.is_past_head = False
        #: Whether its tokens are in a trainer's logs.
        self.is_counted = False

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.segments)

    @cached_property
    def mixer_groups(self) -> PaddedGroups:
        """A mixer runs over each example from its start, also where the example begins with a shared prefix."""
        groups = PaddedGroups(self.layout, fixed_groups(self.layout))
        if self.tree is not None:
            groups.read_from(self.tree.node_of, self.tree.first_token)
        return groups


class _Running(threading.local):
    def __init__(self) -> None:
        # Not a default on the class, which the compiler of torch 2.11 would read in place of the thread's value.
        self.call: Call | None = None


_running = _Running()


def current_call() -> Call | None:
    """Only for code that runs once, outside the layers. A layer may be run again later, in the backward pass."""
    return _running.call


def isolated_call() -> Call | None:
    """``current_call``, unless that is run as it came."""
    return None if _running.call is None or _running.call.segments is None else _running.call


@contextmanager
def running(call: Call | None) -> Iterator[None]:
    outer, _running.call = _running.call, call
    try:
        yield
    finally:
        _running.call = outer


def attention_function(look_up: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Callable[..., Any]:
    """Around ``AttentionInterface.get_interface``."""
    return partial(_attend, look_up(*arguments, **keywords))


def mask_builder(look_up: Callable[..., Any], registry: object, implementation: str) -> Callable[..., Any]:
    """Around ``AttentionMaskInterface.__getitem__``."""
    build, call = look_up(registry, implementation), isolated_call()
    return build if call is None else partial(_make_mask, build, call, implementation)


def _make_mask(build: Callable[..., Any], call: Call, implementation: str, /, **request: Any) -> Any:
    if request.get("config", call.config) is not call.config:
        return build(**request)
    width = call.segments.shape[1] if call.tree is None else len(call.tree)
    if request["kv_length"] != width or request["q_length"] != width:
        raise IsolationError("the model attends to more than the tokens of the pack, as with a cache or a prompt")
    if call.tree is not None:
        return TreeMask(build, request, call.tree, implementation)
    if call.has_images:
        request[c.ATTENTION_MASK] = None  # it is all ones; see `calls.py`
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
    return mask.attend(function, arguments[0], arguments[1:4], options), None


def _check_mask_arrived(module: torch.nn.Module, mask: object) -> None:
    call = isolated_call()
    if call is not None and getattr(module, "config", None) is call.config and (mask is None or not call.whole):
        raise IsolationError(
            "the mask that keeps examples apart did not reach the attention layer. Context parallelism removes it, "
            "so packs cannot be trained with it; use data parallelism or FSDP"
        )
