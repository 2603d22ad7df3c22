"""Recurrent, convolutional and linear-attention layers, which carry state along a row."""

from collections.abc import Iterator
from typing import Any

import torch

from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.attention import PackedCall, running_call
from hf_packing.training.isolation.forwards import Forward
from hf_packing.training.isolation.repad import call_in_groups

#: The keyword under which the ``PackedCall`` travels from the backbone, through each layer, to its mixer.
CALL = "packed_call"


def mixers_in(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The modules that own a ``Conv1d``. In nearly every family, the recurrence is in the same module."""
    if any(map(_is_convolution, module.children())):
        yield module
    else:
        for child in module.children():
            yield from mixers_in(child)


def _is_convolution(module: torch.nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), torch.nn.Conv1d)  # PEFT wraps the layers that it adapts


class Mixer:
    """Runs a mixer on one row for each example."""

    def wants(self, inputs: Batch) -> bool:
        return CALL in inputs or running_call() is not None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: torch.nn.Module, forward: Forward, inputs: Batch) -> Any:
        call: PackedCall | None = inputs.pop(CALL, None)
        if call is None:
            raise IsolationError(f"the boundaries of the examples did not reach {type(module).__name__}")
        if c.ATTENTION_MASK in inputs:
            inputs[c.ATTENTION_MASK] = None
        groups = call.mixer_groups
        if not any(map(groups.holds_tokens, inputs.values())):
            raise IsolationError(f"{type(module).__name__} is not given one vector for each token")
        return call_in_groups(forward, inputs, groups, with_mask=False)
