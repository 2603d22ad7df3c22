"""Parquet and Arrow, whose columns have their types already."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hf_packing.core.ragged import blocks
from hf_packing.io.rows.files import DataFile, ReadOptions
from hf_packing.io.rows.lines import BLOCK_SIZE, SHARD_BYTES, Shard

_RANDOM_ACCESS_MAGIC = b"ARROW1"


def parquet_shards(file: DataFile, options: ReadOptions) -> list[Shard]:
    if not file.is_plain or file.size <= SHARD_BYTES:
        return [Shard(file)]
    with file.open() as data:
        metadata = pq.read_metadata(data)
    sizes = np.array([metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)])
    return [Shard(file, range(start, stop)) for start, stop in blocks(sizes, SHARD_BYTES)]


def count_row_groups(file: DataFile) -> int:
    with file.open() as data:
        return int(pq.read_metadata(data).num_row_groups)


def parquet_tables(shard: Shard, options: ReadOptions) -> Iterator[pa.Table]:
    with _seekable(shard.file) as data:
        parquet = pq.ParquetFile(data, pre_buffer=False)
        for index in range(parquet.num_row_groups) if shard.part is None else shard.part:
            group = parquet.metadata.row_group(index)
            rows = max(1, group.num_rows * BLOCK_SIZE // max(1, group.total_byte_size))
            for batch in parquet.iter_batches(rows, [index], use_threads=False):
                yield pa.Table.from_batches([batch])


def arrow_tables(shard: Shard, options: ReadOptions) -> Iterator[pa.Table]:
    with _seekable(shard.file) as data:
        reader = _arrow_reader(data)
        is_stream = isinstance(reader, pa.RecordBatchReader)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            batch.validate(full=True)  # nothing else checks the offsets that such a file claims
            yield pa.Table.from_batches([batch])


def declared_schema(file: DataFile) -> pa.Schema:
    with _seekable(file) as data:
        return pq.read_schema(data) if file.suffix == ".parquet" else _arrow_reader(data).schema


def _arrow_reader(data: IO[bytes]) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    magic = data.read(len(_RANDOM_ACCESS_MAGIC))
    data.seek(0)
    return pa.ipc.open_file(data) if magic == _RANDOM_ACCESS_MAGIC else pa.ipc.open_stream(data)


@contextmanager
def _seekable(file: DataFile) -> Iterator[IO[bytes]]:
    with file.open() as data:
        if file.is_plain:
            yield data
            return
        with TemporaryFile() as copy:
            shutil.copyfileobj(data, copy)
            copy.seek(0)
            yield copy
