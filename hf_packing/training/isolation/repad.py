"""Calling a module on one padded row for each example, and putting its outputs back in the order of the packs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hf_packing.core import columns as c
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.layout import PaddedGroups
from hf_packing.training.isolation.tree import PrefixTree


def call_in_groups(forward: Callable[..., Any], inputs: Batch, groups: PaddedGroups, with_mask: bool) -> Any:
    """A causal module needs no mask, since no token sees the padding after it."""
    calls = split_inputs(inputs, groups)
    if with_mask:
        device = next(value.device for value in inputs.values() if groups.holds_tokens(value))
        for call, real in zip(calls, groups.real, strict=True):
            call[c.ATTENTION_MASK] = real.to(device, torch.long)
    return join_outputs([forward(**call) for call in calls], groups)


def split_inputs(inputs: Batch, groups: PaddedGroups) -> list[Batch]:
    """The arguments of each group's call."""
    columns = {name: _split(value, groups) for name, value in inputs.items()}
    return [{name: values[index] for name, values in columns.items()} for index in range(len(groups.shapes))]


def _split(value: object, groups: PaddedGroups) -> Sequence[object]:
    if groups.holds_tokens(value):
        return groups.split(value)
    if isinstance(value, tuple) and value:  # such as the cosines and sines of the positions
        return list(zip(*(_split(item, groups) for item in value), strict=True))
    return [value] * len(groups.shapes)


def join_outputs(outputs: Sequence[Any], groups: PaddedGroups | PrefixTree) -> Any:
    """One output like each of these. What is not one value for each token, such as a cache, becomes None."""
    first = outputs[0]
    if isinstance(first, Mapping):
        names = [name for name in first if not name.endswith("attentions")]
        return type(first)(**{name: join_outputs([output[name] for output in outputs], groups) for name in names})
    if isinstance(first, tuple | list):
        return tuple(join_outputs(parts, groups) for parts in zip(*outputs, strict=True))
    if not isinstance(first, torch.Tensor):
        return None
    pairs = list(zip(outputs, groups.shapes, strict=True))
    if all(output.shape[:2] == shape for output, shape in pairs):
        return groups.join(outputs)
    if all(output.shape[:1] == (rows * width,) for output, (rows, width) in pairs):  # as a router's logits are
        return groups.join([output.unflatten(0, shape) for output, shape in pairs]).flatten(0, 1)
    return None
