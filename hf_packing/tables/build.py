"""Move tokens, once: examples in a source become packs, batches or plain rows."""

import numpy as np
import pyarrow as pa

from hf_packing.core import columns as c
from hf_packing.core.ragged import Flags, Ints, Numbers, group_sums, offsets_of
from hf_packing.core.schema import INPUT, Role, Schema
from hf_packing.tables.examples import TIED, Examples, Groups
from hf_packing.tables.lists import Lists, list_array, to_numpy
from hf_packing.tables.slices import join_slices
from hf_packing.tables.source import Source, Values


def packed_table(source: Source, schema: Schema, packs: Groups, position_ids: bool) -> pa.Table:
    """One row for each pack."""
    examples, offsets = packs.examples, packs.offsets
    values = labelled_tokens(source, schema, examples)
    if schema.mask_first_label and c.LABELS in values:
        values[c.LABELS][offsets_of(examples.lengths)[:-1]] = c.IGNORE
    if position_ids:
        values[c.POSITION_IDS] = _positions(examples.lengths)

    columns: dict[str, pa.Array] = {}
    for sequence, span in examples.spans.items():
        edges = offsets_of(span.lengths)[offsets]
        columns |= {
            name: list_array(edges, flat) for name, flat in values.items() if schema.sequence_of(name) == sequence
        }
        columns[sequence.lengths] = list_array(offsets, span.lengths.astype(np.int32))
    if schema.has_bundles:
        bundles = offsets[:1] if examples.bundles is None else examples.bundles
        columns[c.BUNDLE_SIZES] = list_array(np.searchsorted(bundles, offsets), np.diff(bundles).astype(np.int32))
    columns |= {name: list_array(offsets, column) for name, column in _kept(source, schema, examples).items()}
    return pa.table(columns)


def batched_table(source: Source, schema: Schema, batches: Groups, is_filler: Flags) -> pa.Table:
    """One row for each batch, with every column a list."""
    examples = batches.examples
    values = labelled_tokens(source, schema, examples)
    if c.LABELS in values:
        # Trainer removes `is_filler` before a collator can see it.
        values[c.LABELS][np.repeat(is_filler, examples.spans[schema.sequence_of(c.LABELS)].lengths)] = c.IGNORE
    columns = {**_columns(source, schema, examples, values), c.IS_FILLER: pa.array(is_filler)}
    return pa.table({name: list_array(batches.offsets, column) for name, column in columns.items()})


def example_table(source: Source, schema: Schema, examples: Examples) -> pa.Table:
    """One row for each example, from which ``examples_in`` finds them again."""
    columns = _columns(source, schema, examples, _gather(source, schema, examples))
    if schema.has_bundles:
        columns[TIED] = pa.array(examples.facts.get(TIED, []), pa.bool_())
    return pa.table(columns)


def examples_in(table: pa.RecordBatch, schema: Schema) -> Examples:
    """The examples of a table that ``example_table`` made."""
    if not schema.has_tokens:
        return Examples.whole_rows({INPUT: np.ones(len(table), np.int64)})
    examples = Examples.whole_rows({seq: Lists.of(table[seq.tokens]).lengths for seq in schema.sequences})
    return examples.with_fact(TIED, to_numpy(table[TIED])) if schema.has_bundles else examples


def labelled_tokens(source: Source, schema: Schema, examples: Examples) -> dict[str, Values]:
    """The per-token columns, flat, with the loss masks folded into ``labels``, since Trainer removes the masks."""
    values = _gather(source, schema, examples)
    if not schema.loss_columns or schema.role_of(c.LABELS) == Role.EXAMPLE:
        return values
    labels = values[c.LABELS] if c.LABELS in values else values[c.INPUT_IDS].copy()
    for name in values.keys() & c.LOSS_MASKS:
        labels[to_numpy(pa.array(values[name]).cast(pa.bool_()).fill_null(False)) == 0] = c.IGNORE
    return {c.INPUT_IDS: values[c.INPUT_IDS], c.LABELS: labels, **values}


def trained_counts(source: Source, schema: Schema, examples: Examples) -> Ints:
    """The trained tokens of each example."""
    labels = labelled_tokens(source, schema, examples).get(c.LABELS)
    if labels is None:
        return examples.lengths
    return group_sums(labels != c.IGNORE, offsets_of(examples.spans[schema.sequence_of(c.LABELS)].lengths))


def _columns(source: Source, schema: Schema, examples: Examples, values: dict[str, Values]) -> dict[str, pa.Array]:
    edges = {sequence: offsets_of(span.lengths) for sequence, span in examples.spans.items()}
    columns = {name: list_array(edges[schema.sequence_of(name)], flat) for name, flat in values.items()}
    return columns | _kept(source, schema, examples)


def _gather(source: Source, schema: Schema, examples: Examples) -> dict[str, Values]:
    return {
        name: source.tokens(name, column.type, examples.rows, *examples.spans[column.sequence])
        for name, column in schema.with_role(Role.TOKEN).items()
    }


def _kept(source: Source, schema: Schema, examples: Examples) -> dict[str, pa.Array]:
    kept = schema.with_role(Role.EXAMPLE)
    return {name: source.take(name, column.type, examples.rows, examples.starts) for name, column in kept.items()}


def _positions(lengths: Ints) -> Numbers:
    """Each example's are a slice of one short ramp, so they take one pass over memory."""
    if not len(lengths):
        return np.zeros(0, np.int32)
    zeros = np.zeros_like(lengths)
    return join_slices([np.arange(lengths.max(), dtype=np.int32)], zeros, zeros, lengths, np.int32)
