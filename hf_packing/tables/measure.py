"""Figures that can be read off packed or bucketed rows themselves. They add up over tables."""

from collections import Counter

import numpy as np
import pyarrow as pa

from hf_packing.core import columns as c
from hf_packing.core.ledger import Ledger
from hf_packing.core.ragged import Ints, group_sums, offsets_of
from hf_packing.core.structure import Structure
from hf_packing.planning.patterns import histogram_of
from hf_packing.tables.likeness import distinct_in, slices_of
from hf_packing.tables.lists import Lists, column_or_nulls, has_values, is_list, to_numpy
from hf_packing.tables.shares import source_totals
from hf_packing.tables.structure import structure_of

#: The total of the packs' distinct tokens.
COMPUTED = "computed_tokens"


def measure(batch: pa.RecordBatch, shares_prefixes: bool = False) -> Ledger:
    """A ledger of these rows as written ones. With ``shares_prefixes``, a row's length is its distinct tokens."""
    structure = structure_of(batch)
    totals, sizes = _totals(batch, structure), group_sums(structure.lengths, structure.offsets)
    if shares_prefixes:
        ids = slices_of(Lists.of(batch[c.INPUT_IDS]).numbers(), offsets_of(structure.lengths)[:-1], structure.lengths)
        sizes = distinct_in(ids, structure.offsets)
        totals[COMPUTED] = int(sizes.sum())
    return Ledger(
        totals=totals, lengths=Counter(histogram_of(structure.lengths)), longest_row=int(sizes.max(initial=0))
    )


def totals_of(batch: pa.RecordBatch, shares_prefixes: bool = False) -> Counter[str]:
    """Only the ``totals`` of ``measure``, which is all that a stream keeps."""
    return measure(batch, True).totals if shares_prefixes else _totals(batch, structure_of(batch))


def checksum(batch: pa.RecordBatch) -> int:
    """Tells whether these are still the rows that a record describes, in any order."""
    return _checksum(structure_of(batch))


def _totals(batch: pa.RecordBatch, structure: Structure) -> Counter[str]:
    totals = (_measure_batches if c.IS_FILLER in batch.schema.names else _measure_packs)(batch, structure)
    totals["checksum"] = _checksum(structure)
    if has_values(batch, c.MIXED_FROM):
        totals.update(_by_source(batch, structure))
    return totals


def _by_source(batch: pa.RecordBatch, structure: Structure) -> Counter[str]:
    sources, tokens, names = batch[c.MIXED_FROM], structure.lengths, batch.schema.names
    rows = np.repeat(np.arange(len(batch)), structure.counts)
    if not is_list(sources.type):
        sources = sources.take(rows)
    elif (Lists.of(sources).lengths == structure.counts).all():
        sources = sources.flatten()
    else:  # joined with packs from no mixture
        return Counter()
    labels = Lists.of(column_or_nulls(batch, c.LABELS))
    edges = offsets_of(Lists.of(batch[c.TARGET_SEQ_LENGTHS]).numbers() if c.TARGET_SEQ_LENGTHS in names else tokens)
    if is_list(labels.values.type):  # buckets
        labels = Lists.of(labels.values)
        edges = offsets_of(labels.lengths)
    has_labels = pa.types.is_integer(labels.values.type) and len(labels.values) == edges[-1] and np.diff(edges).all()
    trained = np.add.reduceat(labels.numbers() != c.IGNORE, edges[:-1], dtype=np.int32) if has_labels else tokens
    real = ~to_numpy(batch[c.IS_FILLER].flatten()) if c.IS_FILLER in names else True
    return source_totals(sources, tokens * real, trained * real)


def _checksum(structure: Structure) -> int:
    """It is stored, so it must not change."""
    return int(_scramble(group_sums(_scramble(structure.lengths), structure.offsets)).sum(dtype=np.uint64))


def _scramble(values: Ints) -> Ints:
    words = values.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    words ^= words >> np.uint64(29)
    return (words * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(33)).view(np.int64)


def _measure_packs(packs: pa.RecordBatch, structure: Structure) -> Counter[str]:
    lengths = structure.lengths
    totals = Counter(rows=len(packs), examples=len(lengths), tokens=int(lengths.sum()))
    names = packs.schema.names
    if c.LABELS in names and pa.types.is_integer(packs[c.LABELS].type.value_type):
        labels = to_numpy(packs[c.LABELS].flatten())
        totals["trained_tokens"] = int(np.count_nonzero(labels != c.IGNORE))
        if c.TARGET_SEQ_LENGTHS in names:
            totals["target_tokens"] = len(labels)
    else:
        totals["trained_tokens"] = totals["tokens"] - totals["examples"]
    return totals


def _measure_batches(batches: pa.RecordBatch, structure: Structure) -> Counter[str]:
    real = ~to_numpy(batches[c.IS_FILLER].flatten())
    lengths, offsets = structure.lengths, structure.offsets
    totals = Counter(rows=len(batches), examples=int(real.sum()), fillers=int((~real).sum()))
    names = batches.schema.names
    if c.INPUT_IDS not in names or not len(lengths):
        return totals
    totals["tokens"] = totals["trained_tokens"] = int(lengths[real].sum())
    totals["slots"] = _padded_size(batches, c.BUCKET_LENGTH, lengths, offsets)
    if c.LABELS in names and is_list(batches[c.LABELS].type.value_type):
        labels = Lists.of(batches[c.LABELS].flatten())
        trained = group_sums(labels.numbers() != c.IGNORE, offsets_of(labels.lengths))
        totals["trained_tokens"] = int(trained[real].sum())
        totals["label_tokens"] = int(labels.lengths[real].sum())
        totals["label_slots"] = _padded_size(batches, c.BUCKET_TARGET_LENGTH, labels.lengths, offsets)
        totals["unlike_lengths"] = int((labels.lengths != lengths).sum())
    return totals


def _padded_size(batches: pa.RecordBatch, fixed: str, lengths: Ints, offsets: Ints) -> int:
    widths = to_numpy(batches[fixed]) if fixed in batches.schema.names else np.maximum.reduceat(lengths, offsets[:-1])
    return int((widths * np.diff(offsets)).sum())
