"""What each example costs under each limit of a budget."""

import numpy as np
import pyarrow as pa

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.core.ragged import Ints, group_sums, offsets_of
from hf_packing.core.schema import Role, Schema
from hf_packing.planning.budget import EXAMPLES, Budget, Costs
from hf_packing.tables.examples import Examples
from hf_packing.tables.lists import Lists, column_or_nulls, is_list, is_number, to_numpy


def costs_of(examples: Examples, budget: Budget) -> Costs:
    """Those on columns come from ``with_column_costs``."""
    if not len(examples):
        return {limit.name: examples.lengths for limit in budget.limits}
    known = {sequence.limit: span.lengths for sequence, span in examples.spans.items()} | dict(examples.facts)
    if budget.capacity(EXAMPLES):
        known[EXAMPLES] = np.ones(len(examples), np.int64)
    return {limit.name: known[limit.name] for limit in budget.limits}


def summed(costs: Costs, offsets: Ints | None) -> Costs:
    """The costs of bundles or of packs. With no offsets, each example stands alone."""
    return costs if offsets is None else {name: group_sums(values, offsets) for name, values in costs.items()}


def with_column_costs(examples: Examples, batch: pa.RecordBatch, schema: Schema, budget: Budget) -> Examples:
    """Note the costs under the limits on columns, while the examples' rows are at hand.

    A number costs itself, a list of numbers its sum over the example, and any other list its length.
    The two columns of images cost the example's images, and its tokens that stand for them.
    """
    for limit in budget.limits:
        if limit.column is None:
            continue
        array, column = column_or_nulls(batch, limit.column), schema.columns[limit.column]
        if limit.column in (c.IMAGES, c.IMAGE_TOKENS):
            marks = Lists.of(column_or_nulls(batch, c.IMAGE_TOKENS)).ragged()
            running = offsets_of(marks.values == c.IMAGE_START if limit.column == c.IMAGES else marks.values > 0)
            starts = marks.starts[examples.rows] + examples.starts
            costs = running[starts + examples.lengths] - running[starts]
        elif column.role == Role.TOKEN or is_summed(column.type):
            lists = Lists.of(array)
            starts, lengths = lists.starts[examples.rows], lists.lengths[examples.rows]
            if column.role == Role.TOKEN:
                span = examples.spans[column.sequence]
                starts, lengths = starts + span.starts, span.lengths
            running = offsets_of(_whole_numbers(lists.values, limit.name))
            costs = running[starts + lengths] - running[starts]
        elif is_list(column.type):
            costs = Lists.of(array).lengths[examples.rows]
        else:
            costs = _whole_numbers(array.take(examples.rows), limit.name)
        examples = examples.with_fact(limit.name, costs)
    return examples


def is_summed(kind: pa.DataType) -> bool:
    """Whether it is a flat list of numbers or booleans."""
    return is_list(kind) and (is_number(kind.value_type) or kind.value_type == pa.bool_())


def _whole_numbers(array: pa.Array, limit: str) -> Ints:
    if not len(array):
        return np.zeros(0, np.int64)
    try:
        numbers = None if array.null_count else to_numpy(array.cast(pa.int64()))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        numbers = None
    if numbers is None or numbers.min() < 0:
        raise DataError(f"the column that {limit} names must hold whole numbers from 0 up, with none missing")
    return numbers
