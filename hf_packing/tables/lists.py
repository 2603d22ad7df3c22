"""Arrow list columns seen as flat values with a start and a length per row, without copying."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pybase64

from hf_packing.core.ragged import Ints, Numbers, Ragged


class Lists(NamedTuple):
    """One list column. Row ``i`` is ``values[starts[i]:starts[i] + lengths[i]]``."""

    values: pa.Array
    starts: Ints
    #: Zero for a null row.
    lengths: Ints

    @classmethod
    def of(cls, array: pa.Array) -> "Lists":
        if pa.types.is_null(array.type) or not len(array):
            return cls(pa.nulls(0), np.zeros(len(array), np.int64), np.zeros(len(array), np.int64))
        if pa.types.is_fixed_size_list(array.type):
            offsets = (np.arange(len(array) + 1) + array.offset) * array.type.list_size
        else:
            offsets = array.offsets.to_numpy().astype(np.int64)
        lengths = np.diff(offsets)
        if array.null_count:
            lengths[to_numpy(array.is_null())] = 0
        return cls(array.values[offsets[0] : offsets[-1]], offsets[:-1] - offsets[0], lengths)

    def numbers(self) -> Numbers:
        """The values, with zero for null."""
        if pa.types.is_null(self.values.type):
            return np.zeros(len(self.values), np.int32)
        if self.values.null_count:
            return to_numpy(self.values.fill_null(pa.scalar(0).cast(self.values.type)))
        return to_numpy(self.values)

    def ragged(self) -> Ragged:
        return Ragged(self.numbers(), self.starts, self.lengths)


def to_numpy(array: pa.Array) -> Numbers:
    result: Numbers = array.to_numpy(zero_copy_only=False)
    return result


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def list_depth(kind: pa.DataType) -> int:
    return 1 + list_depth(kind.value_type) if is_list(kind) else 0


def has_values(batch: pa.RecordBatch, name: str) -> bool:
    """Whether the batch has this column, with something other than nulls in it."""
    return name in batch.schema.names and batch[name].null_count < len(batch)


def column_or_nulls(batch: pa.RecordBatch, name: str) -> pa.Array:
    return batch[name] if has_values(batch, name) else pa.nulls(len(batch))


def list_array(offsets: Ints, values: pa.Array | Numbers) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def one_batch(table: pa.Table) -> pa.RecordBatch:
    """A small table as a single batch."""
    arrays = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    return pa.RecordBatch.from_arrays(arrays, schema=table.schema)


def in_order(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with the schema's order of columns, and its metadata."""
    return pa.Table.from_arrays(table.select(schema.names).columns, schema=schema)


def no_rows(schema: pa.Schema) -> pa.RecordBatch:
    """``Schema.empty_table`` raises on JSON inside a list or a struct."""
    return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)


def to_buffer(table: pa.Table) -> pa.Buffer:
    """Unlike a pickle, this holds only the rows of a slice, and runs no code when it is read."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def to_bytes(table: pa.Table) -> bytes:
    return bytes(to_buffer(table))


def from_bytes(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def to_text(table: pa.Table) -> str:
    # The standard library's base64 took a fifth of a stream's time.
    return pybase64.b64encode_as_string(to_buffer(table))


class LazyText:
    """A table in a live state. ``state_dict()`` copies the state, and only then is it turned into text."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self.text: str | None = None

    def __deepcopy__(self, memo: object) -> str:
        self.text = self.text or to_text(self.table)
        return self.text


def from_text(text: str | LazyText) -> pa.Table:
    if isinstance(text, LazyText):
        return text.table
    table = from_bytes(pybase64.b64decode(text, validate=True))
    table.validate(full=True)
    return table
