"""Masks for whole rows, which a model that is not prepared may need. They are quadratic in the pack's length."""

import torch
from transformers import PreTrainedConfig

FULL, SLIDING = "full_attention", "sliding_attention"
#: For each kind of layer, how far a token sees: None for no limit.
Windows = tuple[tuple[str, int | None], ...]


def additive_mask(
    queries: torch.Tensor, keys: torch.Tensor, dtype: torch.dtype, causal: bool = False, reach: int | None = None
) -> torch.Tensor:
    """Shape (rows, 1, queries, keys). It holds floats, because eager attention would add booleans to the scores."""
    visible = queries[:, None, :, None] == keys[:, None, None, :]
    if causal or reach is not None:
        visible = visible.tril(0 if causal else reach)
    if reach is not None:
        visible = visible.triu(-reach)
    return torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=visible.device).masked_fill_(
        visible, 0
    )


def positions_in(segments: torch.Tensor) -> torch.Tensor:
    """``[[0, 0, 1, 1, 1]]`` gives ``[[0, 1, 0, 1, 2]]``."""
    places = torch.arange(segments.shape[1], device=segments.device).expand_as(segments)
    is_first = torch.diff(segments, prepend=segments[:, :1]) != 0
    return places - (places * is_first).cummax(dim=1).values


def windows_of(config: PreTrainedConfig, causal: bool) -> Windows:
    try:
        window = getattr(config, "sliding_window", None)
    except RuntimeError:  # it differs from layer to layer, so the probe will find that no such mask is enough
        window = None
    reach = window - 1 if window and causal else window  # a causal window counts the token itself
    kinds = set(getattr(config, "layer_types", None) or ())
    return ((FULL, None), (SLIDING, reach)) if SLIDING in kinds else ((FULL, None if kinds else reach),)


def masks_for(
    segments: torch.Tensor, dtype: torch.dtype, causal: bool, windows: Windows
) -> "torch.Tensor | dict[str, torch.Tensor]":
    masks = {kind: additive_mask(segments, segments, dtype, causal, reach) for kind, reach in windows}
    # One mask would be used for every layer, and would override the sliding windows.
    return masks if len(masks) > 1 else next(iter(masks.values()))
