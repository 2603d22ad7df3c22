"""Cutting a trainer's batches into units, and joining any units into a batch of the same form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.core.ragged import Ints, Numbers
from hf_packing.training.batches.layout import (
    FLASH_ARGUMENTS,
    SEGMENT_IDS,
    SEQ_IDX,
    TARGET_SEGMENT_IDS,
    Batch,
    Layout,
    may_show_boundaries,
    segments_of,
)
from hf_packing.training.batches.loss import STEP_ITEMS, WEIGHT_BITS, Arrays, exact_weights, weight_entries
from hf_packing.training.batches.marks import unmarked
from hf_packing.training.batches.transfers import to_host
from hf_packing.training.collators.rows import padded

#: These describe a batch, and not its examples. A prepared model finds a kernel's boundaries by itself.
_OF_THE_BATCH = {SEGMENT_IDS, TARGET_SEGMENT_IDS, WEIGHT_BITS, STEP_ITEMS, *FLASH_ARGUMENTS, SEQ_IDX, "use_cache"}


class Indivisible(Exception):
    """Says why a step keeps the trainer's batches."""


class Side(NamedTuple):
    """The columns that have a value for each token of one sequence, such as a prompt or a target."""

    tokens: str
    mask: str | None
    others: tuple[str, ...] = ()
    #: The next side goes on from its last token, so it is padded on the left.
    is_prompt: bool = False


class Columns(NamedTuple):
    """All that the batches of one kind of trainer may hold."""

    sides: tuple[Side, ...]
    #: Those with one value for each unit.
    values: tuple[str, ...] = ()
    #: 2 where the first half of a batch is the chosen answers, and the second the rejected.
    rows: int = 1


@dataclass
class Unit:
    """What one term of the loss needs: an example, or the two of a pair. Padding is left out."""

    examples: list[Arrays]
    values: Arrays
    #: The padding that stood before each example. Most models count it in their positions.
    offsets: list[int]
    is_packed: bool
    #: What the loss is a mean over, such as trained tokens, and what each of those weighs in the step's loss.
    items: int = 1
    weight: float = 1.0


def holds_packs(batch: Batch) -> bool:
    if SEGMENT_IDS in batch or not may_show_boundaries(batch) or c.INPUT_IDS not in batch:
        return SEGMENT_IDS in batch
    return batch.get(c.ATTENTION_MASK) is None or bool(segments_of(batch).max() > 1)


def cut(batch: Batch, columns: Columns) -> list[Unit]:
    """For a batch ``on_host``. Raises ``Indivisible`` if it holds anything else than these columns."""
    arrays, is_packed = _arrays(batch, columns), holds_packs(batch)
    layouts = [
        Layout.of(segments_of(batch, side.tokens)) if is_packed else _rows_in(arrays, side, number > 0)
        for number, side in enumerate(columns.sides)
    ]
    examples: list[Arrays] = [{} for _ in layouts[0].starts]
    for side, layout in zip(columns.sides, layouts, strict=True):
        for name in (name for name in (side.tokens, *side.others) if name in arrays):
            if arrays[name].shape != layout.shape or len(layout.starts) != len(examples):
                raise Indivisible(f"its {name} do not line up with its tokens")
            flat = arrays[name].ravel()
            for example, start, length in zip(examples, layout.starts.tolist(), layout.lengths.tolist(), strict=True):
                example[name] = flat[start : start + length]
    count, values = len(examples) // columns.rows, [name for name in columns.values if name in arrays]
    if not count or count * columns.rows != len(examples) or any(arrays[name].shape[:1] != (count,) for name in values):
        raise Indivisible("its batches do not have a row for each example")
    offsets = [0] * len(examples) if is_packed else (layouts[0].starts % layouts[0].shape[1]).tolist()
    return [
        Unit(examples[n::count], {name: arrays[name][n] for name in values}, offsets[n::count], is_packed)
        for n in range(count)
    ]


def on_host(batch: Batch) -> Batch:
    """In one read. What has more dimensions than a column stays where it is."""
    names = [name for name, value in batch.items() if torch.is_tensor(value) and value.ndim <= 2]
    return batch | dict(zip(names, to_host([unmarked(batch[name]) for name in names]), strict=True))


