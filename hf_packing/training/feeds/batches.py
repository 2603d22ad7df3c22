"""Rows to a batch, with what the logs and the evaluation need to know about it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.core.errors import SetupError
from hf_packing.core.schema import INPUT, TARGET
from hf_packing.training.collators.packs import Pack, packs_in
from hf_packing.training.collators.rows import Batch, Row
from hf_packing.training.isolation.seq2seq import SOURCE_SEGMENTS
from hf_packing.training.isolation.tensors import NoLabels

#: Where each example starts among the tokens of a batch, read row after row, and its length.
Spans = list[tuple[int, int]]
#: In ``Loaded.counts``, followed by the name of a mixture's source.
SOURCE = "source "


class IdleBatch(dict[str, Any]):
    """Keeps a rank in step when nothing is left for it. Its loss counts for nothing."""


class Loaded(NamedTuple):
    """A batch, and what its rows showed."""

    batch: Batch
    #: Its real ``tokens``, the ``slots`` that it has for tokens, and the tokens of each source.
    counts: dict[str, int]
    #: In evaluation, for a batch of packs: the examples in ``input_ids``, and for pairs in ``labels``.
    spans: dict[str, Spans]

    def idle(self) -> "Loaded":
        batch = IdleBatch(self.batch)
        if has_token_labels(batch):
            batch[c.LABELS] = torch.full_like(batch[c.LABELS], c.IGNORE).as_subclass(NoLabels)
        return Loaded(batch, {}, self.spans)


@dataclass(frozen=True)
class Collate:
    """Runs a collator on the ``columns`` that the trainer keeps. ``pack_length`` is the limit of a pack, if known."""

    collator: Callable[[list[Row]], Batch]
    columns: Sequence[str] | None
    is_training: bool
    pack_length: int | None

    def __call__(self, rows: Sequence[Row], seed: Sequence[int]) -> Loaded:
        """``seed`` decides what the collator draws, so that it does not depend on the worker or on a resume."""
        if not self.is_training:
            rows = [_without_fillers(row) for row in rows]
        kept = [{name: row[name] for name in row if self.columns is None or name in self.columns} for row in rows]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
            batch = self.collator([dict(row) for row in kept])
        if self.is_training:
            return Loaded(batch, self._counts(rows, batch), {})
        return Loaded(batch, {}, self._spans(kept, batch) if _has_packs(batch) and c.INPUT_IDS in kept[0] else {})

    def _counts(self, rows: Sequence[Row], batch: Batch) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for row in (_without_fillers(row) for row in rows if row.get(c.INPUT_IDS) is not None):
            lengths, sources = _lengths(row), row.get(c.MIXED_FROM)
            counts["tokens"] += sum(lengths)
            names = [sources] * len(lengths) if isinstance(sources, str) or sources is None else sources
            for name, length in zip(names, lengths, strict=False):
                counts.update({SOURCE + name: length} if name else {})
        if torch.is_tensor(batch.get(c.INPUT_IDS)):
            counts["slots"] = max(batch[c.INPUT_IDS].numel(), len(rows) * (self.pack_length or 0))
        return dict(counts)

    def _spans(self, rows: Sequence[Row], batch: Batch) -> dict[str, Spans]:
        is_pairs = SOURCE_SEGMENTS in batch
        packs = packs_in(
            rows if is_pairs else [{**row, c.LABELS: None} for row in rows], [], TARGET if is_pairs else INPUT
        )
        if len(batch[c.INPUT_IDS]) > len(packs):  # unpacked rows, each padded by itself
            return {}
        # A batch for FlashAttention is one row, with padding between the packs only if they have a fixed length.
        is_strided = len(batch[c.INPUT_IDS]) == len(packs) or bool(getattr(self.collator, "pad_to_length", None))
        names = [c.INPUT_IDS, c.LABELS] if is_pairs else [c.INPUT_IDS]
        spans = {
            name: _laid_out(packs, name, batch[name].numel() // len(packs) if is_strided else None) for name in names
        }
        if not is_pairs:
            _check_starts(spans[c.INPUT_IDS], batch)
        return spans


def has_token_labels(batch: Batch) -> bool:
    labels = batch.get(c.LABELS)
    return bool(isinstance(labels, torch.Tensor) and labels.ndim == 2 and not labels.is_floating_point())


def _has_packs(batch: Batch) -> bool:
    is_padded = getattr(batch.get(c.ATTENTION_MASK), "ndim", 0) == 2
    return SOURCE_SEGMENTS in batch or (c.POSITION_IDS in batch and not is_padded)


def _without_fillers(row: Row) -> Row:
    """A bucket's fillers are its last examples."""
    if c.IS_FILLER not in row:
        return row
    real = sum(not is_filler for is_filler in row[c.IS_FILLER])
    return {name: values if name in c.BUCKET_SHAPES else values[:real] for name, values in row.items()}


def _lengths(row: Row) -> list[int]:
    if c.IS_FILLER in row:
        return [len(ids) for ids in row[c.INPUT_IDS]]
    if row.get(c.SEQ_LENGTHS) is not None:
        return [int(length) for length in row[c.SEQ_LENGTHS]]
    mask = row.get(c.ATTENTION_MASK)
    return [len(row[c.INPUT_IDS]) if mask is None else int(np.count_nonzero(mask))]


def _laid_out(packs: list[Pack], name: str, stride: int | None) -> Spans:
    spans, start = [], 0
    for number, pack in enumerate(packs):
        start = start if stride is None else number * stride
        for example in pack:
            spans.append((start, len(example[name])))
            start += len(example[name])
    return spans


def _check_starts(spans: Spans, batch: Batch) -> None:
    positions = batch[c.POSITION_IDS].flatten()[: batch[c.INPUT_IDS].numel()]
    fits = sum(spans[-1]) <= len(positions)
    if not fits or (positions[[start for start, _ in spans]] != positions[0]).any():
        raise SetupError("the collator has cut or moved the rows' examples, so their results cannot be told apart")
