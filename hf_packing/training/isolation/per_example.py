"""Heads with one output for each example, such as those of classifiers and reward models."""

from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_packing.compat.torch import compiling_one_graph
from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.core.ragged import Ints, offsets_of
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.behaviour import Behaviour, Method, Options
from hf_packing.training.isolation.calls import ITEMS, groups_for
from hf_packing.training.isolation.forwards import Forward
from hf_packing.training.isolation.layout import Layout, has_restarts
from hf_packing.training.isolation.tensors import PackedIds, plain

_PER_TOKEN = (c.INPUT_IDS, c.ATTENTION_MASK, c.TOKEN_TYPE_IDS)


class PerExampleHead:
    """Such a head needs a row for each example, so it is given padded rows, and the padding is left out below it.

    A backbone that takes a tree of prefixes does that by itself. Any other runs on groups of like length.
    """

    def __init__(self, behaviour: Behaviour, options: Options) -> None:
        self.behaviour = behaviour
        self.options = options

    def wants(self, inputs: Batch) -> bool:
        is_grouped = self.options.skip_padding and not self.behaviour.shares_prefixes
        is_wanted = (
            is_grouped or inputs.get(c.POSITION_IDS) is not None or isinstance(inputs.get(c.INPUT_IDS), PackedIds)
        )
        return is_wanted and not compiling_one_graph()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: PreTrainedModel, forward: Forward, inputs: Batch) -> Any:
        _refuse_packs(inputs)
        mask, tensors = inputs.get(c.ATTENTION_MASK), {name for name, value in inputs.items() if torch.is_tensor(value)}
        has_options = any(value for name, value in inputs.items() if name.startswith("output_"))
        is_usual = (
            tensors <= {*_PER_TOKEN, c.LABELS, ITEMS} and inputs.get("return_dict") is not False and not has_options
        )
        if (
            mask is None
            or not is_usual
            or mask.ndim != 2
            or not mask[:, 0].all()
            or (torch.diff(mask.long()) > 0).any()
        ):
            return forward(**inputs)
        inputs[c.INPUT_IDS] = plain(inputs[c.INPUT_IDS])
        layout = Layout.of_segments(mask.long() - 1)
        method = Method.UNPADDED if self.behaviour.method == Method.UNPADDED else Method.PADDED
        groups = groups_for(module, layout, method)
        calls = [_some_rows(inputs, rows, int(layout.lengths[rows].max())) for rows in groups]
        parts = [forward(**call) for call in calls]
        # A group that only makes up the number of calls comes last, and counts for nothing.
        _, first_places = np.unique(np.concatenate(groups), return_index=True)
        outputs = {"logits": torch.cat([part.logits for part in parts])[first_places]}
        if inputs.get(c.LABELS) is not None:
            is_new = offsets_of(np.array([len(rows) for rows in groups]))[:-1] < len(mask)
            counts = [_counted(call[c.LABELS]) * new for call, new in zip(calls, is_new.tolist(), strict=True)]
            losses = [torch.where(count > 0, part.loss, 0) * count for part, count in zip(parts, counts, strict=True)]
            outputs["loss"] = torch.stack(losses).sum() / torch.stack(counts).sum().clamp(min=1)
        return type(parts[0])(**outputs)


def _some_rows(inputs: Batch, rows: Ints, width: int) -> Batch:
    chosen = {name: inputs[name][rows, :width] for name in _PER_TOKEN if inputs.get(name) is not None}
    if inputs.get(c.LABELS) is not None:
        chosen[c.LABELS] = inputs[c.LABELS][rows]
    return inputs | chosen


def _counted(labels: torch.Tensor) -> torch.Tensor:
    """The rows over which the head takes its mean."""
    is_class = labels.ndim == 1 and not labels.is_floating_point()
    return (labels != c.IGNORE).sum() if is_class else labels.new_tensor(len(labels), dtype=torch.long)


def _refuse_packs(inputs: Batch) -> None:
    positions, mask = inputs.get(c.POSITION_IDS), inputs.get(c.ATTENTION_MASK)
    if positions is None or positions.ndim != 2:
        return
    if has_restarts(positions, None if mask is None or mask.ndim != 2 else mask != 0):
        raise IsolationError("this head would give one output for a whole pack: make the batch with PackedCollator")