def _arrays(batch: Batch, columns: Columns) -> Arrays:
    known = {*columns.values, *(name for side in columns.sides for name in (side.tokens, side.mask, *side.others))}
    given = {name: value for name, value in batch.items() if value is not None and name not in _OF_THE_BATCH}
    unknown = [name for name, value in given.items() if name not in known or not torch.is_tensor(value)]
    if unknown:
        raise Indivisible(f"its batches hold {', '.join(unknown)}")
    if missing := [side.tokens for side in columns.sides if side.tokens not in given]:
        raise Indivisible(f"its batches have no {missing[0]}")
    if any(given[side.mask].shape != given[side.tokens].shape for side in columns.sides if side.mask in given):
        raise Indivisible("its batches have an attention mask of their own")
    given |= {c.LOSS_WEIGHTS: exact_weights(batch)} if c.LOSS_WEIGHTS in given else {}
    return {name: as_array(value) for name, value in given.items()}


def as_array(tensor: torch.Tensor) -> Numbers:
    plain = to_host([unmarked(tensor)])[0]
    array: Numbers = (plain.float() if plain.dtype == torch.bfloat16 else plain).numpy()
    return array


def _rows_in(arrays: Arrays, side: Side, goes_on: bool) -> Layout:
    """One example in each row. A side that ``goes_on`` from another has no padding before it, and may be empty."""
    tokens = arrays[side.tokens]
    rows, width = tokens.shape
    if side.mask is None:  # a target ends with its last label
        lengths = np.maximum(((tokens != c.IGNORE) * np.arange(1, width + 1)).max(axis=1), 1)
        return Layout((rows, width), np.arange(rows) * width, lengths)
    real = arrays.get(side.mask, np.ones_like(tokens)) != 0
    starts, lengths = real.argmax(axis=1), real.sum(axis=1)
    is_one_run = (real == ((np.arange(width) - starts[:, None]) % width < lengths[:, None])).all()
    is_in_place = not starts.any() if goes_on else lengths.all() and (starts + lengths <= width).all()
    if not is_one_run or not is_in_place or (side.is_prompt and (starts + lengths < width).any()):
        raise Indivisible("an attention mask has gaps, or hides a whole row")
    return Layout((rows, width), np.arange(rows) * width + starts, lengths)


def join(units: Sequence[Unit], columns: Columns, pad_id: int, first_position: int) -> Batch:
    """Each token has the position that it had in the trainer's batch."""
    examples = [unit.examples[row] for row in range(columns.rows) for unit in units]
    batch: Batch = {name: torch.from_numpy(np.stack([unit.values[name] for unit in units])) for name in units[0].values}
    for side, segments in zip(columns.sides, (SEGMENT_IDS, TARGET_SEGMENT_IDS), strict=False):
        ones = [np.ones(len(example[side.tokens]), np.int64) for example in examples]
        parts: dict[str, list[Numbers]] = {side.mask: list(ones)} if side.mask else {}
        for name in (name for name in (side.tokens, *side.others) if any(name in each for each in examples)):
            parts[name] = [example.get(name, own) for example, own in zip(examples, ones, strict=True)]  # weights of 1
        if units[0].is_packed:
            parts[segments] = [own * number for number, own in enumerate(ones, 1)]
            parts = {name: [np.concatenate(values)] for name, values in parts.items()}
        width = max(1, *map(len, parts[side.tokens]))
        for name, values in parts.items():
            fill = c.IGNORE if name == c.LABELS else pad_id if name in (side.tokens, "decoder_input_ids") else 0
            batch[name] = padded(values, width, fill, "left" if side.is_prompt else "right")
    offsets = np.array([unit.offsets[row] for row in range(columns.rows) for unit in units])
    if c.POSITION_IDS not in batch and (offsets.any() or columns.sides[0].is_prompt):
        batch[c.POSITION_IDS] = _positions(batch, columns, offsets + first_position)
    return batch | (weight_entries(batch[c.LOSS_WEIGHTS].float()) if c.LOSS_WEIGHTS in batch else {})


def _positions(batch: Batch, columns: Columns, firsts: Ints) -> torch.Tensor:
    real = torch.cat([batch[side.mask] for side in columns.sides if side.mask], dim=1)
    return (real.cumsum(dim=1) - 1 + torch.from_numpy(firsts)[:, None]) * real
