"""Where the examples of a batch are. Our collators say it in ``segment_ids``; ``infer_segments`` is for all others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError
from hf_packing.core.ragged import Ints, offsets_of, ranges
from hf_packing.training.batches.transfers import to_host

Row = Mapping[str, Any]
#: The arguments of a model's ``forward``: tensors, and a few numbers and flags.
Batch = dict[str, Any]

#: For each token, the number of its example within its row, from 1. Padding is 0.
SEGMENT_IDS = "segment_ids"
#: The same for the targets of an encoder-decoder.
TARGET_SEGMENT_IDS = "target_segment_ids"
#: The boundaries as FlashAttention takes them, and as the kernels of convolutions do.
FLASH_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
SEQ_IDX = "seq_idx"


@dataclass
class Layout:
    """The first token and the length of each example, with the rows of the batch laid end to end."""

    shape: tuple[int, int]
    starts: Ints
    lengths: Ints

    @classmethod
    def of(cls, segments: torch.Tensor) -> "Layout":
        numbers = to_host([segments])[0].numpy()
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        lengths = np.diff(starts, append=numbers.size)
        is_real = numbers.ravel()[starts] > 0
        return cls(numbers.shape, starts[is_real], lengths[is_real])

    @classmethod
    def of_one_row(cls, lengths: Ints) -> "Layout":
        return cls((1, int(lengths.sum())), offsets_of(lengths)[:-1], lengths)

    @classmethod
    def of_whole_rows(cls, rows: int, width: int) -> "Layout":
        return cls((rows, width), np.arange(rows) * width, np.full(rows, width))

    @property
    def size(self) -> int:
        """The tokens of the batch, with its padding."""
        return self.shape[0] * self.shape[1]

    def lengths_with_padding(self) -> Ints:
        """For a kernel whose boundaries must cover every token: each run of padding counts as an example."""
        return np.diff(np.unique(np.r_[0, self.starts, self.starts + self.lengths, self.size]))

    def per_token(self, values: Ints, padding: int = 0) -> torch.Tensor:
        """From a value for each real token to a tensor in the batch's shape."""
        spread = np.full(self.size, padding, np.int64)
        spread[ranges(self.starts, self.lengths)] = values
        return torch.from_numpy(spread).view(self.shape)

    def positions(self, first: int) -> torch.Tensor:
        return self.per_token(ranges(first, self.lengths), first)

    def example_lengths(self) -> torch.Tensor:
        """For each token, the length of its example."""
        return self.per_token(np.repeat(self.lengths, self.lengths), 1)

    def split(self, values: torch.Tensor) -> list[torch.Tensor]:
        """From (rows, width, ...) to one (length, ...) for each example."""
        flat = values.flatten(0, 1)
        return [flat[start : start + length] for start, length in zip(self.starts, self.lengths, strict=True)]


def flash_arguments(lengths: Ints) -> Batch:
    edges, longest = torch.from_numpy(offsets_of(lengths).astype(np.int32)), int(lengths.max())
    return dict(zip(FLASH_ARGUMENTS, (edges, edges, longest, longest), strict=True))


def may_show_boundaries(batch: Row) -> bool:
    """Whether the batch has anything by which ``infer_segments`` could find several examples in a row."""
    has_those_of_kernels = batch.get(FLASH_ARGUMENTS[0]) is not None or batch.get(SEQ_IDX) is not None
    return batch.get(c.POSITION_IDS) is not None or (has_those_of_kernels and batch.get(c.ATTENTION_MASK) is None)


def infer_segments(batch: Row, shape: Sequence[int]) -> torch.Tensor:
    """For another collator's batch. Padding is what is masked.

    Without a mask, an example begins where positions do not rise, or where a kernel is told that one does. With one,
    transformers takes a row for one example, so only a return to the row's lowest position counts.
    """
    positions, mask = batch.get(c.POSITION_IDS), padding_mask(batch)
    if positions is not None:
        positions = text_positions(positions).expand(shape[0], -1)
    if mask is None:
        begins = [] if positions is None else [torch.diff(positions, prepend=positions[:, :1]) <= 0]
        begins += _begins_for_kernels(batch, shape)
        return reduce(torch.logical_or, begins).cumsum(dim=1) if begins else torch.ones(shape, dtype=torch.long)
    if positions is None:
        return mask.long()
    lowest = torch.where(mask, positions, positions.max()).amin(dim=1, keepdim=True)
    follows_padding = torch.diff(mask, prepend=torch.zeros_like(mask[:, :1]))
    return (((positions == lowest) | follows_padding) & mask).cumsum(dim=1) * mask


def _begins_for_kernels(batch: Row, shape: Sequence[int]) -> list[torch.Tensor]:
    numbers = [] if getattr(batch.get(SEQ_IDX), "shape", None) != tuple(shape) else [batch[SEQ_IDX]]
    if (edges := batch.get(FLASH_ARGUMENTS[0])) is not None and shape[0] == 1:
        tokens = torch.arange(shape[1], device=edges.device, dtype=edges.dtype)
        numbers.append(torch.searchsorted(edges, tokens, right=True)[None])
    ids = batch.get(c.INPUT_IDS)  # some loops leave the boundaries on the host
    numbers = numbers if ids is None else [each.to(ids.device) for each in numbers]
    return [torch.diff(each, prepend=each[:, :1] - 1) != 0 for each in numbers]


def segments_of(batch: Row, name: str = c.INPUT_IDS) -> torch.Tensor:
    """Those of ``input_ids`` or of ``labels``, as the batch declares them or else as inferred."""
    declared = batch.get(TARGET_SEGMENT_IDS if name == c.LABELS and TARGET_SEGMENT_IDS in batch else SEGMENT_IDS)
    return infer_segments(batch, batch[name].shape) if declared is None else declared


def locate_examples(tokens: torch.Tensor, examples: Sequence[Ints]) -> Layout:
    """Find each example's tokens in a batch, in order, however a collator has padded or joined them."""
    flat, position, starts = tokens.flatten().cpu().numpy(), 0, []
    for wanted in examples:
        candidates = position + np.flatnonzero(flat[position:] == wanted[0])
        start = next((int(i) for i in candidates if np.array_equal(flat[i : i + len(wanted)], wanted)), None)
        if start is None:
            raise IsolationError("the collator cut or changed the tokens of an example")
        starts.append(start)
        position = start + len(wanted)
    return Layout(tokens.shape, np.array(starts), np.array([len(example) for example in examples]))


def padding_mask(batch: Row) -> torch.Tensor | None:
    """True at real tokens. None if the batch has no mask with one value for each token."""
    mask = batch.get(c.ATTENTION_MASK)
    return mask != 0 if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None


def text_positions(positions: torch.Tensor) -> torch.Tensor:
    """Positions for images are (4, rows, width): those of the text, and three for the rotary embedding."""
    return positions[0] if positions.ndim == 3 else positions


def has_token_labels(batch: Row) -> bool:
    labels = batch.get(c.LABELS)
    return isinstance(labels, torch.Tensor) and labels.ndim == 2 and not labels.is_floating_point()
