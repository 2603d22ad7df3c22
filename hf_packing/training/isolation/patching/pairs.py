"""Encoder-decoder models on packed pairs."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.core.ragged import Ints
from hf_packing.planning.like_lengths import like_lengths
from hf_packing.training.batches.layout import SEGMENT_IDS, TARGET_SEGMENT_IDS, Batch, Layout
from hf_packing.training.batches.marks import MarkedIds, NoLabels, unmarked
from hf_packing.training.batches.transfers import to_host
from hf_packing.training.isolation.attention.call import Call
from hf_packing.training.isolation.behaviour import Method
from hf_packing.training.isolation.groups import PaddedGroups, call_in_groups, groups_for, join_outputs, split_inputs
from hf_packing.training.isolation.model_parts import is_classifier
from hf_packing.training.isolation.patching.arguments import LOST_BOUNDARIES, refuse_packs_in_classifier
from hf_packing.training.isolation.patching.forwards import Forward, without
from hf_packing.training.isolation.patching.layers import ROW_LENGTHS, has_neftune, with_noise
from hf_packing.training.isolation.patching.losses import HeadLoss


def decoder_start(model: PreTrainedModel) -> int | None:
    """The decoder's first token. None if that is the target's last, as mBART's language code is."""
    if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
        start = getattr(model.get_decoder().config, "decoder_start_token_id", None)
        return int(model.config.decoder_start_token_id if start is None else start)
    first, second = model.prepare_decoder_input_ids_from_labels(labels=torch.tensor([[5, 6], [5, 7]]))[:, 0].tolist()
    return int(first) if first == second else None


def decoder_inputs(target: Ints, start: int | None) -> Ints:
    return np.append(target[-1] if start is None else start, target[:-1])


@dataclass
class PairsHead:
    """Runs the encoder on groups of like source length, and then the decoder on groups of like target length."""

    method: Method
    loss: HeadLoss

    def __call__(self, module: PreTrainedModel, forward: Forward, inputs: Batch) -> Any:
        if inputs.get(c.SEQ_LENGTHS) is not None:
            raise IsolationError("these packed pairs did not go through PackedCollator, so they would see each other")
        call, ids = Call(module.config), inputs.get(c.INPUT_IDS)
        if is_classifier(module):
            refuse_packs_in_classifier(inputs, call)
        segments = [inputs.get(name) for name in (SEGMENT_IDS, TARGET_SEGMENT_IDS)]
        call.has_packs = segments[0] is not None and segments[1] is not None and not self.loss.options.is_bypassed
        if isinstance(ids, MarkedIds):
            if ids.has_packs and not call.has_packs:
                raise IsolationError(f"{LOST_BOUNDARIES} and target_segment_ids")
            inputs[c.INPUT_IDS] = unmarked(ids)
        run = partial(self._run_in_groups, module, forward, segments) if call.has_packs else forward
        return self.loss(module, run, inputs, call)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_in_groups(self, model: PreTrainedModel, forward: Forward, segments: Any, /, **inputs: Any) -> Any:
        labels = [] if inputs.get(c.LABELS) is None else [inputs[c.LABELS]]
        of_sources, of_targets, *labels = to_host([*segments, *labels])
        sources, targets = Layout.of(of_sources), Layout.of(of_targets)
        source = {name: value for name, value in inputs.items() if name.startswith("output_") or name == c.INPUT_IDS}
        target = without(inputs, c.INPUT_IDS, c.ATTENTION_MASK) | {"use_cache": False, "return_dict": True}
        encode = model.get_encoder()
        if has_neftune(model):
            encode, forward = (partial(with_noise, model, each) for each in (encode, forward))
            source[ROW_LENGTHS], target[ROW_LENGTHS] = sources.example_lengths(), targets.example_lengths()
        by_source = PaddedGroups(sources, groups_for(model, sources, self.method))
        encoded = call_in_groups(encode, source | {"return_dict": True}, by_source, with_mask=True)

        members = groups_for(model, targets, self.method)
        if self.method == Method.UNPADDED:
            members = [group[same] for group in members for same in like_lengths(sources.lengths[group])]
        by_target, their_sources = PaddedGroups(targets, members), PaddedGroups(sources, members)
        calls, states = split_inputs(target, by_target), their_sources.split(encoded.last_hidden_state)
        for index, call in enumerate(calls):
            call["encoder_outputs"] = type(encoded)(last_hidden_state=states[index])
            call[c.ATTENTION_MASK] = their_sources.masks(states[index].device)[index]
        counts = _keep_own_labels(calls, by_target, labels[0]) if labels else []
        parts = [forward(**call) for call in calls]

        decoded = [{n: v for n, v in part.items() if not n.startswith("encoder_")} for part in parts]
        outputs = join_outputs(decoded, by_target.shapes, by_target.join)
        outputs["encoder_last_hidden_state"] = encoded.last_hidden_state
        if encoded.get("hidden_states") is not None:
            outputs["encoder_hidden_states"] = encoded.hidden_states
        if labels:
            summed = sum(part.loss * count for part, count in zip(parts, counts, strict=True))
            outputs["loss"] = summed / max(sum(counts), 1)
        outputs = type(parts[0])(**outputs)
        return outputs.to_tuple() if inputs.get("return_dict") is False else outputs


def _keep_own_labels(calls: list[Batch], groups: PaddedGroups, labels_on_host: torch.Tensor) -> list[int]:
    """Takes those of padding and fillers out of each group's call, and returns how many are left."""
    counts = []
    for number, (call, labels) in enumerate(zip(calls, groups.split(labels_on_host), strict=True)):
        is_filler, mask = groups.is_filler[number], groups.masks(call[c.LABELS].device)[number]
        counts.append(0 if is_filler else int(((labels.numpy() != c.IGNORE) & groups.real[number]).sum()))
        own = call[c.LABELS].masked_fill((mask == 0) | is_filler, c.IGNORE)
        call[c.LABELS] = own if counts[-1] else own.as_subclass(NoLabels)
    return counts
