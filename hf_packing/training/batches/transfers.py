"""Copies between the host and a device. A read waits for all that the device has been given, so reads are few."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch

from hf_packing.compat.torch import edits_of
from hf_packing.core.ragged import Flags, Ints

#: On a tensor that we have uploaded: what it was made from, and how often it had been edited then.
_SOURCE = "hf_packing_source"


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Does not wait for the device, except on MPS, which may read the source after it has been freed."""
    if device.type == "cpu" or not tensor.is_cpu or torch.compiler.is_compiling():
        return tensor.to(device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=device.type != "mps")


def upload_and_keep(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """``to_host`` then needs no read. Not for a tensor that the user holds, who may edit its ``.data`` unseen."""
    uploaded = upload(tensor, device)
    if uploaded is not tensor and not uploaded.is_inference():
        setattr(uploaded, _SOURCE, (tensor, edits_of(uploaded)))
    return uploaded


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Without gradients. All integers and booleans come in one read, and floats in one for each dtype."""
    copies = [_kept_source(tensor) for tensor in tensors]

    def kind(number: int) -> tuple[str, str]:
        tensor = tensors[number]
        return str(tensor.device), str(tensor.dtype) if tensor.is_floating_point() else ""

    for _, group in groupby(sorted((n for n, copy in enumerate(copies) if not copy.is_cpu), key=kind), kind):
        parts = {number: copies[number] for number in group}
        read = torch.cat([part.flatten() for part in parts.values()]).cpu()
        for (number, part), values in zip(parts.items(), read.split([p.numel() for p in parts.values()]), strict=True):
            copies[number] = values.view(part.shape).to(part.dtype)
    return copies


def _kept_source(tensor: torch.Tensor) -> torch.Tensor:
    source, edits = getattr(tensor, _SOURCE, (None, None))
    return source if source is not None and edits == edits_of(tensor) else tensor.as_subclass(torch.Tensor).detach()


class HostCopies:
    """Gives the host's copy of a tensor. The first that is asked for brings those that are ``likely`` to follow."""

    def __init__(self, likely: Sequence[torch.Tensor] = ()) -> None:
        self._likely = list(likely)
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if not any(known is tensor for known, _ in self._copies):
            wanted, self._likely = [tensor, *(each for each in self._likely if each is not tensor)], []
            self._copies += zip(wanted, to_host(wanted), strict=True)
        return next(copy for known, copy in self._copies if known is tensor)

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        self._copies.append((upload(tensor, device), tensor))
        return self._copies[-1][0]


class Indices:
    """Arrays of integers that go to a device together, and once, however many layers use them."""

    def __init__(self, *arrays: Ints | Flags) -> None:
        self._arrays = arrays
        self._uploaded: dict[torch.device, list[torch.Tensor]] = {}

    def on(self, device: torch.device) -> list[torch.Tensor]:
        if device not in self._uploaded:
            joined = np.concatenate([array.ravel() for array in self._arrays], dtype=np.int64)
            parts = upload(torch.from_numpy(joined), device).split([array.size for array in self._arrays])
            self._uploaded[device] = [part.view(array.shape) for part, array in zip(parts, self._arrays, strict=True)]
        return self._uploaded[device]
