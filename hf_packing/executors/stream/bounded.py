"""Reading a chunk of a stream whose rows may hold large files."""

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Features

from hf_packing.executors.stream.convert import Chunk, as_batch, joined
from hf_packing.executors.stream.reader import Place, Reader
from hf_packing.tables.lists import is_list

_ROWS_AT_A_TIME = 8


def read_bounded(reader: Reader, features: Features, count: int, most_bytes: int | None) -> tuple[Chunk, Place]:
    """The next ``count`` rows, and the place before them. They are fewer where they hold large files."""
    files = [field.name for field in features.arrow_schema if holds_files(field.type)]
    if not files or most_bytes is None:
        return reader.read(count), reader.place_before_read()
    chunks, place, size, stop = [], None, 0, reader.row + count
    while size < most_bytes and reader.row < stop:
        chunks.append(reader.read(min(_ROWS_AT_A_TIME, stop - reader.row)))
        place = place or reader.place_before_read()
        if not len(chunks[-1]):
            break
        size += _bytes_of_files(as_batch(chunks[-1], files, features))
    return joined(chunks), place or {}


def holds_files(kind: pa.DataType) -> bool:
    is_binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return is_binary or any(holds_files(kind.field(number).type) for number in range(kind.num_fields))


def _bytes_of_files(batch: pa.RecordBatch) -> int:
    """Unlike ``nbytes``, it does not depend on where a table was cut, and so is the same after a resume."""

    def size(array: pa.Array) -> int:
        if pa.types.is_struct(array.type):
            return sum(map(size, array.flatten()))
        if not holds_files(array.type):
            return 0
        return size(array.flatten()) if is_list(array.type) else pc.sum(pc.binary_length(array)).as_py() or 0

    return sum(map(size, batch.columns))
