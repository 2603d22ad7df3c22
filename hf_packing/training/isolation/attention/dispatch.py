"""Attention for each example by itself, through transformers' own attention and mask functions.

While a prepared model runs a pack, transformers' mask builder gives a ``LazyMask`` in place of a tensor. The model
hands it to its attention layers like any mask, so it is there again when a checkpointed layer is run a second time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hf_packing.compat.torch import compiling_one_graph
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.training.isolation.attention.call import Call, isolated_call
from hf_packing.training.isolation.attention.lazy_mask import LazyMask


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
    if call.tree is not None or call.has_images:
        request[c.ATTENTION_MASK] = None  # it is all ones; see `calls.py`
    mask = LazyMask(build, request, implementation, call)
    return mask.whole() if call.whole else mask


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
