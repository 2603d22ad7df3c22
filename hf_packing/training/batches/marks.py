"""Tensors that guard a batch where nothing of ours may be: in a model that is not prepared, or in a user's call."""

from typing import Any

import torch

from hf_packing.core.errors import IsolationError

_COPIES = ("to", "cuda", "cpu", "xpu", "pin_memory", "clone", "contiguous", "detach", "long", "__deepcopy__")


class MarkedIds(torch.Tensor):  # type: ignore[misc]
    """``input_ids`` that say what they need. A copy keeps the mark, and a slice what still holds of it."""

    #: The same memory. ``torch.compile`` cannot take a subclass into a graph, but it can take this.
    unmarked: torch.Tensor
    #: Any model that is not prepared would let examples meet, or lose their weights.
    needs_preparing: bool
    #: A prepared model refuses a call without the examples' boundaries, or without their pixels.
    has_packs: bool
    has_images: bool

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ids = args[0] if args and isinstance(args[0], MarkedIds) else None
        if ids is not None and ids.needs_preparing and function is torch.nn.functional.embedding:
            raise IsolationError(
                "this batch needs a prepared model, or its examples would see each other or lose their weights: "
                "call hp.prepare(model) on every model that is given it. "
                "To embed the ids yourself, use input_ids.as_subclass(torch.Tensor)"
            )
        result = function(*unmarked(args), **{name: unmarked(value) for name, value in (kwargs or {}).items()})
        if ids is None or not isinstance(result, torch.Tensor) or torch.compiler.is_compiling():
            return result
        name = getattr(function, "__name__", "")
        if name in _COPIES:
            return marked(result, ids.needs_preparing, ids.has_packs, ids.has_images)
        if name != "__getitem__" or result.ndim != 2:
            return result
        is_only_shifted = result.shape[1] >= ids.unmarked.shape[1] - 1
        return marked(result, ids.needs_preparing, ids.has_packs and is_only_shifted and len(result) == len(ids))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return marked, (self.unmarked, self.needs_preparing, self.has_packs, self.has_images)


def marked(ids: torch.Tensor, needs_preparing: bool, has_packs: bool = False, has_images: bool = False) -> torch.Tensor:
    if not (needs_preparing or has_packs or has_images):
        return ids
    result = unmarked(ids).as_subclass(MarkedIds)
    result.unmarked, result.needs_preparing = unmarked(ids), needs_preparing
    result.has_packs, result.has_images = has_packs, has_images
    return result


def unmarked(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([unmarked(item) for item in value])
    return value.unmarked if isinstance(value, MarkedIds) else value


class NoLabels(torch.Tensor):  # type: ignore[misc]
    """Labels that are all -100. Their mean cross-entropy would be 0/0, so it becomes the sum, for any model's head."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.nn.functional.cross_entropy:
            result = super().__torch_function__(function, types, args, kwargs)
            is_no_label = isinstance(result, NoLabels) and result.dtype != torch.long
            return result.as_subclass(torch.Tensor) if is_no_label else result
        options = {
            name: "sum" if name == "reduction" and value == "mean" else value for name, value in (kwargs or {}).items()
        }
        return function(*(tensor.as_subclass(torch.Tensor) for tensor in args), **options)
