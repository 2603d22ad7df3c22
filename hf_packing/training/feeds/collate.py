"""Running the trainer's collator, checking that it has not harmed the rows, and counting what they held."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_packing.core import columns as c
from hf_packing.core.errors import IsolationError, PackingError, SetupError
from hf_packing.core.schema import INPUT
from hf_packing.core.structure import example_edges
from hf_packing.training.batches import layout
from hf_packing.training.batches.layout import SEGMENT_IDS, TARGET_SEGMENT_IDS, Batch, Layout, Row, has_token_labels
from hf_packing.training.batches.marks import NoLabels
from hf_packing.training.collators.rows import packs_in

#: In ``Loaded.counts``, followed by the name of a mixture's source.
SOURCE = "source "
_OF_OUR_ROWS = {c.SEQ_LENGTHS, c.IS_FILLER, c.LOSS_WEIGHTS, c.IMAGES}
USE_OURS = "pass data_collator=hp.PackedCollator(model) for packs and hp.PaddingCollator for other rows, or pass none"


class IdleBatch(dict[str, Any]):
    """Keeps a rank in step when nothing is left for it. Its loss counts for nothing."""


class Loaded(NamedTuple):
    """A batch, with its real ``tokens``, the ``slots`` that it has for tokens, and the tokens of each source."""

    batch: Batch
    counts: dict[str, int]

    def idle(self) -> "Loaded":
        return Loaded(IdleBatch(without_labels(self.batch) if has_token_labels(self.batch) else self.batch), {})


def without_labels(batch: Row) -> Batch:
    return {**batch, c.LABELS: torch.full_like(batch[c.LABELS], c.IGNORE).as_subclass(NoLabels)}


@dataclass(frozen=True)
class Collate:
    """Runs in the loader's workers."""

    collator: Callable[[list[Batch]], Batch]
    #: Any other than ours, or a wrapper around ours. What it makes of the rows is checked.
    is_foreign: bool
    #: Those that the collator is given, and those of them that the trainer would have removed. None stands for all.
    columns: Collection[str] | None
    added_columns: Collection[str]
    is_training: bool
    #: The limit of a pack, if known.
    pack_length: int | None

    def __call__(self, rows: Sequence[Row], seed: Sequence[int]) -> Loaded:
        """``seed`` decides what the collator draws, so that it does not depend on the worker or on a resume."""
        real = [_without_fillers(row) for row in rows]
        given = rows if self.is_training and not self.is_foreign else real
        kept = [{name: row[name] for name in row if self.columns is None or name in self.columns} for row in given]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
            batch = self._checked(real, kept) if self.is_foreign else self.collator(kept)
        return Loaded(batch, self._counts(real, batch) if self.is_training else {})

    def _checked(self, rows: Sequence[Row], kept: list[Batch]) -> Batch:
        has_packs = c.INPUT_IDS in rows[0] and c.IS_FILLER not in rows[0]
        has_packs = has_packs and any(c.SEQ_LENGTHS in row or len(_lengths(row)) > 1 for row in rows)
        try:
            batch = self.collator(kept)
        except (ValueError, TypeError, RuntimeError) as error:  # transformers' own padding fails on our columns
            if isinstance(error, PackingError) or _OF_OUR_ROWS.isdisjoint(rows[0]):
                raise
            raise SetupError(f"the trainer's collator cannot take these rows ({error}): {USE_OURS}") from error
        if not isinstance(batch, Mapping):
            return batch
        if c.LOSS_WEIGHTS not in batch and any(map(_has_weights, rows)):
            raise SetupError(f"the trainer's collator would lose the dataset's loss_weights: {USE_OURS}")
        if "pixel_values" not in batch and any(any(map(len, row.get(c.IMAGES) or ())) for row in rows):
            raise SetupError(f"the trainer's collator would lose the rows' images: {USE_OURS}")
        unread = {c.SEQ_LENGTHS, c.IS_FILLER, *c.BUCKET_SHAPES}.intersection(self.added_columns, batch)
        batch = {name: batch[name] for name in batch if name not in unread} if unread else batch
        return _with_boundaries(rows, batch) if has_packs and c.INPUT_IDS in batch else batch

    def _counts(self, rows: Sequence[Row], batch: Batch) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for row in (row for row in rows if row.get(c.INPUT_IDS) is not None):
            lengths, sources = _lengths(row), row.get(c.MIXED_FROM)
            counts["tokens"] += sum(lengths)
            names = [sources] * len(lengths) if isinstance(sources, str) or sources is None else sources
            for name, length in zip(names, lengths, strict=False):
                counts.update({SOURCE + name: length} if name else {})
        if isinstance(batch, Mapping) and torch.is_tensor(batch.get(c.INPUT_IDS)):
            counts["slots"] = max(batch[c.INPUT_IDS].numel(), len(rows) * (self.pack_length or 0))
        return dict(counts)


def _with_boundaries(rows: Sequence[Row], batch: Batch) -> Batch:
    """Raises ``IsolationError`` unless the batch keeps these packs' examples apart, and trains only their labels."""
    segments, lengths = layout.segments_of(batch), [length for row in rows for length in _lengths(row)]
    shown = Layout.of(segments)
    leak = IsolationError(f"the trainer's collator would let the examples of a pack see each other: {USE_OURS}")
    is_joined = len(shown.lengths) < len(lengths) and shown.lengths.sum() >= sum(lengths)
    if is_joined or (c.TARGET_SEQ_LENGTHS in rows[0] and TARGET_SEGMENT_IDS not in batch):
        raise leak
    if SEGMENT_IDS in batch:
        return batch
    bare = rows if has_token_labels(batch) else [{**row, c.LABELS: None} for row in rows]
    examples = [example for pack in packs_in(bare, [], INPUT) for example in pack]
    try:
        found = layout.locate_examples(batch[c.INPUT_IDS], [example[c.INPUT_IDS] for example in examples])
    except IsolationError as error:
        raise IsolationError(f"{error}: {USE_OURS}") from error
    if not np.isin(found.starts, shown.starts).all():
        raise leak
    for example, labels in zip(examples, found.split(batch[c.LABELS]) if has_token_labels(batch) else (), strict=False):
        # Without labels, every token is trained but an example's first.
        untrained = example[c.LABELS] == c.IGNORE if c.LABELS in example else np.arange(len(labels)) == 0
        if (labels.numpy()[untrained] != c.IGNORE).any():
            raise IsolationError(f"the trainer's collator would train tokens that the rows do not train: {USE_OURS}")
    is_real = found.per_token(np.ones(sum(lengths), np.int64))
    return {**batch, SEGMENT_IDS: segments * is_real} if layout.may_show_boundaries(batch) else batch


def _has_weights(row: Row) -> bool:
    if row.get(c.LOSS_WEIGHTS) is None or row.get(c.INPUT_IDS) is None:
        return False
    join = np.concatenate if c.IS_FILLER in row else np.asarray
    weights, labels = (join(row.get(name, row[c.INPUT_IDS])) for name in (c.LOSS_WEIGHTS, c.LABELS))
    return weights.shape == labels.shape and bool((weights[labels != c.IGNORE] != 1).any())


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
    mask, positions = row.get(c.ATTENTION_MASK), row.get(c.POSITION_IDS)
    if mask is None and positions is not None and np.ndim(positions) == 1:
        return list(np.diff(example_edges(len(row[c.INPUT_IDS]), None, positions, c.SEQ_LENGTHS)).tolist())
    return [len(row[c.INPUT_IDS]) if mask is None else int(np.count_nonzero(mask))]
