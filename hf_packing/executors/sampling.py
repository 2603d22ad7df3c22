"""A look at a dataset before a job runs: at all rows of a ``Dataset``, and at the first rows of a stream."""

from contextlib import closing
from typing import NamedTuple

import pyarrow as pa
from datasets import Dataset, Features, IterableDataset

from hf_packing.compat.datasets import row_selection
from hf_packing.compat.nodes import source_of
from hf_packing.core import columns as c
from hf_packing.core.errors import DataError
from hf_packing.executors.stream.convert import as_batch, features_of
from hf_packing.executors.stream.reader import Reader
from hf_packing.stored.description import schema_in
from hf_packing.tables.lists import Lists, is_list, no_rows, one_batch
from hf_packing.tables.source import Source
from hf_packing.tables.survey import Survey

#: A stream that has given nothing usable after this many rows is refused, since it may be endless.
MAX_LEADING_FAILURES = 100_000
SAMPLE_ROWS = 100
_SAMPLE_BYTES = 2**26


class Sample(NamedTuple):
    """What a job learns its columns from."""

    #: The first usable rows.
    batch: pa.RecordBatch
    features: Features
    survey: Survey


def cached_sample(dataset: Dataset) -> Sample:
    batch = no_rows(dataset.features.arrow_schema)
    for table in dataset.with_format("arrow").iter(SAMPLE_ROWS):
        batch = _bounded(table)
        if c.INPUT_IDS not in dataset.features or has_tokens(batch):
            break
    parts = Source(dataset.data.table.to_batches()).rows_by_batch(row_selection(dataset))
    survey = Survey(dataset.features.arrow_schema, parts, schema_in(dataset.info.description))
    return Sample(batch, dataset.features, survey)


def _bounded(table: pa.Table) -> pa.RecordBatch:
    """Joining chunks copies them, so of very long rows only the first chunk is taken."""
    batches = table.to_batches()
    return one_batch(table) if table.nbytes < _SAMPLE_BYTES else next(filter(has_tokens, batches), batches[0])


def stream_sample(stream: IterableDataset, rows: int, needs_tokens: bool = True) -> Sample:
    """So many rows, from where the first usable one is. Raises ``DataError`` if tokens are needed and none come."""
    declared, inherited = stream.features, schema_in(stream.info.description)
    # Where failures are literal `{}`, the token columns appear only with the first good row.
    searching = needs_tokens and (declared is None or c.INPUT_IDS in declared)
    with closing(Reader(source_of(stream))) as reader:
        chunk = reader.read(rows)
        while searching and reader.row < MAX_LEADING_FAILURES and not has_tokens(as_batch(chunk, [c.INPUT_IDS])):
            more = reader.read(max(rows, SAMPLE_ROWS))
            if not len(more):
                break
            chunk = more
    if not len(chunk):
        declared = declared or Features.from_arrow_schema(pa.schema({c.INPUT_IDS: pa.list_(pa.int32())}))
        chunk = pa.Table.from_batches([no_rows(declared.arrow_schema)])
    batch = as_batch(chunk, None, declared)
    if searching and c.INPUT_IDS not in batch.schema.names:
        raise DataError(
            f"all {reader.row:,} rows were dropped, since none has input_ids: encode them first, with .map(template). "
            "Unlike template.encode, that also keeps the reason why a row failed"
        )
    return Sample(batch, declared or features_of(chunk, batch), Survey.of_batch(batch, inherited))


def has_tokens(batch: pa.RecordBatch) -> bool:
    if c.INPUT_IDS not in batch.schema.names or pa.types.is_null(batch[c.INPUT_IDS].type):
        return False
    return not is_list(batch[c.INPUT_IDS].type) or bool(Lists.of(batch[c.INPUT_IDS]).lengths.any())
