"""A few tokens of a real batch, for a trainer's check of itself."""

from typing import Any

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.training.batches import layout
from hf_packing.training.batches.layout import FLASH_ARGUMENTS, SEGMENT_IDS, SEQ_IDX, TARGET_SEGMENT_IDS, Batch, Layout
from hf_packing.training.batches.loss import WEIGHT_BITS, count_trained
from hf_packing.training.batches.marks import marked

_TOKENS_OF_AN_EXAMPLE = 32
_FOLLOW_THE_TARGET = (c.LABELS, "decoder_input_ids", c.LOSS_WEIGHTS, WEIGHT_BITS, TARGET_SEGMENT_IDS)


def two_examples(batch: Batch) -> tuple[Batch, Batch]:
    """Two examples of a pack, cut to one length around their first trained tokens: as two rows, and as one pack.

    Without padding, each row is what its example is alone, even to code that reads the length of a row.
    """
    has_pairs, has_images = TARGET_SEGMENT_IDS in batch, batch.get("pixel_values") is not None
    if c.POSITION_IDS not in batch:  # a kernel's boundaries are left out below
        batch = batch | {SEGMENT_IDS: layout.segments_of(batch)}
    source = Layout.of(layout.segments_of(batch))
    chosen = np.resize(np.argsort(-source.lengths, kind="stable")[:2], 2)
    sides = [source, Layout.of(batch[TARGET_SEGMENT_IDS])] if has_pairs else [source]
    labels = None if has_pairs or not layout.has_token_labels(batch) else batch[c.LABELS].flatten().cpu().numpy()
    windows = [_windows(side, chosen, labels) for side in sides]
    plain, packed = {}, {}
    for name, value in batch.items():
        side = -1 if name in _FOLLOW_THE_TARGET else 0
        value = layout.text_positions(value) if name == c.POSITION_IDS else value
        if name in (*FLASH_ARGUMENTS, SEQ_IDX) or (name == c.ATTENTION_MASK and layout.padding_mask(batch) is None):
            continue
        if not torch.is_tensor(value) or not value.ndim:
            plain[name] = packed[name] = value
        elif name.startswith(("pixel_", "image_")):
            plain[name] = packed[name] = None
        elif value.shape[:2] == sides[side].shape:
            rows = value.as_subclass(torch.Tensor).flatten(0, 1)[windows[side].to(value.device)]
            plain[name] = rows = _in_window(name, rows, has_images)
            packed[name] = rows.flatten(0, 1)[None]
        else:  # one value for each example, or for each row
            plain[name] = value[chosen] if len(value) == len(source.lengths) else value[[0, 0]]
            packed[name] = plain[name] if len(value) == len(source.lengths) else value[:1]
    for name in {SEGMENT_IDS, TARGET_SEGMENT_IDS} & batch.keys():
        packed[name] = (plain[name] * plain[name].new_tensor([[1], [2]])).view(1, -1)
    packed[c.INPUT_IDS] = marked(packed[c.INPUT_IDS], getattr(batch[c.INPUT_IDS], "needs_preparing", False), True)
    return plain, packed


def _windows(side: Layout, chosen: np.ndarray, labels: np.ndarray | None) -> torch.Tensor:
    """The places of the tokens that are taken. Each example keeps its first, on which many models lean."""
    length, windows = min(_TOKENS_OF_AN_EXAMPLE, *side.lengths[chosen]), []
    for start, whole in zip(side.starts[chosen], side.lengths[chosen], strict=True):
        trained = 0 if labels is None else np.argmax(labels[start : start + whole] != c.IGNORE)
        skipped = np.clip(trained - length // 2, 0, whole - length)
        windows.append(start + np.append(0, skipped + np.arange(1, length)))
    return torch.from_numpy(np.stack(windows))


def _in_window(name: str, rows: torch.Tensor, has_images: bool) -> torch.Tensor:
    """A per-token column of the two examples, made to fit their new length."""
    if name == c.POSITION_IDS:
        return rows[:, :1] + torch.arange(rows.shape[1], device=rows.device)
    if name == c.INPUT_IDS and rows[0].equal(rows[1]):  # a tree would compute them as one row
        rows[1] = rows[1].roll(1)
    if name in (SEGMENT_IDS, TARGET_SEGMENT_IDS, c.ATTENTION_MASK):
        return torch.ones_like(rows)
    if name == c.LABELS and not rows.is_floating_point():
        # One label against many, so that a mean over rows cannot pass for one over tokens. An idle batch has none.
        rows[:, 1:].clamp_(min=0)
        rows[0, :-1], rows[0, -1] = c.IGNORE, 0 if rows.shape[1] > 1 else c.IGNORE
    return rows * 0 if has_images and name.endswith(c.TOKEN_TYPE_IDS) else rows


def two_rows(batch: Batch) -> Batch:
    """Of a padded batch: the one with most padding, and its partner if the halves are chosen and rejected answers."""
    sized = {k: v for k, v in batch.items() if isinstance(v, list) or (isinstance(v, torch.Tensor) and v.ndim)}
    sizes = set(map(len, sized.values()))
    half, mask = max(sizes, default=0) // 2, layout.padding_mask(batch)
    if not half or not sizes <= {half, max(sizes)} or any("pixel" in name for name in batch):
        return dict(batch)
    first = 0 if mask is None else int(mask[: 2 * half].sum(dim=1).argmin()) % half
    rows = [first, first + half]
    # Two columns of padding show as much as all of them. Other widths would no longer line up with the mask.
    widths = {value.shape[1] for value in sized.values() if isinstance(value, torch.Tensor) and value.ndim > 1}
    width = int(mask[rows].any(dim=0).cumsum(0).argmax()) + 3 if mask is not None and len(widths) == 1 else None

    def some(value: Any) -> Any:
        own = rows if len(value) > half else rows[:1]
        if isinstance(value, list):
            return [value[row] for row in own]
        return value[own, :width] if value.ndim > 1 else value[own]

    return {**batch, **{name: some(value) for name, value in sized.items()}}


def with_labels(batch: Batch) -> Batch:
    """Without any, as in an idle batch, a loss shows nothing of itself. So all of its tokens are then trained."""
    if not layout.has_token_labels(batch) or count_trained(batch, shifts_labels=True):
        return batch
    labels, real = batch[c.LABELS].as_subclass(torch.Tensor).clamp(min=0), layout.padding_mask(batch)
    if real is not None and real.shape == labels.shape:
        labels = labels.masked_fill(~(real & torch.nn.functional.pad(real, (1, -1))), c.IGNORE)
    return batch | {c.LABELS: labels}


def with_padding(batch: Batch) -> Batch:
    """A batch without any would not show whether a loss reads it. So its first row loses the last of its tokens."""
    real = layout.padding_mask(batch)
    if real is None or not real.all() or real.shape[1] < 4:
        return batch
    padded = {
        name: batch[name].clone() for name in batch if "mask" in name or name == c.LABELS if _is_like(batch[name], real)
    }
    for name, values in padded.items():
        values[0, -1] = c.IGNORE if name == c.LABELS else 0
    return batch | padded


def _is_like(value: Any, mask: torch.Tensor) -> bool:
    return bool(torch.is_tensor(value) and value.shape == mask.shape)
