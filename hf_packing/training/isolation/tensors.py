"""Tensors that carry a promise from the collator to wherever the batch is used."""

from typing import Any

import torch

from hf_packing.core.errors import IsolationError


class PackedIds(torch.Tensor):  # type: ignore[misc]
    """``input_ids`` that only a prepared model can embed. Any other would let examples meet, or lose their weights."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.embedding:
            raise IsolationError(
                "this batch needs a prepared model, or its examples would see each other or lose their weights: "
                "call hp.prepare(model) first"
            )
        return super().__torch_function__(function, types, args, kwargs)


class NoLabels(torch.Tensor):  # type: ignore[misc]
    """Labels that are all -100. Their mean cross-entropy would be 0/0, so it becomes the sum, for any model's head."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.nn.functional.cross_entropy:
            return super().__torch_function__(function, types, args, kwargs)
        options = {
            name: "sum" if name == "reduction" and value == "mean" else value for name, value in (kwargs or {}).items()
        }
        return function(*(tensor.as_subclass(torch.Tensor) for tensor in args), **options)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor with the same values. It is a copy, since ``torch.compile`` cannot trace ``as_subclass``."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy.copy_(tensor)
    return copy
