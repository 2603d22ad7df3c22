"""Layers that scale themselves by the length of a row, and so would notice a pack."""

from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_packing.core import columns as c
from hf_packing.training.batches.layout import Batch
from hf_packing.training.batches.transfers import upload
from hf_packing.training.isolation.attention.call import Call, isolated_call
from hf_packing.training.isolation.patching.forwards import Forward

#: An argument of ``with_noise``: for each token, the length of the row that NEFTune would have seen.
ROW_LENGTHS = "row_lengths"


def rope_limit(config: PreTrainedConfig) -> int | None:
    """The length past which LongRoPE and dynamic RoPE change the frequencies of a whole batch. None for other kinds."""
    parameters = getattr(config, "rope_parameters", None) or {}
    kinds = [each for each in (parameters, *parameters.values()) if isinstance(each, dict)]
    limits = [each["original_max_position_embeddings"] for each in kinds if each.get("rope_type") == "longrope"]
    limits += [config.max_position_embeddings for each in kinds if "dynamic" in each.get("rope_type", "")]
    return min(limits, default=None)


def rotary_layers_in(backbone: torch.nn.Module) -> list[torch.nn.Module]:
    return [child for child in backbone.children() if hasattr(child, "rope_type")]


def run_rotary(limit: int, module: torch.nn.Module, forward: Forward, inputs: Batch) -> Any:
    """Once for the short examples of the packs, and once for each length past the limit."""
    call = isolated_call()
    if call is None or not call.has_packs or call.tree is not None or call.segments.shape[1] <= limit:
        return forward(**inputs)
    return _rotate_by_length(limit, forward, call, inputs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _rotate_by_length(limit: int, forward: Forward, call: Call, inputs: Batch) -> Any:
    positions = inputs[c.POSITION_IDS]
    lengths = upload(call.layout.example_lengths(), positions.device)
    # Dynamic RoPE keeps its frequencies until it meets a longer row or a short one, so the order matters.
    forward(**{**inputs, c.POSITION_IDS: torch.zeros_like(positions[..., :1])})
    outputs = forward(**{**inputs, c.POSITION_IDS: positions * (lengths <= limit)})
    for length in np.unique(call.layout.lengths[call.layout.lengths > limit]).tolist():
        own = forward(**{**inputs, c.POSITION_IDS: positions * (lengths == length)})
        merge = partial(torch.where, (lengths == length)[..., None])
        outputs = merge(own, outputs) if torch.is_tensor(own) else tuple(map(merge, own, outputs))
    return outputs


def has_neftune(model: PreTrainedModel) -> bool:
    try:
        return bool(model.training and getattr(model.get_input_embeddings(), "neftune_noise_alpha", 0))
    except NotImplementedError:
        return False


def with_noise(model: PreTrainedModel, forward: Forward, /, **inputs: Any) -> Any:
    """NEFTune divides its noise by the root of a row's length. This adds the noise of ``ROW_LENGTHS`` in its place."""
    lengths, embeddings = inputs.pop(ROW_LENGTHS), model.get_input_embeddings()
    alpha, embeddings.neftune_noise_alpha = embeddings.neftune_noise_alpha, 0

    def add_noise(module: torch.nn.Module, ids: object, states: torch.Tensor) -> torch.Tensor:
        if module is not embeddings:  # the replicas of DataParallel share their hooks
            return states
        size = alpha / (upload(lengths, states.device)[..., None] * states.shape[-1]).sqrt()
        return states + (torch.empty_like(states).uniform_(-1, 1) * size).to(states.dtype)

    try:
        with embeddings.register_forward_hook(add_noise):
            return forward(**inputs)
    finally:
        embeddings.neftune_noise_alpha = alpha
