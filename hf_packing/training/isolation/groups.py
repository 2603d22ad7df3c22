"""Running a module on one padded row for each example, in groups of like length, and putting its outputs back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_packing.compat.transformers import checkpoints_reentrantly
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.core.ragged import Ints, ranges
from hf_packing.planning.like_lengths import like_lengths
from hf_packing.training.batches.layout import Batch, Layout
from hf_packing.training.isolation.behaviour import Method
from hf_packing.training.isolation.model_parts import has_peers

#: Under ZeRO-3 and FSDP every call of a module is a collective, so the number of calls must not depend on the batch.
CALLS = 4


def fixed_groups(layout: Layout, calls: int = CALLS) -> list[Ints]:
    """Groups of like length. With peers there are exactly ``calls``: if fewer would do, the rest are one token each."""
    groups = like_lengths(layout.lengths, most=calls)
    return groups + [groups[-1][-1:]] * (calls - len(groups) if has_peers() else 0)


def groups_for(model: PreTrainedModel, layout: Layout, method: Method) -> list[Ints]:
    """The examples of each call of a whole backbone."""
    if method == Method.UNPADDED:
        if has_peers() and torch.is_grad_enabled():
            raise IsolationError(
                f"padding changes the outputs of this {model.config.model_type} model, so it runs once for each length "
                "of example, and ranks would fall out of step. Use dataset.bucket(...) with PaddingCollator instead"
            )
        return like_lengths(layout.lengths)
    # DDP allows one reentrant backward pass through each layer.
    return fixed_groups(layout, 1 if has_peers() and checkpoints_reentrantly(model) else CALLS)


class PaddedGroups:
    """Groups of examples, each a rectangle. An example is padded on the right, with copies of its last token."""

    def __init__(self, layout: Layout, groups: Sequence[Ints]) -> None:
        self.batch_shape = layout.shape
        #: For each group, the token of the batch that stands at each place, and whether the place is not padding.
        self.tokens: list[torch.Tensor] = []
        self.real: list[torch.Tensor] = []
        way_back, offset = np.zeros(layout.shape[0] * layout.shape[1], np.int64), 0
        done = np.zeros(len(layout.lengths), bool)
        #: For each example, its first row among those of all groups.
        self.example_rows = np.unique(np.concatenate(groups), return_index=True)[1]
        #: For each group, whether it only makes up the number of calls.
        self.is_repeat: list[bool] = []
        for members in groups:
            starts, lengths = layout.starts[members], layout.lengths[members]
            self.is_repeat.append(bool(done[members[0]]))
            places = np.arange(1 if self.is_repeat[-1] else lengths.max())
            self.tokens.append(torch.from_numpy(starts[:, None] + np.minimum(places, lengths[:, None] - 1)))
            self.real.append(torch.from_numpy(places < lengths[:, None]))
            if not self.is_repeat[-1]:
                way_back[ranges(starts, lengths)] = ranges(offset + len(places) * np.arange(len(members)), lengths)
            done[members] = True
            offset += len(members) * len(places)
        self.shapes = [tuple(tokens.shape) for tokens in self.tokens]
        self._there = torch.cat([tokens.flatten() for tokens in self.tokens])
        self._back = torch.from_numpy(way_back)

    def read_from(self, node_of: torch.Tensor, first_token: torch.Tensor) -> None:
        """Take and give one row of nodes in place of the batch. These map tokens to nodes, and nodes to tokens."""
        self.batch_shape = (1, len(first_token))
        self._there, self._back = node_of.cpu()[self._there], self._back[first_token.cpu()]

    def holds_tokens(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.shape[:2] == self.batch_shape

    def split(self, values: torch.Tensor) -> list[torch.Tensor]:
        """From (rows, width, ...) to one (examples, length, ...) for each group."""
        self._there = self._there.to(values.device)
        parts = values.flatten(0, 1).index_select(0, self._there).split([rows * width for rows, width in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The reverse of ``split``."""
        values = torch.cat([part.flatten(0, 1) for part in parts])
        self._back = self._back.to(values.device)
        return values.index_select(0, self._back).unflatten(0, self.batch_shape)


def call_in_groups(forward: Callable[..., Any], inputs: Batch, groups: PaddedGroups, with_mask: bool) -> Any:
    """A causal module needs no mask, since no token sees the padding after it."""
    calls = split_inputs(inputs, groups)
    if with_mask:
        device = next(value.device for value in inputs.values() if groups.holds_tokens(value))
        for call, real in zip(calls, groups.real, strict=True):
            call[c.ATTENTION_MASK] = real.to(device, torch.long)
    parts = [forward(**call) for call in calls]
    outputs = join_outputs(parts, groups.shapes, groups.join)
    if getattr(parts[0], "pooler_output", None) is not None:  # a classifier's head reads it
        outputs["pooler_output"] = torch.cat([part.pooler_output for part in parts])[groups.example_rows]
    return outputs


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
