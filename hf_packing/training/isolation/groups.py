"""Running a module on one padded row for each example, in groups of like length, and putting its outputs back."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_packing.compat.transformers import checkpoints_reentrantly
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.core.ragged import Flags, Ints, ranges
from hf_packing.planning.like_lengths import like_lengths
from hf_packing.training.batches.layout import Batch, Layout
from hf_packing.training.batches.transfers import Indices
from hf_packing.training.isolation.behaviour import Method
from hf_packing.training.isolation.model_parts import has_peers, is_whole

#: Under ZeRO-3 and FSDP every call of a module is a collective, so the number of calls must not depend on the batch.
CALLS = 4


def fixed_groups(layout: Layout, calls: int) -> list[Ints]:
    """Groups of like length. With peers there are exactly ``calls``: if fewer would do, the rest are one token each."""
    groups = like_lengths(layout.lengths, most=calls)
    return groups + [groups[-1][-1:]] * (calls - len(groups) if has_peers() else 0)


def groups_for(model: PreTrainedModel, layout: Layout, method: Method, calls: int = CALLS) -> list[Ints]:
    """The examples of each call of a whole backbone."""
    if method == Method.UNPADDED:
        if has_peers() and (torch.is_grad_enabled() or not all(map(is_whole, model.parameters()))):
            raise IsolationError(
                f"padding changes the outputs of this {model.config.model_type} model, so it runs once for each length "
                "of example, and ranks would fall out of step. Use dataset.bucket(...) with PaddingCollator instead"
            )
        return like_lengths(layout.lengths)
    # DDP allows one reentrant backward pass through each layer.
    return fixed_groups(layout, 1 if has_peers() and checkpoints_reentrantly(model) else calls)


class PaddedGroups:
    """Groups of examples, each a rectangle. An example is padded on the right, with copies of its last token."""

    def __init__(self, layout: Layout, groups: Sequence[Ints]) -> None:
        self.batch_shape = layout.shape
        #: For each group, whether each place is not padding, and whether the group only makes up the number of calls.
        self.real: list[Flags] = []
        self.is_filler: list[bool] = []
        tokens, way_back, offset = [], np.zeros(layout.size, np.int64), 0
        done = np.zeros(len(layout.lengths), bool)
        for members in groups:
            starts, lengths = layout.starts[members], layout.lengths[members]
            self.is_filler.append(bool(done[members[0]]))
            places = np.arange(1 if self.is_filler[-1] else lengths.max())
            tokens.append((starts[:, None] + np.minimum(places, lengths[:, None] - 1)).ravel())
            self.real.append(places < lengths[:, None])
            if not self.is_filler[-1]:
                way_back[ranges(starts, lengths)] = ranges(offset + len(places) * np.arange(len(members)), lengths)
            done[members] = True
            offset += len(members) * len(places)
        self.shapes = [real.shape for real in self.real]
        self._there, self._back, self._has_copies = np.concatenate(tokens), way_back, False
        self._first_rows = np.unique(np.concatenate(groups), return_index=True)[1]

    @classmethod
    def of_one_row(cls, length: int) -> "PaddedGroups":
        return cls(Layout.of_whole_rows(1, length), [np.arange(1)])

    def read_from(self, tokens: Ints, places: Ints) -> None:
        """Take and give other tensors, whose ``tokens`` fill the layout, and which are filled from its ``places``."""
        self._there, self._back, self._has_copies = tokens[self._there], self._back[places], True

    def split(self, values: torch.Tensor) -> list[torch.Tensor]:
        """From (rows, width, ...) to one (examples, length, ...) for each group."""
        flat, there = values.flatten(0, 1), self._indices.on(values.device)[0]
        taken = take_copies(flat, there) if self._has_copies else flat.index_select(0, there)
        parts = taken.split([real.size for real in self.real])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The reverse of ``split``."""
        values = torch.cat([part.flatten(0, 1) for part in parts])
        return values.index_select(0, self._indices.on(values.device)[1]).unflatten(0, self.batch_shape)

    def by_example(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """From a value for each row of each group to one for each example."""
        return torch.cat(list(parts)).index_select(0, self._indices.on(parts[0].device)[2])

    def masks(self, device: torch.device) -> list[torch.Tensor]:
        """Each group's ``attention_mask``."""
        return self._indices.on(device)[3:]

    @cached_property
    def _indices(self) -> Indices:
        return Indices(self._there, self._back, self._first_rows, *self.real)


class _TakeCopies(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, values: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        context.tokens, context.shape = tokens, values.shape
        return values.index_select(0, tokens)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        sums = gradient.new_zeros(context.shape, dtype=torch.float32).index_add_(0, context.tokens, gradient.float())
        return sums.to(gradient.dtype), None


def take_copies(values: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """``values[tokens]``. The copies' gradients are added up in float32: a sum in half precision soon stops growing."""
    is_half = values.dtype in (torch.float16, torch.bfloat16)
    return _TakeCopies.apply(values, tokens) if is_half else values.index_select(0, tokens)


def holds_tokens(value: object, batch_shape: tuple[int, int]) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:2] == batch_shape


def call_in_groups(forward: Callable[..., Any], inputs: Batch, groups: PaddedGroups, with_mask: bool = False) -> Any:
    """A causal module needs no mask, since no token sees the padding after it."""
    calls = split_inputs(inputs, groups)
    device = next(value.device for value in inputs.values() if holds_tokens(value, groups.batch_shape))
    for call, mask, is_filler in zip(calls, groups.masks(device), groups.is_filler, strict=True):
        if with_mask or (is_filler and call.get(c.ATTENTION_MASK) is not None):  # its token may have been padding
            call[c.ATTENTION_MASK] = mask
    parts = [forward(**call) for call in calls]
    outputs = join_outputs(parts, groups.shapes, groups.join)
    if getattr(parts[0], "pooler_output", None) is not None:  # a classifier's head reads it
        outputs["pooler_output"] = groups.by_example([part.pooler_output for part in parts])
    return outputs


def split_inputs(inputs: Batch, groups: PaddedGroups) -> list[Batch]:
    """The arguments of each group's call."""
    columns = {name: _split(value, groups) for name, value in inputs.items()}
    return [{name: values[index] for name, values in columns.items()} for index in range(len(groups.shapes))]


def _split(value: object, groups: PaddedGroups) -> Sequence[object]:
    if holds_tokens(value, groups.batch_shape):
        return groups.split(value)
    if isinstance(value, tuple) and value:  # such as the cosines and sines of the positions
        return list(zip(*(_split(item, groups) for item in value), strict=True))
    return [value] * len(groups.shapes)


def join_outputs(outputs: Sequence[Any], shapes: Sequence[tuple[int, ...]], join: Callable[..., torch.Tensor]) -> Any:
    """One output like each of these. What is not one value for each token, such as a cache, becomes None."""
    first = outputs[0]
    if isinstance(first, Mapping):
        names = [name for name in first if not name.endswith("attentions")]
        return type(first)(**{name: join_outputs([each[name] for each in outputs], shapes, join) for name in names})
    if isinstance(first, tuple | list):
        return tuple(join_outputs(parts, shapes, join) for parts in zip(*outputs, strict=True))
    if not isinstance(first, torch.Tensor):
        return None
    pairs = list(zip(outputs, shapes, strict=True))
    if all(output.shape[:2] == shape for output, shape in pairs):
        return join(outputs)
    if all(output.shape[:1] == (rows * width,) for output, (rows, width) in pairs):  # as a router's logits are
        return join([output.unflatten(0, shape) for output, shape in pairs]).flatten(0, 1)
    return None
