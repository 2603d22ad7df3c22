"""Random access to the rows and tokens of a chunked table, whose columns are never combined."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.core.ragged import Ints, Numbers, blocks, offsets_of
from hf_packing.tables.lists import Lists, column_or_nulls, is_list, is_number, list_array, list_depth
from hf_packing.tables.slices import join_slices

#: About how many tokens are checked or moved at a time. It bounds the heap, and fits the processor's cache.
BLOCK_TOKENS = 2**20
_BLOCK_ROWS = 2**16


#: The values of a per-token column: in NumPy for plain numbers, and otherwise in Arrow.
Values: TypeAlias = "Numbers | pa.Array"


class _Column(NamedTuple):
    """One list column, over all batches."""

    #: Those of each batch, as views.
    values: list[Values]
    #: Where each row starts among its batch's values.
    starts: Ints
    is_numpy: bool
    has_floats: bool


class Source:
    """The batches of a table, with the rows numbered through all of them."""

    def __init__(self, batches: list[pa.RecordBatch]) -> None:
        self.batches = [batch for batch in batches if len(batch)]
        self.first_rows = offsets_of(np.array([len(batch) for batch in self.batches], np.int64))
        self._columns: dict[str, _Column] = {}

    def rows_by_batch(self, selection: Ints | None) -> Iterator[tuple[pa.RecordBatch, Ints]]:
        """Each batch, with those of its rows that are selected."""
        rows = np.arange(self.first_rows[-1]) if selection is None else np.sort(selection)
        edges = np.searchsorted(rows, self.first_rows)
        for index, batch in enumerate(self.batches):
            yield batch, rows[edges[index] : edges[index + 1]] - self.first_rows[index]

    def scan(self, selection: Ints | None, names: list[str]) -> Iterator[tuple[pa.RecordBatch, Ints, Ints]]:
        """The selected rows in stored order, in small blocks. With each: its rows here, and in the selection."""
        numbers = None if selection is None else np.argsort(selection, kind="stable")
        rows = np.arange(self.first_rows[-1]) if selection is None else selection[numbers]
        edges = np.searchsorted(rows, self.first_rows).tolist()
        for index, batch in enumerate(self.batches):
            local = rows[edges[index] : edges[index + 1]] - self.first_rows[index]
            sizes = np.full(len(local), BLOCK_TOKENS // _BLOCK_ROWS)
            if c.INPUT_IDS in batch.schema.names and is_list(batch[c.INPUT_IDS].type):
                sizes += Lists.of(batch[c.INPUT_IDS]).lengths[local]
            batch = batch.select([name for name in names if name in batch.schema.names])
            for start, stop in blocks(sizes, BLOCK_TOKENS):
                part, place = local[start:stop], slice(edges[index] + start, edges[index] + stop)
                block = batch.slice(part[0], len(part)) if (np.diff(part) == 1).all() else batch.take(part)
                yield block, rows[place], (rows if numbers is None else numbers)[place]

    def tokens(self, name: str, kind: pa.DataType, rows: Ints, starts: Ints, lengths: Ints) -> Values:
        """Join slices of a list column: one copy per slice. Plain numbers come back as a writable NumPy array."""
        if not len(rows):
            return np.zeros(0, kind.to_pandas_dtype()) if is_number(kind) else pa.array([], kind)
        values, row_starts, is_numpy, has_floats = self._column(name)
        owners, starts = self._batch_of(rows), row_starts[rows] + starts
        would_round = has_floats and pa.types.is_integer(kind)
        if is_numpy and is_number(kind) and not would_round:
            return join_slices(values, owners, starts, lengths, kind.to_pandas_dtype())
        places = zip(owners.tolist(), starts.tolist(), (starts + lengths).tolist(), strict=True)
        slices = [values[batch][start:stop] for batch, start, stop in places]
        return pa.concat_arrays([cast_whole(name, pa.array(part), kind) for part in slices])

    def take(self, name: str, kind: pa.DataType, rows: Ints, starts: Ints | None) -> pa.Array:
        """A column's value for each example, by its row and where it starts in it. Without ``starts``, whole rows."""
        order = np.argsort(rows, kind="stable")
        owners, firsts = np.unique(self._batch_of(rows[order]), return_index=True)
        parts = [pa.nulls(0, kind)]
        for owner, group in zip(owners.tolist(), np.split(order, firsts[1:]), strict=False):
            batch, local = self.batches[owner], rows[group] - self.first_rows[owner]
            array = self._array(batch, name)
            is_listed = name in c.KEPT_BY_NAME and list_depth(array.type) > c.KEPT_BY_NAME[name]
            if starts is not None and is_listed:
                values = _items(batch, array, local, starts[group])
            else:
                values = array.take(local)
            parts.append(cast_whole(name, values, kind))
        return pa.concat_arrays(parts).take(np.argsort(order))

    def whole_rows(self, schema: pa.Schema, rows: Ints) -> pa.Table:
        """``Table.take``, which copies a list's numbers one by one, several times as fast."""
        columns = []
        for field in schema:
            arrays = [batch[field.name] for batch in self.batches]
            is_numbers = pa.types.is_list(field.type) and is_number(field.type.value_type)
            if not is_numbers or any(array.null_count or array.values.null_count for array in arrays):
                columns.append(self.take(field.name, field.type, rows, None))
                continue
            lengths = np.concatenate([Lists.of(array).lengths for array in arrays])[rows]
            values = self.tokens(field.name, field.type.value_type, rows, np.zeros_like(rows), lengths)
            columns.append(list_array(offsets_of(lengths), values))
        return pa.Table.from_arrays(columns, schema=schema)

    def _batch_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.first_rows, rows, "right") - 1

    @staticmethod
    def _array(batch: pa.RecordBatch, name: str) -> pa.Array:
        return batch[name] if name in batch.schema.names else pa.nulls(len(batch))

    def _column(self, name: str) -> _Column:
        if name not in self._columns:
            lists = [Lists.of(self._array(batch, name)) for batch in self.batches]
            values = [part.values for part in lists]
            # Ids that an example holds were checked for nulls, so a null here lies in a dropped row.
            is_numpy = name in (c.INPUT_IDS, c.LABELS) or all(
                is_number(part.type) and not part.null_count for part in values
            )
            starts = np.concatenate([part.starts for part in lists])
            has_floats = any(pa.types.is_floating(part.type) and len(part) for part in values)
            values = [part.numbers() for part in lists] if is_numpy else values
            self._columns[name] = _Column(values, starts, is_numpy, has_floats)
        return self._columns[name]


