"""Files of any format as shards, and a shard as tables."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.io.rows.arrow_files import arrow_tables, count_row_groups, parquet_shards, parquet_tables
from hf_packing.io.rows.csv_files import csv_tables
from hf_packing.io.rows.files import FORMATS, DataFile, ReadOptions
from hf_packing.io.rows.json_files import has_a_row_per_line, json_shards, json_tables
from hf_packing.io.rows.lines import Shard, can_be_cut, line_shards, text_tables

_READERS = {
    "json": json_tables,
    "csv": csv_tables,
    "text": text_tables,
    "parquet": parquet_tables,
    "arrow": arrow_tables,
}
# A CSV cell may hold line breaks, so such a file can only be read from its start.
_SPLITTERS = {"json": json_shards, "text": line_shards, "parquet": parquet_shards}
_PIECES = 4
_SMALLEST_PIECE = 2**14


def shards_of(files: list[DataFile], options: ReadOptions) -> list[Shard]:
    shards = []
    for file in files:
        split = _SPLITTERS.get(FORMATS[file.suffix])
        shards += split(file, options) if split else [Shard(file)]
    return shards


def pieces_of(shard: Shard, options: ReadOptions) -> list[Shard]:
    """A few smaller shards with the same rows, where the file can be entered in its middle."""
    file, kind = shard.file, FORMATS[shard.file.suffix]
    part, smallest = shard.part, 1 if kind == "parquet" else _SMALLEST_PIECE
    if part is None and kind == "parquet" and file.is_plain and file.size:
        part = range(count_row_groups(file))
    elif part is None and kind in ("json", "text") and can_be_cut(file, options) and file.size:
        part = range(file.size) if kind == "text" or has_a_row_per_line(file, options) else None
    if not part:
        return [shard]
    size = max(smallest, -(-len(part) // _PIECES))
    return [Shard(file, part[start : start + size]) for start in range(0, len(part), size)]


def read_tables(shards: Iterable[Shard], options: ReadOptions) -> Iterator[pa.Table]:
    """Tables that are not empty. Each has the columns of its own rows."""
    for shard in shards:
        if shard.file.size:
            yield from filter(len, _READERS[FORMATS[shard.file.suffix]](shard, options))


def first_schema(files: list[DataFile], options: ReadOptions) -> pa.Schema:
    """That of the first table with a readable row. Raises if there is none, as for a file in another encoding."""
    problem = None
    for table in read_tables(map(Shard, files), options):
        if c.READ_ERROR not in table.column_names or table[c.READ_ERROR].null_count:
            return table.schema
        problem = problem or table[c.READ_ERROR][0].as_py()
    if problem:
        raise DataError(f"cannot read the input: no line can be read, and the first is {problem}")
    raise DataError(f"{files[0].name} is empty" + (", and so are the other files" if len(files) > 1 else ""))
