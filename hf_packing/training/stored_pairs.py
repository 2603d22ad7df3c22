"""The names under which version 1 pickled an encoder-decoder that it had prepared."""

import inspect
from typing import Any

import torch

from hf_packing.training.isolation.behaviour import Method
from hf_packing.training.isolation.forwards import Forward
from hf_packing.training.isolation.seq2seq import PackedPairs
from hf_packing.training.prepare import enable_packed_pairs as enable_packed_pairs


class _PackedForward:
    """Only made by unpickling, which sets these."""

    model: torch.nn.Module
    forward: Forward

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        inputs |= dict(zip(inspect.signature(self.forward).parameters, arguments, strict=False))
        return PackedPairs(Method.PADDED)(self.model, self.forward, inputs)