def _items(batch: pa.RecordBatch, array: pa.Array, rows: Ints, starts: Ints) -> pa.Array:
    """From a column with an item for each example of a row, those of the examples that start at these tokens."""
    items, lengths = Lists.of(array), Lists.of(column_or_nulls(batch, c.SEQ_LENGTHS)).ragged()
    edges, firsts = offsets_of(lengths.values), lengths.starts[rows]
    within = np.searchsorted(edges, edges[firsts] + starts, "right") - 1 - firsts
    within[lengths.lengths[rows] == 0] = 0
    has_none = items.lengths[rows] == 0
    if ((items.lengths != np.maximum(lengths.lengths, 1))[rows] & ~has_none).any():
        raise DataError(f"a row does not have one value for each example that its {c.SEQ_LENGTHS} lists")
    return items.values.take(pa.array(items.starts[rows] + within, mask=has_none))


def cast_whole(name: str, array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast, unless a fraction or a field would be lost."""
    if array.type == kind:
        return array
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        if _field_paths(array.type) <= _field_paths(kind):
            return array.cast(kind)
    raise DataError(f"column {name!r} began as {kind} and now holds {array.type}; declare the stream's features")


def _field_paths(kind: pa.DataType) -> set[tuple[str, ...]]:
    if is_list(kind):
        return _field_paths(kind.value_type)
    fields = kind if pa.types.is_struct(kind) else ()
    return {(field.name, *path) for field in fields for path in ((), *_field_paths(field.type))}
