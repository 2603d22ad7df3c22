"""Encoder-decoder models on packed pairs."""

from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.core.ragged import Ints
from hf_packing.planning.like_lengths import like_lengths
from hf_packing.training.collators.rows import Batch
from hf_packing.training.isolation.behaviour import Method
from hf_packing.training.isolation.calls import ITEMS, groups_for
from hf_packing.training.isolation.forwards import Forward
from hf_packing.training.isolation.layout import Layout, PaddedGroups
from hf_packing.training.isolation.repad import call_in_groups, join_outputs, split_inputs
from hf_packing.training.isolation.tensors import NoLabels

SOURCE_SEGMENTS, TARGET_SEGMENTS = "source_segments", "target_segments"


def decoder_start(model: PreTrainedModel) -> int | None:
    """The decoder's first token. None if that is the target's last, as mBART's language code is."""
    if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
        start = getattr(model.get_decoder().config, "decoder_start_token_id", None)
        return int(model.config.decoder_start_token_id if start is None else start)
    first, second = model.prepare_decoder_input_ids_from_labels(labels=torch.tensor([[5, 6], [5, 7]]))[:, 0].tolist()
    return int(first) if first == second else None


def decoder_inputs(target: Ints, start: int | None) -> Ints:
    return np.append(target[-1] if start is None else start, target[:-1])


class PackedPairs:
    """Runs the encoder on groups of like source length, and then the decoder on groups of like target length."""

    def __init__(self, method: Method) -> None:
        self.method = method

    def wants(self, inputs: Batch) -> bool:
        return any(name in inputs for name in (SOURCE_SEGMENTS, c.SEQ_LENGTHS, ITEMS))

    def __call__(self, module: PreTrainedModel, forward: Forward, inputs: Batch) -> Any:
        if inputs.get(c.SEQ_LENGTHS) is not None:
            raise IsolationError("these packed pairs did not go through PackedCollator, so they would see each other")
        items, labels = inputs.pop(ITEMS, None), inputs.get(c.LABELS)
        as_tuple = inputs.pop("return_dict", None) is False
        outputs = self._isolated(module, forward, inputs) if SOURCE_SEGMENTS in inputs else forward(**inputs)
        if items is not None and labels is not None:
            # Under gradient accumulation each token weighs the same, whichever batch it is in.
            outputs.loss = outputs.loss * _trained(labels) / torch.as_tensor(items).clamp(min=1)
        return outputs.to_tuple() if as_tuple else outputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _isolated(self, model: PreTrainedModel, forward: Forward, inputs: Batch) -> Any:
        sources, targets = (Layout.of_segments(inputs.pop(name)) for name in (SOURCE_SEGMENTS, TARGET_SEGMENTS))
        by_source = PaddedGroups(sources, groups_for(model, sources, self.method))
        source = {c.INPUT_IDS: inputs.pop(c.INPUT_IDS).as_subclass(torch.Tensor), "return_dict": True}
        source |= {name: value for name, value in inputs.items() if name.startswith("output_")}
        encoded = call_in_groups(model.get_encoder(), source, by_source, with_mask=True)

        members = groups_for(model, targets, self.method)
        if self.method == Method.UNPADDED:
            members = [group[same] for group in members for same in like_lengths(sources.lengths[group])]
        by_target, their_sources = PaddedGroups(targets, members), PaddedGroups(sources, members)
        calls = split_inputs({**inputs, "use_cache": False, "return_dict": True}, by_target)
        states = their_sources.split(encoded.last_hidden_state)
        for index, call in enumerate(calls):
            call["encoder_outputs"] = type(encoded)(last_hidden_state=states[index])
            call[c.ATTENTION_MASK] = their_sources.real[index].to(states[index].device, torch.long)
            if call.get(c.LABELS) is not None:
                call[c.LABELS] = _group_labels(call[c.LABELS], by_target.real[index], by_target.is_repeat[index])
        parts = [forward(**call) for call in calls]

        of_targets = [{n: v for n, v in part.items() if not n.startswith("encoder_")} for part in parts]
        outputs = join_outputs(of_targets, by_target)
        outputs["encoder_last_hidden_state"] = encoded.last_hidden_state
        if encoded.get("hidden_states") is not None:
            outputs["encoder_hidden_states"] = encoded.hidden_states
        if inputs.get(c.LABELS) is not None:
            summed = sum(part.loss * _trained(call[c.LABELS]) for part, call in zip(parts, calls, strict=True))
            outputs["loss"] = summed / _trained(inputs[c.LABELS]).clamp(min=1)
        return type(parts[0])(**outputs)


def _group_labels(labels: torch.Tensor, real: torch.Tensor, is_repeat: bool) -> torch.Tensor:
    labels = labels.masked_fill(~real.to(labels.device) | is_repeat, c.IGNORE)
    return labels if _trained(labels) else labels.as_subclass(NoLabels)


def _trained(labels: torch.Tensor) -> torch.Tensor:
    return (labels.as_subclass(torch.Tensor) != c.IGNORE).sum()
